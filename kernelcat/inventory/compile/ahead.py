"""Filling Triton's disk cache, on many cores, with the kernels that test cases will need. Importing this loads Triton.

The child processes give the launchers tensors on the host, and never touch the GPU. They report nothing: what fails
in them fails again when the case is really run.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kernelcat.inventory.compile.cross_compile import gpu_like
from kernelcat.kernels.triton.runtime import aot
from kernelcat.ops.common.cases import Cases
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.device import Device
from kernelcat.registry.spec import KernelSpec
from kernelcat.serving.forks import Forks

# A child takes no new task after this long, so that its parent can show the progress.
_TURN_SECONDS = 15


class Task(NamedTuple):
    spec: KernelSpec
    cases: Cases
    case: str


def _requests(task: Task, device: Device) -> list[aot.KernelRequest]:
    spec, call = task.spec, task.cases.make(task.case, "cpu")[0]
    if not CATALOG.decide(CATALOG.op(spec.op), (), call, pin=spec.backend, name=spec.name, device=device).winner:
        return []
    return list(aot.requests_of(CATALOG.launcher(spec), call).values())


def _take_turn(tasks: Sequence[Task], taken: Any, claims: Path, device: Device, launcher_class: Any) -> None:
    """`taken` counts the tasks that any child has begun, and `claims` has a file for each kernel that one has."""
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    end = time.monotonic() + _TURN_SECONDS
    with aot.standing_in(gpu_like(device)):
        while time.monotonic() < end:
            with taken.get_lock():
                if taken.value == len(tasks):
                    return
                task, taken.value = tasks[taken.value], taken.value + 1
            with contextlib.suppress(Exception):
                for request in _requests(task, device):
                    with contextlib.suppress(FileExistsError):
                        (claims / request.key).touch(exist_ok=False)
                        request.build(launcher_class)


def compile_ahead(tasks: Sequence[Task], device: Device, workers: int) -> Iterator[Task]:
    """Compile for `device`, which is this machine's card. Yields each task some time after it was begun."""
    launcher_class = None
    with contextlib.suppress(Exception):  # a driver or a launcher that does not load is for the real run to report
        launcher_class = aot.launcher_class()
    for spec in dict.fromkeys(task.spec for task in tasks):
        with contextlib.suppress(Exception):
            CATALOG.launcher(spec)  # imported once, for all children
    aot.prepare_to_fork()
    taken, running, shown = multiprocessing.get_context("fork").Value("i", 0), 0, 0
    with tempfile.TemporaryDirectory() as claims, Forks(workers) as forks:
        while running or shown < len(tasks):
            if forks.is_idle and running < len(tasks) - taken.value:
                forks.submit(None, lambda: _take_turn(tasks, taken, Path(claims), device, launcher_class))
                running += 1
            else:
                forks.next_result()
                running, before, shown = running - 1, shown, taken.value
                if shown == before and not running:
                    return  # all is done, or children die before they can take a task
                yield from tasks[before:shown]
