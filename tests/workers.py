"""Hooks for a run that pytest-xdist deals to several processes."""

import os

import pytest
import torch

from kernelcat.verification.verify import still_works

# Neighbouring cases often share a kernel, but a whole op's would be too much for one worker.
_CASES_AT_A_TIME = 4


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Each worker gets an equal run of the list. Long tests go to the heads of the runs, so that none ends last.

    The ops' cases are dealt out next. Many later tests use their kernels, and would otherwise wait for each in turn.
    """
    workers = getattr(config, "workerinput", {}).get("workercount", 1)
    heads, cases, others = [[] for _ in range(workers)], [], []
    for item in items:
        if not item.get_closest_marker("long"):
            (cases if item.name.startswith("test_matches_the_float64_reference[") else others).append(item)
    limits = {item: mark.kwargs.get("workers", workers) for item in items if (mark := item.get_closest_marker("long"))}
    for item in sorted(limits, key=limits.get):
        min(heads[: limits[item]], key=len).append(item)
    for start in range(0, len(cases), _CASES_AT_A_TIME):
        min(heads, key=len).extend(cases[start : start + _CASES_AT_A_TIME])
    total = len(items)
    items.clear()
    for done, head in enumerate(heads):
        room = max((total - len(items)) // (workers - done) - len(head), 0)
        items += head + others[:room]
        del others[:room]


def pytest_runtest_logfinish():
    """After a CUDA fault every later test of the process would fail. pytest-xdist replaces a worker that exits."""
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized() and not still_works("cuda"):
        os._exit(1)
