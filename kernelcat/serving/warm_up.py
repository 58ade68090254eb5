"""Compiling and checking the kernels of a rehearsal, until every call of it has one that works.

A rehearsal runs twice. The first time nothing is launched, which tells what to compile side by side. The second time
each call is compared with the reference. If that strikes a spec, both are repeated for its op.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, Protocol

import torch

from kernelcat.alarms import check_indices
from kernelcat.ops.common.catalog import CATALOG, describe
from kernelcat.registry import settings
from kernelcat.registry.catalog import strike_message
from kernelcat.registry.device import Device
from kernelcat.registry.errors import NoKernelError, StruckWarning, UncheckedWarning, cause, warn_caller
from kernelcat.registry.fork_safety import fork_safe
from kernelcat.registry.op import Op
from kernelcat.registry.selector import LOAD_FAILURES, Decision
from kernelcat.registry.spec import KernelBackend, KernelSpec
from kernelcat.serving import proof
from kernelcat.serving.compare_call import run_reference
from kernelcat.serving.model_calls import Keywords
from kernelcat.serving.values import Blanks, Values


class Stage(Protocol):
    """What a rehearsal makes its calls on.

    Attributes:
        card: the device that will serve.
        make: the maker of the calls' tensors. If it is `Blanks`, nothing runs.
    """

    card: Device
    make: Values

    def wants(self, op: Op) -> bool:
        """False if the op's calls may be left out."""

    def if_it_fits(self) -> contextlib.AbstractContextManager[None]:
        """For the making and the calls of one batch, which is given up if the device lacks the memory."""

    def check(self, op: Op, call: Keywords) -> None:
        """Have the call's kernels compiled and compared. Its tensors stay as they are."""

    def run(self, op: Op, call: Keywords) -> Any:
        """Make the call, without comparing it."""


class Rehearsal(Protocol):
    """The calls that a model's layers will make, on small batches."""

    def __call__(self, stage: Stage) -> None: ...

    def for_later(self) -> Rehearsal:
        """The same without the caller's memory, to keep for as long as the process lives."""


def _warn_once(spec: KernelSpec, news: str, category: type[Warning]) -> None:
    event = spec.op, spec.label, category.__name__
    CATALOG.selector.warn_once(event, category, lambda: f"{spec.op}: {spec.label} {news}")


def _decide(op: Op, call: Keywords, card: Device | None) -> Decision:
    decision = CATALOG.decide(op, (), call, device=card, stop_at_winner=True)
    if decision.winner is None:
        raise NoKernelError(f"no kernel can run {decision}")
    return decision


def _serving(op: Op, call: Keywords, card: Device | None = None) -> list[KernelSpec]:
    """The spec that gets this call, then those that a tuning file may give it to at other batch sizes."""
    found, tuning = [_decide(op, call, card)], settings.current().tuning
    if words := [word for entry in (tuning.entries if tuning else ()) if entry.op == op.name for word in entry.prefer]:
        with settings.use_tuning(None):
            found.append(_decide(op, call, card))
        named = [spec for spec in CATALOG.specs(op.name) if any(map(spec.answers_to, words))]
        found += (CATALOG.decide(op, (), call, pin=spec.backend, name=spec.name, device=card) for spec in named)
    for spec, reasons in found[0].reasons.items():
        # The selector passes over such a spec by itself, but in silence.
        if reasons and reasons[0].startswith(LOAD_FAILURES):
            _warn_once(spec, f"does not serve, because it {reasons[0]}", StruckWarning)
    return list(dict.fromkeys(decision.winner for decision in found if decision.winner))


class _Stage:
    """`ops` are the names of those to warm up, or None for all."""

    def __init__(self, card: Device, make: Values, ops: Collection[str] | None) -> None:
        self.card, self.make, self._ops = card, make, ops
        self.served: dict[str, list[KernelSpec]] = {}

    def wants(self, op: Op) -> bool:
        return self._ops is None or op.name in self._ops

    def _kernels(self, op: Op, call: Keywords, card: Device | None) -> list[KernelSpec]:
        """The specs that may get the call, other than the reference."""
        specs = _serving(op, call, card)
        self.served[op.name] = list(dict.fromkeys([*self.served.get(op.name, ()), *specs]))
        return [spec for spec in specs if not _is_reference(spec)]


