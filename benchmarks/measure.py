"""What runs inside a worker: one task at a time, on the GPU."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from benchmarks import autotuning
from benchmarks.agreement import compare
from benchmarks.card import context_is_alive, empty_run, run_to_compile
from benchmarks.draw import drawn
from benchmarks.peers import PEERS, sglang_loader
from benchmarks.peers.base import NotApplicable, Prepared
from benchmarks.results import NOT_COMPARED, OURS, Measurement, Run, Task
from benchmarks.workers import Last, one_line
from kernelcat import get_kernel
from kernelcat.inventory import timing
from kernelcat.ops.common.cases import Cases, cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.verification.verify import results_of, tensors_of

DEVICE = "cuda"
_PACKAGES = ("flashinfer-python", "fla-core", "vllm")


def _cases(op: str) -> Cases:
    cases = cases_of(CATALOG.op(op))
    assert cases is not None
    if seed := os.environ.get("BENCHMARKS_DRAW"):
        return dataclasses.replace(cases, benchmarks=drawn(int(seed)).get(op, {}))
    return cases


def _is_headline(case: str) -> bool:
    return re.fullmatch(r"[A-Z]\d+", case) is not None


def list_tasks(patterns: Sequence[str], names: Sequence[str], ours_only: bool) -> list[Task]:
    """The headline rows (D1, E2, ...) come first, so that a run that is cut short has them."""
    for pattern in patterns:
        if not CATALOG.ops(pattern):
            raise LookupError(f"no op matches {pattern!r}")
    ops = {op.name for pattern in patterns or [""] for op in CATALOG.ops(pattern) if op.cases}
    rows = [(op, case) for op in sorted(ops) for case in _cases(op).benchmarks if not names or case in names]
    if unknown := set(names) - {case for _, case in rows}:
        raise LookupError(f"none of these ops has a benchmark case named {', '.join(sorted(unknown))}")
    tasks = []
    for op, case in sorted(rows, key=lambda row: not _is_headline(row[1])):
        tasks.append(Task(op, case))
        if not ours_only:
            tasks += [Task(op, case, name, variant) for name in PEERS for variant in PEERS[name].variants(op, case)]
    return tasks


def describe_machine() -> Run:
    run = empty_run(_PACKAGES)
    if version := sglang_loader.version():
        run.packages["sglang"] = version
    run.packages["cudnn"] = str(torch.backends.cudnn.version())
    return run


def _prepare(task: Task) -> tuple[dict[str, Any], Prepared]:
    """Every task gets fresh inputs with the same values, since ops may work in place."""
    call = _cases(task.op).make(task.case, DEVICE)[0]
    if task.peer == OURS:
        return call, Prepared(functools.partial(get_kernel(task.op), **call))
    return call, PEERS[task.peer].prepare(task.op, task.variant, call)


def _first_results(op: str, call: dict[str, Any], prepared: Prepared) -> dict[str, Any]:
    returned = prepared.run()
    torch.cuda.synchronize()
    if prepared.results:
        return prepared.results(returned)
    return results_of(CATALOG.op(op), _cases(op), call, prepared.plain(returned))


@functools.lru_cache(maxsize=1)
def _our_results(op: str, case: str) -> dict[str, Any]:
    return _first_results(op, *_prepare(Task(op, case)))


def _waits_for_the_gpu(prepared: Prepared) -> bool:
    """A failed capture spoils PyTorch's allocator for the rest of the process, so look for its usual cause first."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        prepared.run()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def _time(result: Measurement, call: dict[str, Any], prepared: Prepared) -> bool:
    """Fill in the time and the timer. Return whether the process is still fit for use."""
    if _is_headline(result.case) and result.case.startswith("H"):
        result.timer, result.seconds = "host", timing.host_time(prepared.run)
        return True
    fit = True
    # An op that takes no tensors builds a table on the host or remembers one, and would leave the graph empty.
    if tensors_of(CATALOG.op(result.op), call) and not _waits_for_the_gpu(prepared):
        try:
            result.seconds = timing.graph_time(prepared.run)
            return True
        except RuntimeError:
            fit = False
    result.timer, result.seconds = "eager", timing.event_time(prepared.run)
    return fit


def _fill(result: Measurement, task: Task) -> bool:
    op = CATALOG.op(task.op)
    call, prepared = _prepare(task)
    if task.peer == OURS:
        result.kernel = get_kernel(task.op).select(**call).label
        result.bytes, result.flops = map(int, _cases(task.op).cost(op.bind((), call)))
        prepared.run()
        return _time(result, call, prepared)
    theirs = _first_results(task.op, call, prepared)
    try:
        dtypes = {tensor.dtype for tensor in tensors_of(op, call).values()}
        result.error, result.note = compare(theirs, _our_results(task.op, task.case), dtypes)
    except Exception as error:
        result.note = f"{NOT_COMPARED}: {one_line(error)}"
        if not context_is_alive():
            return False
    return _time(result, call, prepared)


def measure(task: Task) -> Measurement | Last | None:
    """Check and time a task. None means that the peer has nothing to offer on this case."""
    warnings.simplefilter("ignore")
    result = Measurement(*task)
    try:
        with autotuning.timing_briefly():
            fit = _fill(result, task)
    except NotApplicable:
        return None
    except Exception as error:
        result.seconds, result.note = None, one_line(error)
        fit = context_is_alive()
    return result if fit else Last(result)


def compile_once(task: Task) -> str | Last | None:
    warnings.simplefilter("ignore")
    if task.peer != OURS and not PEERS[task.peer].USES_TRITON:
        return None
    with autotuning.compiling_only():
        return run_to_compile(lambda: _prepare(task)[1].run())
