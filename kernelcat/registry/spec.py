"""A KernelSpec: one implementation of an op, and the calls that it may be given."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from packaging.requirements import Requirement

from kernelcat.registry.device import SM, Device, sm_name
from kernelcat.registry.targets import check_target


class KernelBackend(str, Enum):
    """The backends, in the order in which they are tried."""

    TRITON = "triton"
    CUDA = "cuda"
    REFERENCE = "reference"

    @classmethod
    def _missing_(cls, value: object) -> KernelBackend:
        for backend in cls:
            if isinstance(value, str) and value.strip().lower() == backend.value:
                return backend
        raise ValueError(f"unknown backend {value!r}; use triton, cuda or reference")

    def __str__(self) -> str:
        return self.value


def _strings(values: Collection[str], what: str) -> tuple[str, ...]:
    if isinstance(values, str):
        raise TypeError(f"{what}: expected a collection of strings, got the string {values!r}")
    return tuple(str(value).removeprefix("torch.") for value in values)


def _requirements(texts: Collection[str]) -> tuple[str, ...]:
    return tuple(str(Requirement(text)) for text in _strings(texts, "requires"))


def _instances(values: Any, kind: type, what: str) -> tuple[Any, ...]:
    items = tuple(values) if isinstance(values, Iterable) else None
    if items is None or not all(isinstance(item, kind) for item in items):
        raise TypeError(f"{what}: expected a collection of {kind.__name__}, got {values!r}")
    return items


@dataclass(frozen=True)
class CapabilityRequirement:
    """A kind of device, with an inclusive range of compute capabilities for NVIDIA, or one `gfx` name for AMD.

    `requires` adds to the spec's own on such devices.
    """

    kind: str
    min_sm: SM | None = None
    max_sm: SM | None = None
    gfx: str = field(default="", kw_only=True)
    requires: Collection[str] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        for name in ("min_sm", "max_sm"):
            sm = getattr(self, name)
            if sm is not None:
                if not isinstance(sm, Sequence) or [type(part) for part in sm] != [int, int]:
                    raise TypeError(f"{name}: expected a pair such as (9, 0), got {sm!r}")
                object.__setattr__(self, name, tuple(sm))
        if self.min_sm and self.max_sm and self.min_sm > self.max_sm:
            raise ValueError(f"min_sm {self.min_sm} is above max_sm {self.max_sm}")
        if self.gfx and (self.kind != "hip" or not re.fullmatch(r"gfx[0-9a-f]{3,4}", self.gfx)):
            raise ValueError(f'gfx: expected a name such as "gfx942", with the kind "hip", got {self.gfx!r}')
        object.__setattr__(self, "requires", _requirements(self.requires))

    @classmethod
    def cuda(cls, min_sm: SM | None = None, max_sm: SM | None = None) -> CapabilityRequirement:
        """NVIDIA GPUs from `min_sm` to `max_sm`. A kernel that uses one generation's instructions gives both."""
        return cls("cuda", min_sm, max_sm)

    def admits(self, device: Device) -> bool:
        sm = device.sm or (0, 0)
        in_range = (self.min_sm or sm) <= sm <= (self.max_sm or sm)
        return device.kind == self.kind and in_range and self.gfx in ("", device.gfx)

    def __str__(self) -> str:
        low, high = (sm_name(sm) if sm else "" for sm in (self.min_sm, self.max_sm))
        if low and high:
            return low if low == high else f"{low}-{high}"
        return f"{low}+" if low else f"up to {high}" if high else self.gfx or self.kind


@dataclass(frozen=True)
class FormatSignature:
    """The dtypes that a kernel takes: `supported_dtypes` for every tensor role that `roles` does not name.

    An empty `supported_dtypes` takes any.
    """

    supported_dtypes: Collection[str] = ()
    description: str = ""
    roles: Mapping[str, Collection[str]] = field(default_factory=dict, hash=False, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "supported_dtypes", _strings(self.supported_dtypes, "supported_dtypes"))
        object.__setattr__(self, "roles", {role: _strings(dtypes, role) for role, dtypes in self.roles.items()})

    def dtypes_for(self, role: str) -> Collection[str]:
        return self.roles.get(role, self.supported_dtypes)


