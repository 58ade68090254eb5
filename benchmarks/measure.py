"""What runs inside a worker: one task at a time, on the GPU."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.metadata
import os
import re
import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from benchmarks.agreement import compare
from benchmarks.draw import drawn
from benchmarks.peers import PEERS, sglang_loader
from benchmarks.peers.base import NotApplicable, Prepared
from benchmarks.results import OURS, Measurement, Run, Task
from benchmarks.workers import Last, one_line
from kernelcat import get_kernel
from kernelcat.inventory import timing
from kernelcat.ops.common.cases import Cases, cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.verification.verify import results_of, tensors_of

DEVICE = "cuda"
_PACKAGES = ("torch", "triton", "flashinfer-python", "fla-core")
_ATTEMPTS_WHEN_MEMORY_IS_SHORT = 5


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
    if not torch.cuda.is_available():
        raise RuntimeError("the benchmarks need a CUDA device")
    packages = {}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            packages[name] = importlib.metadata.version(name)
    if version := sglang_loader.version():
        packages["sglang"] = version
    packages["cudnn"] = str(torch.backends.cudnn.version())
    return Run(torch.cuda.get_device_name(), packages, *timing.limits())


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


def _context_is_alive() -> bool:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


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
        result.note = f"not compared with ours: {one_line(error)}"
        if not _context_is_alive():
            return False
    return _time(result, call, prepared)


def measure(task: Task) -> Measurement | Last | None:
    """Check and time a task. None means that the peer has nothing to offer on this case."""
    warnings.simplefilter("ignore")
    result = Measurement(*task)
    try:
        fit = _fill(result, task)
    except NotApplicable:
        return None
    except Exception as error:
        result.seconds, result.note = None, one_line(error)
        fit = _context_is_alive()
    return result if fit else Last(result)


def compile_once(task: Task) -> str | Last | None:
    """Run a task once, which fills Triton's disk cache. Return why that failed, if it did."""
    warnings.simplefilter("ignore")
    if task.peer != OURS and not PEERS[task.peer].USES_TRITON:
        return None
    failure = None
    for attempt in range(_ATTEMPTS_WHEN_MEMORY_IS_SHORT):
        time.sleep(attempt)  # the other workers' cases come and go
        short = False
        try:
            _prepare(task)[1].run()
            torch.cuda.synchronize()
            failure = None
        except NotApplicable:
            pass
        except Exception as error:
            failure, short = one_line(error), isinstance(error, torch.OutOfMemoryError)
        if not _context_is_alive():
            return Last(failure)
        torch.cuda.empty_cache()
        if not short:
            break
    return failure
