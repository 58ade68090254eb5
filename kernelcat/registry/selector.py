"""Choosing a spec for a call, with a reason for each refusal. It reads the tensors' metadata, never their values."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelcat.compat import triton_cards
from kernelcat.registry import settings
from kernelcat.registry.device import Device
from kernelcat.registry.errors import TuningWarning, cause, warn_caller
from kernelcat.registry.fork_safety import delaying_forks, fork_safe
from kernelcat.registry.host import Host
from kernelcat.registry.op import Call, Op
from kernelcat.registry.plugins import Plugins
from kernelcat.registry.settings import Settings
from kernelcat.registry.spec import KernelBackend, KernelSpec
from kernelcat.registry.targets import resolve, unmet
from kernelcat.registry.tuning import Tuning

_ORDER = {backend: place for place, backend in enumerate(KernelBackend)}

LOAD_FAILURES = ("cannot be imported", "cannot be built")
"""How the reason begins when a spec accepts a call but its code does not load. It is then the only reason."""


def _listed(words: Collection[str], conjunction: str) -> str:
    *first, last = words
    return f"{', '.join(first)} {conjunction} {last}" if first else last


@dataclass(frozen=True)
class Situation:
    """All that selection depends on, other than the call's arguments."""

    device: Device
    settings: Settings = field(default_factory=Settings)
    pin: KernelBackend | None = None
    capturing: bool = False


@dataclass(frozen=True)
class Decision:
    """Every candidate in the order tried, with the reasons why it cannot run the call (none if it can)."""

    op: Op
    call: str
    situation: Situation
    winner: KernelSpec | None
    reasons: Mapping[KernelSpec, list[str]]
    tuned: Sequence[str] = ()

    @property
    def can_read_values(self) -> bool:
        """False for tensors on "meta", which have none."""
        return self.situation.device.is_gpu or self.situation.device.kind == "cpu"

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
    reasons += filter(None, map(unmet, spec.requires_on(situation.device)))
    if not reasons and spec.backend is KernelBackend.TRITON and (sm := situation.device.sm):
        reasons += filter(None, [triton_cards.refusal(10 * sm[0] + sm[1])])
    if situation.capturing and not spec.graph_safe:
        reasons.append("cannot be captured in a CUDA graph")
    # Results on "meta" have no bits that could vary.
    if situation.settings.batch_invariant and not spec.batch_invariant and situation.device.kind != "meta":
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


class Selector:
    """Decides calls among the `ops` and `specs` of a catalog, which goes on adding to them.

    Attributes:
        struck: the specs that have failed in this process, each with how. `Catalog.strike` adds to it.
    """

    def __init__(
        self, host: Host, ops: Mapping[str, Op], specs: Mapping[str, Sequence[KernelSpec]], plugins: Plugins
    ) -> None:
        self.host = host
        self._ops, self._specs, self._plugins = ops, specs, plugins
        self.struck: dict[KernelSpec, str] = {}
        self._import_failures: dict[str, str] = {}
        self._vetted: weakref.WeakSet[Tuning] = weakref.WeakSet()
        self._warned: set[tuple[str, ...]] = set()
        self._warning_lock = fork_safe(threading.RLock())

    @delaying_forks()
    def decide(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        pin: KernelBackend | None = None,
        name: str | None = None,
        device: Device | None = None,
        capturing: bool | None = None,
        stop_at_winner: bool = False,
    ) -> Decision:
        """Check a call, then judge its candidates in order. For a made-up `device` nothing is imported or built."""
        self._plugins.load()
        self._plugins.check_variable()
        arguments = op.bind(args, kwargs)
        self.host.check_memory(op, arguments)
        op.enforce(op.check, arguments)
        actual = self.host.device_of(op, arguments)
        if capturing is None:
            capturing = actual.is_gpu and self.host.capturing()
        situation = Situation(device or actual, settings.current(), pin, capturing)
        call = Call.of(op, arguments)
        winner, verdicts = None, {}
        tuned = self._tuned(op, call, situation) if name is None else ()
        for spec in ranked(self._specs[op.name], situation.settings.preferred, tuned):
            if pin not in (None, spec.backend) or name not in (None, spec.name):
                continue
            reasons = verdicts[spec] = machine_reasons(spec, situation) + call_reasons(spec, call)
            if self.struck and spec in self.struck:
                reasons.append(f"was struck in this process, because it {self.struck[spec]}")
            if reasons or winner:
                continue
            if device is None and (failure := self._load(spec, args, kwargs)):
                reasons.append(failure)
                continue
            winner = spec
            if stop_at_winner:
                break
        return Decision(op, str(call), situation, winner, verdicts, tuned)

    def _tuned(self, op: Op, call: Call, situation: Situation) -> Sequence[str]:
        """The labels of the specs that the tuning file puts first."""
        tuning, device = situation.settings.tuning, situation.device
        if tuning is None:
            return ()
        if misfit := tuning.misfit(device):
            # A server on the right card may well make some calls on the host.
            if device.is_gpu or any(entry.op == op.name for entry in tuning.entries):
                self.warn_once((misfit,), TuningWarning, lambda: f"{misfit}, so it is ignored; run `kernelcat tune`")
            return ()
        if tuning not in self._vetted:
            if strays := list(tuning.strays(self._ops, self._specs)):
                message = f"the tuning file {tuning.path} names what is not in the catalog: {'; '.join(strays)}"
                self.warn_once((message,), TuningWarning, lambda: message)
            self._vetted.add(tuning)
        return tuning.preferred(op.name, call)

    def warn_once(self, event: tuple[str, ...], category: type[Warning], message: Callable[[], str]) -> None:
        with self._warning_lock:
            if event not in self._warned:
                warn_caller(message(), category)
                # Not reached if the user has made the warning an error, which then refuses every such call.
                self._warned.add(event)

    def launcher(self, spec: KernelSpec) -> Callable[..., Any]:
        op = self._ops[spec.op]
        return self.host.like_a_kernel(op.reference) if spec is op.reference_spec else resolve(spec.target)

    def _load(self, spec: KernelSpec, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
        """Import the spec's launcher and build what it needs; return why that failed, or None."""
        if spec.target in self._import_failures:
            return self._import_failures[spec.target]
        try:
            self.launcher(spec)
        except Exception as error:
            return self._import_failures.setdefault(spec.target, f"cannot be imported: {cause(error)}")
        try:
            if spec.prepare:
                resolve(spec.prepare)(*args, **kwargs)
        except Exception as error:
            return f"cannot be built: {cause(error)}"
        return None
