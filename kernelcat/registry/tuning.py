"""A tuning: for calls that were timed on one card, the specs to try first."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelcat.registry.device import Device
from kernelcat.registry.op import Call, Op
from kernelcat.registry.spec import KernelBackend, KernelSpec


def _all_decline(specs: Sequence[KernelSpec], role: str, dtype: str) -> bool:
    """Whether every kernel declines the dtype, as they do a misspelt one such as "bf16"."""
    taken = [spec.format_signature.dtypes_for(role) for spec in specs if spec.backend is not KernelBackend.REFERENCE]
    return bool(taken) and all(dtypes and dtype not in dtypes for dtypes in taken)


def sizes_of(call: Call) -> dict[str, list[int]]:
    """The shapes that tell how much work a call is.

    The first axis counts only for the first tensor and for indices: for a cache it is the capacity, not the work.
    """
    sizes: dict[str, list[int]] = {}
    for name, value in vars(call.arguments).items():
        if hasattr(value, "stride"):
            whole = not sizes or str(value.dtype).endswith(("int32", "int64"))
            if shape := list(value.shape[0 if whole else 1 :]):
                sizes[name] = shape
    return sizes


@dataclass(frozen=True)
class Entry:
    """`prefer` holds specs' labels, the fastest first. Without `dtypes` or `features` it applies whatever those are."""

    op: str
    prefer: Sequence[str]
    dtypes: Mapping[str, str] | None = None
    features: Sequence[str] | None = None
    sizes: Mapping[str, Sequence[int]] | None = None
    notes: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def applies(self, call: Call) -> bool:
        dtypes = all(call.dtypes.get(role) == dtype for role, dtype in (self.dtypes or {}).items())
        return dtypes and (self.features is None or set(self.features) == set(call.features))

    def distance(self, sizes: Mapping[str, Sequence[int]]) -> float:
        """The mean over axes of the doublings between its sizes and a call's."""
        shapes = [(own, sizes.get(name, ())) for name, own in (self.sizes or {}).items()]
        pairs = [pair for own, other in shapes if len(own) == len(other) for pair in zip(own, other, strict=True)]
        return sum(abs(math.log2(max(a, 1) / max(b, 1))) for a, b in pairs) / len(pairs) if pairs else math.inf


@dataclass(frozen=True, eq=False)
class Tuning:
    """`card` is as in `Device.card`, or "cpu". Without a `card_name` it serves every card of that generation."""

    path: str
    card: str
    card_name: str
    entries: Sequence[Entry]

    def misfit(self, device: Device) -> str | None:
        """Why it says nothing about `device`."""
        names = [name.casefold().split() for name in (self.card_name, device.name) if name and name != device.card]
        named_alike = len(names) < 2 or names[0] == names[1]
        if self.card == (device.card or device.kind) and named_alike:
            return None
        made_for = f"{self.card_name} ({self.card})" if self.card_name else self.card
        return f"the tuning file {self.path} is for {made_for}, not for {device}"

    def strays(self, ops: Mapping[str, Op], specs: Mapping[str, Sequence[KernelSpec]]) -> Iterator[str]:
        """Names that mean nothing here: slips of the hand, or what another release or a missing plug-in has."""
        for place, entry in enumerate(self.entries, 1):
            if (op := ops.get(entry.op)) is None:
                yield f"the op {entry.op!r} in entry {place}"
                continue
            own = specs[op.name]
            unknown = {
                "spec": [word for word in entry.prefer if not any(spec.answers_to(word) for spec in own)],
                "feature": [word for word in entry.features or () if word not in op.feature_names],
                "role": [word for word in entry.dtypes or () if word not in (op.roles or op.signature.parameters)],
                "dtype": [dtype for role, dtype in (entry.dtypes or {}).items() if _all_decline(own, role, dtype)],
                "argument": [word for word in entry.sizes or () if word not in op.signature.parameters],
            }
            yield from (f"the {what} {word!r} in entry {place}" for what, words in unknown.items() for word in words)

    def preferred(self, op: str, call: Call) -> Sequence[str]:
        """The labels in the entry that is nearest to the call; of equally near ones, the last."""
        entries = [entry for entry in reversed(self.entries) if entry.op == op and entry.applies(call)]
        sizes = sizes_of(call) if entries else {}
        return min(entries, key=lambda entry: entry.distance(sizes)).prefer if entries else ()