@dataclass(frozen=True)
class Rule:
    """One clause of a kernel's contract.

    `holds` gets the call's arguments as attributes. Of a tensor it may read the shape, strides, dtype and device: the
    answer is remembered for those, so it must not depend on values or addresses.
    """

    text: str
    holds: Callable[[Any], bool] = field(compare=False)


@dataclass(frozen=True)
class KernelSpec:
    """One kernel for `op`. It is given a call only if everything declared here allows it.

    Attributes:
        target: "module:attribute" of a launcher with the op's signature, imported at first use.
        capabilities: devices that it runs on. Any one suffices; empty means anywhere.
        name: tells it from the op's other specs of this backend. By default, the target.
        priority: within a backend the highest goes first, then by name. Built-in specs stay below the default.
        features: the op's optional features that it honours. Calls that use any other are declined.
        requires: packages, such as "triton>=3.6".
        can_use: further conditions on the arguments.
        prepare: "module:attribute" of a function that takes the call's arguments and builds what the launcher will
            need, without touching their values. If it raises, the spec is skipped with that error as the reason.
        graph_safe: whether it may be captured in a CUDA graph and then follows new tensor values on replay.
        trusts_indices: whether a bad index would make it misbehave. The op's `check_values` then runs before each
            launch, also through `bind`. That waits for the GPU, so the spec cannot be `graph_safe`.
        batch_invariant: whether a request's bits are independent of the rest of the batch.
    """

    op: str
    backend: KernelBackend
    target: str
    capabilities: Collection[CapabilityRequirement] = frozenset()
    format_signature: FormatSignature = field(default_factory=FormatSignature)
    description: str = ""
    name: str = field(default="", kw_only=True)
    priority: int = field(default=100, kw_only=True)
    features: Collection[str] = field(default=frozenset(), kw_only=True)
    requires: Collection[str] = field(default=(), kw_only=True)
    can_use: Sequence[Rule] = field(default=(), kw_only=True)
    prepare: str | None = field(default=None, kw_only=True)
    graph_safe: bool = field(default=False, kw_only=True)
    trusts_indices: bool = field(default=False, kw_only=True)
    batch_invariant: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.trusts_indices and self.graph_safe:
            raise ValueError("graph_safe: expected False with trusts_indices, since a graph cannot check its indices")
        check_target(self.target)
        if self.prepare is not None:
            check_target(self.prepare)
        normalised = {
            "backend": KernelBackend(self.backend),
            "capabilities": frozenset(_instances(self.capabilities, CapabilityRequirement, "capabilities")),
            "name": self.name or self.target,
            "features": frozenset(_strings(self.features, "features")),
            "requires": _requirements(self.requires),
            "can_use": _instances(self.can_use, Rule, "can_use"),
        }
        for name, value in normalised.items():
            object.__setattr__(self, name, value)

    @property
    def label(self) -> str:
        """How messages and tables name it: "triton/portable", or "reference" for the op's own."""
        return self.name if self.name == self.backend.value else f"{self.backend}/{self.name}"

    def answers_to(self, word: str) -> bool:
        """Whether `word` is its label or its backend, in any case."""
        return word.lower() in (self.label.lower(), self.backend.value)

    def requires_on(self, device: Device) -> list[str]:
        more = (text for capability in self.capabilities if capability.admits(device) for text in capability.requires)
        return [*self.requires, *sorted(more)]

    @property
    def devices(self) -> str:
        ordered = sorted(self.capabilities, key=lambda capability: (capability.gfx, str(capability)))
        return " or ".join(map(str, ordered)) or "any"
