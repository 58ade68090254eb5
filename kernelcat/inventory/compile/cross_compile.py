"""Compiling specs for cards that need not be present, to learn whether they fit. Importing this loads Triton.

Launchers run here, but compile nothing. Each kernel that they ask for is compiled in a child process, and the launcher
is then run again with the answer, since it may try a smaller tile.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelcat.inventory.compile.sampling import Candidate, covering
from kernelcat.kernels.triton.runtime import aot
from kernelcat.kernels.triton.runtime.aot import KernelRequest, Usage
from kernelcat.kernels.triton.runtime.hardware import Gpu
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.device import Device
from kernelcat.registry.op import Op
from kernelcat.registry.selector import Situation, machine_reasons
from kernelcat.registry.spec import KernelSpec
from kernelcat.serving.forks import Failure, Forks, root_cause

Calls = Mapping[str, dict[str, Any]]
Key = tuple[str, str]
"""A card, and a kernel's key."""
Known = dict[Key, Usage | Failure]


class CompileError(Exception):
    """Raised in a launcher, in place of what the compiler did in the child process."""


def gpu_like(device: Device) -> Gpu:
    major, minor = device.sm or (0, 0)
    return Gpu(10 * major + minor, device.shared_bytes, device.sm_count, device.gfx)


def _measure(request: KernelRequest, gpu: Gpu) -> Usage:
    with aot.standing_in(gpu):
        return aot.usage(request.compile())


@dataclass
class Fit:
    """One spec on one card.

    Attributes:
        refusals: why it is not eligible there, or has nothing to compile.
        kernels: all that were compiled, by key. Those in `replaced` were too large, and the launcher did without them.
        faults: by case.
    """

    spec: KernelSpec
    device: Device
    refusals: list[str] = field(default_factory=list)
    cases: list[str] = field(default_factory=list)
    kernels: dict[str, Usage] = field(default_factory=dict)
    replaced: set[str] = field(default_factory=set)
    faults: dict[str, str] = field(default_factory=dict)

    def _trace(self, call: dict[str, Any], notice: Callable[[KernelRequest], None]) -> None:
        with aot.requesting(notice):
            CATALOG.launcher(self.spec)(**call)

    def _candidate(self, call: dict[str, Any]) -> Candidate:
        kernels: dict[str, str] = {}
        self._trace(call, lambda request: kernels.update({request.key: request.kernel.__name__}))
        return Candidate(call, kernels)

    def choose(self, calls_of: Callable[[Op], Calls], sample: bool) -> Calls:
        """The calls to compile: those that the spec accepts on the card, or a sample that covers them."""
        spec, op = self.spec, CATALOG.op(self.spec.op)
        self.refusals = machine_reasons(spec, Situation(self.device))
        if self.refusals or (cases := cases_of(op)) is None:
            self.refusals = self.refusals or ["the op declares no cases"]
            return {}
        calls, candidates, broken, reasons = calls_of(op), {}, [], []
        with aot.standing_in(gpu_like(self.device)):
            for name, call in calls.items():
                decision = CATALOG.decide(op, (), call, pin=spec.backend, name=spec.name, device=self.device)
                reasons += decision.reasons[spec]
                try:
                    if decision.winner:
                        candidates[name] = self._candidate(call)
                except Exception as error:
                    # Model-sized cases have no values, so a launcher that reads some can only be given the others.
                    if name not in cases.benchmarks or "meta" not in str(error).lower():
                        broken.append(name)
        useful = {name: candidate for name, candidate in candidates.items() if candidate.kernels}
        self.cases = broken + (covering(op, useful, cases.benchmarks) if sample else list(useful))
        if not self.cases:
            self.refusals = ["launches no Triton kernel"] if candidates or not reasons else list(dict.fromkeys(reasons))
        return {name: calls[name] for name in self.cases}

    def attempt(self, calls: Calls, known: Known) -> dict[Key, KernelRequest]:
        """Run the launcher on what is known. The result stands if it asks for no other kernel; returns those."""
        gpu, wanted, too_large = gpu_like(self.device), {}, set()
        self.kernels, self.replaced, self.faults = {}, set(), {}

        def notice(request: KernelRequest) -> None:
            outcome = known.get(key := (self.device.card, request.key))
            if outcome is None:
                wanted[key] = request
            elif isinstance(outcome, Failure):
                raise CompileError(f"{request.kernel.__name__} does not compile: {outcome.message}")
            else:
                self.kernels[request.key] = outcome
                too_large.add(request.key)
                outcome.enforce(gpu)
                too_large.remove(request.key)

        with aot.standing_in(gpu):
            for name, call in calls.items():
                too_large.clear()
                try:
                    self._trace(call, notice)
                    self.replaced |= too_large
                except CompileError as error:
                    self.faults[name] = str(error)
                except Exception as error:
                    self.faults[name] = root_cause(error).partition(". Reducing block sizes")[0]
        return wanted


def survey(
    fits: Iterable[Fit], calls_of: Callable[[Op], Calls], known: Known, *, sample: bool, workers: int
) -> Iterator[Fit]:
    """Fill in each of `fits`, and yield it when complete. No kernel is compiled twice, nor one that is `known`."""
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    aot.prepare_to_fork()
    fresh = collections.deque(fits)
    started: set[Key] = set()
    blocked: list[tuple[Fit, Calls, set[Key]]] = []
    with Forks(workers) as forks:
        while fresh or blocked:
            if ready := next((job for job in blocked if job[2] <= known.keys()), None):
                blocked = [job for job in blocked if job is not ready]
                fit, calls, _ = ready
            elif fresh and forks.is_idle:
                fit = fresh.popleft()
                calls = fit.choose(calls_of, sample)
            else:
                key, known[key] = forks.next_result()
                continue
            if not (wanted := fit.attempt(calls, known)):
                yield fit
                continue
            for key in wanted.keys() - started:
                forks.submit(key, functools.partial(_measure, wanted[key], gpu_like(fit.device)))
            started.update(wanted)
            blocked.append((fit, calls, set(wanted)))
