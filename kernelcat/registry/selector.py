"""The rules that rank an op's specs for a call, and give each refusal a reason. They read metadata only."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelcat.registry.device import Device
from kernelcat.registry.op import Arguments, Op
from kernelcat.registry.settings import Settings
from kernelcat.registry.spec import KernelBackend, KernelSpec
from kernelcat.registry.targets import unmet

_ORDER = {backend: place for place, backend in enumerate(KernelBackend)}

LOAD_FAILURES = ("cannot be imported", "cannot be built")
"""How the reason begins when a spec accepts a call but its code does not load. It is then the only reason."""


def _listed(words: Collection[str], conjunction: str) -> str:
    *first, last = words
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def _is_array(value: object) -> bool:
    # NumPy's scalars have a dtype too, but no length.
    return hasattr(value, "dtype") and hasattr(value, "__len__")


@functools.cache
def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Situation:
    """All that selection depends on, other than the call's arguments."""

    device: Device
    settings: Settings = field(default_factory=Settings)
    pin: KernelBackend | None = None
    capturing: bool = False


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


@dataclass(frozen=True)
class Decision:
    """Every candidate in the order tried, with the reasons why it cannot run the call (none if it can)."""

    op: Op
    call: str
    situation: Situation
    winner: KernelSpec | None
    reasons: Mapping[KernelSpec, list[str]]
    tuned: Sequence[str] = ()

    def verdict(self, spec: KernelSpec) -> str:
        return "selected" if spec is self.winner else "declines" if self.reasons[spec] else "ranks lower"

    def __str__(self) -> str:
        lines = [f"{self.op.name} on {self.situation.device}" + (f" ({self.call})" if self.call else "")]
        for spec, reasons in self.reasons.items():
            lines += [f"  {spec.label}: {self.verdict(spec)}", *(f"    - {reason}" for reason in reasons)]
        if self.tuned:
            lines.append(f"  the tuning file prefers {', then '.join(self.tuned)}")
        if not self.reasons:
            lines.append(f"  it has no {self.situation.pin} kernel")
        return "\n".join(lines)


def ranked(
    specs: Iterable[KernelSpec], preferred: KernelBackend | None = None, tuned: Sequence[str] = ()
) -> list[KernelSpec]:
    """Order specs as they are tried. The order of registration never matters."""

    def rank(spec: KernelSpec) -> tuple[Any, ...]:
        place = next((i for i, word in enumerate(tuned) if spec.answers_to(word)), len(tuned))
        return spec.backend is not preferred, place, _ORDER[spec.backend], -spec.priority, spec.name

    return sorted(specs, key=rank)


def _interpreted(spec: KernelSpec, situation: Situation) -> bool:
    """Triton's interpreter stands in for an unknown GPU, so it runs kernels that are tied to no generation."""
    return (
        situation.device.kind == "cpu"
        and situation.settings.interpreter
        and situation.pin is KernelBackend.TRITON
        and any(capability.max_sm is None for capability in spec.capabilities)
    )


def machine_reasons(spec: KernelSpec, situation: Situation) -> list[str]:
    """Why `spec` can run no call at all in this situation."""
    reasons = []
    admitted = not spec.capabilities or any(capability.admits(situation.device) for capability in spec.capabilities)
    if not admitted and not _interpreted(spec, situation):
        reasons.append(f"needs {spec.devices}, but the device is {situation.device}")
    reasons += filter(None, map(unmet, spec.requires))
    if situation.capturing and not spec.graph_safe:
        reasons.append("cannot be captured in a CUDA graph")
    if situation.settings.batch_invariant and not spec.batch_invariant:
        reasons.append("is not batch-invariant")
    return reasons


def call_reasons(spec: KernelSpec, call: Call) -> list[str]:
    """Why `spec` cannot run this call on any machine."""
    refused: dict[tuple[Collection[str], str], list[str]] = {}
    for role, dtype in call.dtypes.items():
        if (taken := spec.format_signature.dtypes_for(role)) and dtype not in taken:
            refused.setdefault((taken, dtype), []).append(role)
    reasons = [
        f"takes {_listed(roles, 'and')} in {_listed(taken, 'or')}, not {dtype}"
        for (taken, dtype), roles in refused.items()
    ]
    reasons += (f"does not honour {feature}" for feature in call.features if feature not in spec.features)
    reasons += (f"needs {rule.text}" for rule in spec.can_use if not rule.holds(call.arguments))
    return reasons
