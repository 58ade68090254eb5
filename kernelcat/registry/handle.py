"""The callable that `get_kernel` returns: it checks a call, selects a kernel, and remembers both."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

from kernelcat.registry import settings
from kernelcat.registry.errors import FallbackWarning, MalformedCallError, NoKernelError
from kernelcat.registry.op import Op
from kernelcat.registry.results import TracedNamespace
from kernelcat.registry.selector import Decision, Selector
from kernelcat.registry.settings import token
from kernelcat.registry.spec import KernelBackend, KernelSpec
from kernelcat.registry.value_checks import with_index_check, with_value_checks

# A server repeats each step's shapes in every layer and then moves on, so old entries are simply dropped.
_MEMO_SIZE = 1024

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


@dataclass(slots=True)
class _Choice:
    """`runner` is the launcher, or the quicker form that it offers through `specialised()` for one fingerprint.

    Whatever checks or counts calls is wrapped round it, and so costs nothing when it is off.
    A fingerprint holds no addresses, so `check_overlap` runs on every call.
    """

    spec: KernelSpec
    launcher: Callable[..., Any]
    runner: Callable[..., Any]
    yields_to_capture: bool
    fallback: Decision | None
    check_overlap: Callable[[Sequence[Any]], None] | None


class Kernel(Generic[_Parameters, _Result]):
    """An op, ready to call. Each call goes to the first spec that can run it correctly on its tensors' device."""

    def __init__(self, selector: Selector, op: Op, pin: KernelBackend | None, name: str | None) -> None:
        self.op = op
        self.__doc__ = op.reference.__doc__
        self.__signature__ = op.signature
        self._selector = selector
        self._host = selector.host
        self._compiling = selector.host.compiling
        self._fingerprint = selector.host.fingerprint
        self._grad_enabled = selector.host.grad_enabled
        self._requires_grad = selector.host.requires_grad
        self._dual_level = selector.host.dual_level
        self._raise_reported = selector.host.raise_reported
        self._attributes = op.attributes
        self._names = tuple(op.signature.parameters)
        self._pin = pin
        self._pin_name = pin and pin.value
        self._name = name
        self._memo: dict[tuple[Any, ...], _Choice] = {}

    def __repr__(self) -> str:
        return f"<kernel {self.op.name}{f' pinned to {self._pin}' if self._pin else ''}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Kernel:
        """A copy of a model shares its handles, as it shares functions."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A handle is pickled by name, as a function is."""
        return functools.partial(self._host.get_kernel, name=self._name), (self.op.name, self._pin_name)

    # Python would otherwise iterate through `__getitem__`, without end.
    __iter__ = None

    def __call__(self, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if self._compiling():
            return self._host.traced(self, args, kwargs)
        self._raise_reported()
        choice = self._choose(args, kwargs)
        if choice.fallback:
            self._warn(choice.fallback)
        if self._grad_enabled() and self._requires_grad(*args, **kwargs):
            return self._host.forward_only(self.op, choice.runner, *args, **kwargs)
        return choice.runner(*args, **kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call that is never traced. `__call__` repeats it, since one more frame would show in the host time."""
        self._raise_reported()
        choice = self._choose(args, kwargs)
        if choice.fallback:
            self._warn(choice.fallback)
        if self._grad_enabled() and self._requires_grad(*args, **kwargs):
            return self._host.forward_only(self.op, choice.runner, *args, **kwargs)
        return choice.runner(*args, **kwargs)

    def __getitem__(self, grid: Sequence[int]) -> Callable[_Parameters, _Result]:
        """`op[grid](...)`, for the ops that are also launched like bare Triton kernels."""
        implied = self.op.grid
        if implied is None:
            raise TypeError(f"{self.op.name} takes no launch grid; call it directly")

        def launch(*args: Any, **kwargs: Any) -> Any:
            if self._compiling():
                arguments: Any = TracedNamespace(**dict(zip(self._names, args, strict=False)), **kwargs)
            else:
                self._choose(args, kwargs)
                arguments = self.op.bind(args, kwargs)
            expected = implied(arguments)
            if not isinstance(grid, (tuple, list)) or (*grid, 1, 1)[:3] != (*expected, 1, 1)[:3]:
                raise MalformedCallError(f"{self.op.name}: grid: expected {expected}, got {grid!r}")
            return self(*args, **kwargs)

        return launch

    def select(self, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> KernelSpec:
        """The spec that would run this call."""
        return self._choose(args, kwargs).spec

    def bind(self, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> Callable[_Parameters, _Result]:
        """The launcher that would run this call. It checks only indices, and serves equal dtypes, dims and options."""
        if self._compiling():
            return self
        choice = self._choose(args, kwargs)
        if choice.fallback:
            self._warn(choice.fallback)
        if self._grad_enabled() and self._requires_grad(*args, **kwargs):
            return functools.partial(self._host.forward_only, self.op, choice.launcher)
        return choice.launcher

    def can_use(self, /, *args: Any, **kwargs: Any) -> bool:
        """Whether a spec other than the reference accepts the call. Never raises."""
        try:
            if self._choose(args, kwargs).spec.backend is not KernelBackend.REFERENCE:
                return True
            # The reference may have won only because the user prefers it.
            chosen = settings.current()
            if (chosen.preferred is KernelBackend.REFERENCE or chosen.tuning) and self._pin is None:
                with settings.use_backend(KernelBackend.TRITON), settings.use_tuning(None):
                    return self.can_use(*args, **kwargs)
        except Exception:
            pass
        return False

    def explain(self, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> str:
        """Which spec would run this call, and why each other one would not."""
        decision = self._selector.decide(self.op, args, kwargs, pin=self._pin, name=self._name)
        if check_overlap := self._overlap_check(args, kwargs):
            check_overlap((*args, *kwargs.values()))
        return str(decision)

    def _forget(self) -> None:
        # A new dictionary, so that a decision that another thread is still making is stored in the old one.
        self._memo = {}

    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any], capturing: bool = False) -> _Choice:
        if self._dual_level() >= 0:
            self._host.refuse_tangents(self.op, args, kwargs)
        values = (*args, *kwargs.values()) if kwargs else args
        key = (self._fingerprint(values, self._attributes), token(), capturing, tuple(kwargs) if kwargs else None)
        memo = self._memo
        choice = memo.get(key)
        if choice is None:
            choice = self._settle(args, kwargs, capturing)
            if len(memo) >= _MEMO_SIZE:
                memo.clear()
            memo[key] = choice
        if choice.yields_to_capture and self._host.capturing():
            return self._choose(args, kwargs, capturing=True)
        if choice.check_overlap:
            choice.check_overlap(values)
        return choice

    def _overlap_check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Sequence[Any]], None] | None:
        if not (self.op.writes or self.op.scratch):
            return None
        # Values beyond the named parameters belong to a `*args`.
        names = [*self._names, *(f"argument {place}" for place in range(len(self._names), len(args)))]
        given = dict(zip(names, args, strict=False)) | kwargs
        return self._host.overlap_check(self.op, self.op.bind(args, kwargs), given)

    def _settle(self, args: tuple[Any, ...], kwargs: dict[str, Any], capturing: bool) -> _Choice:
        decision = self._selector.decide(
            self.op, args, kwargs, pin=self._pin, name=self._name, capturing=capturing, stop_at_winner=True
        )
        spec, situation = decision.winner, decision.situation
        if spec is None:
            raise NoKernelError(f"no kernel can run {decision}")
        on_gpu = situation.device.is_gpu
        passed_over = any(other.backend is not KernelBackend.REFERENCE for other in decision.reasons)
        fell_back = on_gpu and spec.backend is KernelBackend.REFERENCE and passed_over
        launcher = self._selector.launcher(spec)
        specialised = getattr(launcher, "specialised", None) if on_gpu else None
        runner = specialised() if specialised else launcher
        for wrapper in situation.settings.wrappers:
            runner = wrapper(runner, decision)
        checks_first = spec.trusts_indices and (on_gpu or situation.device.kind == "cpu")
        return _Choice(
            spec,
            with_index_check(launcher, self.op) if checks_first else launcher,
            with_value_checks(runner, decision, self._host),
            yields_to_capture=on_gpu and not spec.graph_safe,
            fallback=decision if fell_back else None,
            check_overlap=self._overlap_check(args, kwargs),
        )

    def _warn(self, decision: Decision) -> None:
        event = (self.op.name, *(reason for reasons in decision.reasons.values() for reason in reasons))
        self._selector.warn_once(
            event, FallbackWarning, lambda: f"falling back to the slow PyTorch reference for {decision}"
        )
