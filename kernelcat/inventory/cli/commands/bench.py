"""`kernelcat bench`: each kernel's time on model-sized cases, beside what the card can do."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import torch
import typer

from kernelcat.inventory import timing
from kernelcat.inventory.cli import options
from kernelcat.inventory.cli.options import Backend, CaseNames, Json, PatternArgument, UsageError
from kernelcat.inventory.cli.terminal import Row, print_table, say
from kernelcat.ops.common.cases import Cases, cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.errors import cause
from kernelcat.registry.op import Op
from kernelcat.registry.spec import KernelBackend, KernelSpec
from kernelcat.serving.progress import progress
from kernelcat.verification.machine import local_device
from kernelcat.verification.verify import refusal, still_works, tensors_of

_FIGURES = ("time", "TB/s", "TFLOP/s", "of limit")


@dataclasses.dataclass(frozen=True)
class _Result:
    """One spec on one case: its figures, or why it was `skipped`, or how it `failed`."""

    spec: KernelSpec
    case: str
    seconds: float | None = None
    captured: bool | None = None
    bytes: int = 0
    flops: int = 0
    skipped: str | None = None
    failed: str | None = None

    def record(self, limits: timing.Limits) -> dict[str, Any]:
        record: dict[str, Any] = {"op": self.spec.op, "backend": self.spec.backend.value, "name": self.spec.name}
        record |= {"case": self.case, "seconds": self.seconds, "captured": self.captured}
        least = max(self.bytes / limits.bytes_per_second, self.flops / limits.flops_per_second)
        work = {"bytes_per_second": self.bytes, "flops_per_second": self.flops, "share_of_limit": least}
        record |= {key: amount / self.seconds if self.seconds else None for key, amount in work.items()}
        return record | {"skipped": self.skipped, "failed": self.failed}

    def row(self, limits: timing.Limits) -> Row:
        if self.seconds is None:
            return self.case, self.spec.label, f"FAILED: {self.failed}" if self.failed else f"skipped: {self.skipped}"
        figures = self.record(limits)
        return (
            self.case,
            self.spec.label + ("" if self.captured else "*"),
            f"{self.seconds * 1e6:.1f}us" if self.seconds < 0.01 else f"{self.seconds * 1e3:.1f}ms",
            f"{figures['bytes_per_second'] / 1e12:.2f}",
            f"{figures['flops_per_second'] / 1e12:.1f}" if self.flops else "-",
            f"{figures['share_of_limit']:.0%}",
        )


def _unfinished(spec: KernelSpec, case: str, error: Exception) -> _Result:
    if isinstance(error, torch.OutOfMemoryError):
        return _Result(spec, case, skipped="does not fit in this card's memory")
    return _Result(spec, case, failed=cause(error))


def _measure(op: Op, spec: KernelSpec, cases: Cases, case: str, call: dict[str, Any]) -> _Result:
    try:
        if reason := refusal(spec, call):
            return _Result(spec, case, skipped=reason)
        cost = cases.cost(op.bind((), call))
        kernel = CATALOG.get_kernel(spec.op, spec.backend, name=spec.name)
        captured = spec.graph_safe and bool(tensors_of(op, call))
        seconds = (timing.graph_time if captured else timing.event_time)(lambda: kernel(**call))
    except Exception as error:
        return _unfinished(spec, case, error)
    return _Result(spec, case, seconds, captured, int(cost.bytes), int(cost.flops))


def _run_case(op: Op, specs: Sequence[KernelSpec], cases: Cases, case: str) -> list[_Result]:
    torch.cuda.empty_cache()
    try:
        call = cases.make(case, local_device())[0]
    except Exception as error:
        return [_unfinished(spec, case, error) for spec in specs]
    return [_measure(op, spec, cases, case, call) for spec in specs]


def _print(results: Sequence[_Result], limits: timing.Limits, untimed: dict[str, str]) -> None:
    groups: dict[str, list[Row]] = {name: [("-", reason)] for name, reason in untimed.items()}
    for result in results:
        groups.setdefault(result.spec.op, []).append(result.row(limits))
    rates = f"{limits.bytes_per_second / 1e12:.2f} TB/s and {limits.flops_per_second / 1e12:.0f} TFLOP/s"
    say(f"{options.device_named(None)} sustains {rates}.")
    say()
    print_table(("case", "kernel", *_FIGURES), dict(sorted(groups.items())), right=_FIGURES)
    if any(result.captured is False for result in results):
        say()
        say("* Cannot be captured in a CUDA graph, so its time includes the host's.")


def bench(
    pattern: PatternArgument = None, backend: Backend = None, case: CaseNames = None, as_json: Json = False
) -> None:
    """Time kernels on model-sized cases. References are slow, so they need --backend reference."""
    specs_by_op = options.matching_specs(pattern, backend)
    declared = {op: cases for op in specs_by_op if (cases := cases_of(op))}
    available = {op: list(declared[op].benchmarks) if op in declared else [] for op in specs_by_op}
    names = options.chosen_cases(available, case)
    if not options.device_named(None).is_gpu:
        raise UsageError("bench needs a GPU, and PyTorch sees none; `kernelcat verify` works without one")
    timed = {op: [s for s in specs_by_op[op] if backend or s.backend is not KernelBackend.REFERENCE] for op in names}
    untimed = {op.name: "has only a reference; see --backend reference" for op in names if not timed[op]}
    untimed |= {op.name: "declares no benchmark cases" for op in names if not names[op]}
    steps = [(op, name) for op in names for name in names[op] if timed[op]]

    results: list[_Result] = []
    with progress(len(steps) + 1) as begin:
        begin("the card's limits", "")
        limits = timing.limits()
        for op, name in steps:
            begin(op.name, name)
            results += (latest := _run_case(op, timed[op], declared[op], name))
            if any(result.failed for result in latest) and not still_works(local_device()):
                break

    if as_json:
        print(json.dumps([result.record(limits) for result in results], indent=2))
    else:
        _print(results, limits, untimed)
    if any(result.failed for result in results) or not any(result.seconds for result in results):
        raise typer.Exit(1)