class DryRun(_Stage):
    """It notes each call with the Triton specs that would get it."""

    def __init__(self, card: Device, ops: Collection[str] | None = None) -> None:
        super().__init__(card, Blanks("cpu"), ops)
        self.calls: list[tuple[KernelSpec, Keywords]] = []

    def check(self, op: Op, call: Keywords) -> None:
        if self.wants(op):
            specs = self._kernels(op, call, self.card)
            self.calls += [(spec, call) for spec in specs if spec.backend is KernelBackend.TRITON]

    run = check

    def if_it_fits(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class _Trial(_Stage):
    """It strikes the specs that fail. Their ops' further calls wait for the next round."""

    def __init__(self, device: torch.device, ops: Collection[str] | None) -> None:
        super().__init__(describe(device), Values(device), ops)
        self.struck: dict[KernelSpec, str] = {}
        self._shortage = ""

    def wants(self, op: Op) -> bool:
        return super().wants(op) and not self._lost_a_spec(op)

    def _lost_a_spec(self, op: Op) -> bool:
        return any(spec.op == op.name for spec in self.struck)

    @contextlib.contextmanager
    def if_it_fits(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not proof.is_lack_of_memory(error):
                raise
            self._shortage = self._shortage or cause(error)

    def report(self) -> None:
        for spec, reason in self.struck.items():
            sequel = "A launcher from `bind` or a CUDA graph that already has it still runs it"
            warn_caller(f"{strike_message(spec, reason)} {sequel}.", StruckWarning)
        if self._shortage:
            news = "some batches did not fit in memory, so their kernels serve unchecked, and may compile later"
            warn_caller(f"warm_up: {news}: {self._shortage}", UncheckedWarning)

    @contextlib.contextmanager
    def _striking(self, spec: KernelSpec) -> Iterator[None]:
        try:
            yield
        except proof.KernelFaultError as fault:
            CATALOG.strike(spec, self.struck.setdefault(spec, str(fault)))
        except proof.CannotCompareError as error:
            _warn_once(spec, f"serves, but could not be compared with the reference: {error}", UncheckedWarning)

    def check(self, op: Op, call: Keywords) -> None:
        if self.wants(op):
            for spec in self._kernels(op, call, None):
                with self._striking(spec):
                    proof.prove(op, spec, call, self.make)
            if not self._lost_a_spec(op):
                CATALOG.get_kernel(op.name).bind(**call)  # warns if only the reference is left

    def run(self, op: Op, call: Keywords) -> Any:
        results = []
        for spec in () if self._lost_a_spec(op) else self._kernels(op, call, None):
            with self._striking(spec):
                results.append(proof.launch(spec, call, self.make.device))
                break
        return results[0] if results else run_reference(op, call)


def _compile(dry: DryRun, device: torch.device, workers: int | None, show: bool) -> None:
    try:
        from kernelcat.serving.compile_together import compile_together
    except Exception:  # Triton is broken, and the selector will say why
        return
    compile_together(dry.calls, device, workers, show)


class _WarmUp(NamedTuple):
    """A finished one, with the settings that it ran under and the specs that it left to serve each op."""

    rehearsal: Rehearsal
    device: torch.device
    context: contextvars.Context
    served: dict[str, list[KernelSpec]]


_finished: list[_WarmUp] = []
_lock = fork_safe(threading.RLock())


@contextlib.contextmanager
def _on(device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if torch.get_default_device().type != "cpu":  # as while an engine builds its model
            stack.enter_context(torch.device("cpu"))
        yield


def _rehearse(job: _WarmUp, ops: Collection[str] | None, workers: int | None, show: bool) -> None:
    """Bring `job.served` up to date for `ops`."""
    with _on(job.device):
        while ops is None or ops:
            job.rehearsal(dry := DryRun(describe(job.device), ops))
            job.served.update(dry.served)
            specs = [spec for found in dry.served.values() for spec in found]
            if job.device.type == "meta" or (job.device.type == "cpu" and all(map(_is_reference, specs))):
                return
            check_indices(wait=job.device.type == "cuda")  # an earlier call's report must not count against a kernel
            if dry.calls and job.device.type == "cuda":
                _compile(dry, job.device, workers, show)
            dry.calls.clear()
            trial = _Trial(job.device, ops)
            try:
                with trial.if_it_fits():
                    job.rehearsal(trial)
            finally:  # a strike outlasts an error that the caller may catch
                trial.report()
            job.served.update(trial.served)
            ops = {spec.op for spec in trial.struck}


def _is_reference(spec: KernelSpec) -> bool:
    return spec is CATALOG.op(spec.op).reference_spec


def _orphaned(job: _WarmUp) -> set[str]:
    return {op for op, specs in job.served.items() if any(spec in CATALOG.selector.struck for spec in specs)}


def rehearse(rehearsal: Rehearsal, device: torch.device, workers: int | None, show: bool) -> dict[str, KernelSpec]:
    """Returns the first spec that serves each op."""
    with _lock:
        job = _WarmUp(rehearsal, device, contextvars.copy_context(), {})
        _rehearse(job, None, workers, show)
        if not all(_is_reference(spec) for specs in job.served.values() for spec in specs):
            _finished.append(job._replace(rehearsal=rehearsal.for_later()))
        # A spec that fails for one kind of layer is lost to all, so earlier warm-ups need their next ones too.
        while earlier := next(filter(_orphaned, _finished), None):
            try:
                earlier.context.run(_rehearse, earlier, _orphaned(earlier), workers, show)
            except BaseException:
                _finished[:] = [other for other in _finished if other is not earlier]
                raise
    return {op: specs[0] for op, specs in job.served.items()}
