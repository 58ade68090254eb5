"""An Op: what a name in the catalog means, whichever kernel runs it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

from kernelcat.registry.errors import MalformedCallError
from kernelcat.registry.spec import KernelBackend, KernelSpec, Rule

BUILT_IN_PREFIX = "attention."

Arguments = SimpleNamespace
"""A call's arguments as attributes, defaults included."""


@dataclass(frozen=True)
class Feature:
    """An option that a kernel must declare before it is given a call that uses it.

    `off` holds the arguments that switch it off; the tests use them to show that it changes the answer.
    """

    name: str
    used: Callable[[Arguments], bool] = field(compare=False)
    off: Mapping[str, Any] = field(default_factory=dict, hash=False)


class _Parameters(NamedTuple):
    defaults: dict[str, Any]
    positional: tuple[str, ...]
    required: frozenset[str]


@dataclass(frozen=True)
class Op:
    """An operation, defined by its reference, whose signature and docstring are the API.

    Attributes:
        check: raises ValueError or TypeError if the arguments' metadata breaks the contract.
        check_values: the same for index values. It runs on the CPU, before the reference, and everywhere under
            `KERNELCAT_CHECK=1`.
        writes: arguments that hold results afterwards.
        scratch: arguments whose contents are undefined afterwards.
        only_read: which of those arguments a call does not write after all. The others may overlap no argument.
        in_place: the pairs of a written argument and another that may be one tensor. The written one may also be an
            entry along the other's first axis, or differ from it only in where its axes end.
        roles: for each tensor role that specs may restrict by dtype, the argument that stands for it. Without any,
            a spec's dtypes apply to each floating-point tensor, or to each tensor if there are none of those.
        attributes: what is read from arguments that are objects. Selection notices changes in these alone.
        anywhere: tensor arguments, or "argument.attribute", that need not be on the device of the others.
        grid: for ops that also take `op[grid](...)`, the grid that the arguments imply.
        reference_rules: conditions under which the reference can run.
        reference_graph_safe: whether the reference reads no device values on the host. It can then be captured, unless
            the op has `check_values`, which a replay would skip.
        returns: for `torch.compile`, what the call returns, with a `NewTensor` for each tensor that it allocates. It is
            traced, so it should not branch on lengths. An op that is annotated as returning None needs none.
        reference_batch_invariant: whether the reference gives a request the same bits in any batch.
        defined: for results that a call fills only in part, the index of that part, or None if it is unspecified. They
            go by name: a written argument's, "return" or "return[0]". It may read values.
        infinities: for results in which an infinity has a meaning, such as -inf in an LSE, that infinity.
        cases: "module:attribute" of the op's `Cases`: inputs for tests and benchmarks, and byte and FLOP counts.
    """

    name: str
    reference: Callable[..., Any]
    _: KW_ONLY
    check: Callable[[Arguments], None] | None = None
    check_values: Callable[[Arguments], None] | None = None
    writes: Sequence[str] = ()
    scratch: Sequence[str] = ()
    only_read: Callable[[Arguments], Collection[str]] | None = None
    in_place: Callable[[Arguments], Iterable[tuple[str, str]]] | None = None
    roles: Mapping[str, str] = field(default_factory=dict, hash=False)
    features: Sequence[Feature] = ()
    attributes: Sequence[str] = ()
    anywhere: Sequence[str] = ()
    grid: Callable[[Arguments], tuple[int, ...]] | None = None
    reference_rules: Sequence[Rule] = ()
    reference_graph_safe: bool = False
    returns: Callable[[Arguments], Any] | None = None
    reference_batch_invariant: bool = False
    defined: Callable[[Arguments], Mapping[str, Any]] | None = None
    infinities: Mapping[str, float] = field(default_factory=dict, hash=False)
    cases: str | None = None

    def __post_init__(self) -> None:
        for name in ("writes", "scratch", "features", "attributes", "anywhere", "reference_rules"):
            if isinstance(values := getattr(self, name), str):
                raise TypeError(f"{self.name}: {name}: expected a sequence, got the string {values!r}")
            object.__setattr__(self, name, tuple(values))
        for name in (
            *self.writes,
            *self.scratch,
            *self.roles.values(),
            *(path.partition(".")[0] for path in self.anywhere),
        ):
            if name not in self.signature.parameters:
                raise ValueError(f"{self.name}: the reference has no argument {name!r}")

    @property
    def short_name(self) -> str:
        """The name without its prefix: "paged_attention" for "attention.paged_attention"."""
        return self.name.rpartition(".")[2]

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.reference)

    @functools.cached_property
    def feature_names(self) -> frozenset[str]:
        return frozenset(feature.name for feature in self.features)

    @functools.cached_property
    def reference_spec(self) -> KernelSpec:
        function = inspect.unwrap(self.reference)
        return KernelSpec(
            self.name,
            KernelBackend.REFERENCE,
            f"{function.__module__}:{getattr(function, '__qualname__', 'reference')}",
            description="PyTorch, on any device",
            name="reference",
            priority=0,
            features=self.feature_names,
            can_use=self.reference_rules,
            graph_safe=self.reference_graph_safe and self.check_values is None,
            trusts_indices=self.check_values is not None,
            batch_invariant=self.reference_batch_invariant,
        )

    @functools.cached_property
    def _parameters(self) -> _Parameters | None:
        """None if the signature has positional-only or variadic parameters."""
        parameters = self.signature.parameters.values()
        if any(p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters):
            return None
        return _Parameters(
            {p.name: p.default for p in parameters},
            tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD),
            frozenset(p.name for p in parameters if p.default is p.empty),
        )

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        # Every new batch size comes through here, and `Signature.bind` takes ten times as long.
        if parameters := self._parameters:
            given = dict(zip(parameters.positional, args, strict=False), **kwargs)
            values = parameters.defaults | given
            each_once = len(given) == len(args) + len(kwargs)
            if each_once and len(values) == len(parameters.defaults) and given.keys() >= parameters.required:
                return Arguments(**values)
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise MalformedCallError(f"{self.name}: {error}") from None
        bound.apply_defaults()
        return Arguments(**bound.arguments)

    def written(self, arguments: Arguments) -> list[str]:
        """The arguments that this call writes, scratch included."""
        spared = self.only_read(arguments) if self.only_read else ()
        return [name for name in (*self.writes, *self.scratch) if name not in spared]

    def enforce(self, check: Callable[[Arguments], None] | None, arguments: Arguments) -> None:
        """Run one of the op's checks, and put the op's name in front of what it raises."""
        try:
            if check is not None:
                check(arguments)
        except (ValueError, TypeError) as error:
            raise MalformedCallError(f"{self.name}: {error}").with_traceback(error.__traceback__) from None


def _is_array(value: object) -> bool:
    # NumPy's scalars have a dtype too, but no length.
    return hasattr(value, "dtype") and hasattr(value, "__len__")


@functools.cache
def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Call:
    """A well-formed call, as specs see it."""

    arguments: Arguments
    dtypes: Mapping[str, str]
    features: tuple[str, ...]

    @classmethod
    def of(cls, op: Op, arguments: Arguments) -> Call:
        values = vars(arguments)
        tensors = {role: values[name] for role, name in op.roles.items()} or values
        dtypes = {role: _dtype_name(t.dtype) for role, t in tensors.items() if _is_array(t)}
        if not op.roles:
            dtypes = {name: dtype for name, dtype in dtypes.items() if "float" in dtype} or dtypes
        return cls(arguments, dtypes, tuple(feature.name for feature in op.features if feature.used(arguments)))

    def __str__(self) -> str:
        dtypes = ", ".join(f"{role} {dtype}" for role, dtype in self.dtypes.items())
        features = f"uses {', '.join(self.features)}" if self.features else ""
        return "; ".join(filter(None, [dtypes, features]))
