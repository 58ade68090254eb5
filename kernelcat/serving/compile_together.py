"""Compiling and loading the kernels of many calls side by side. Importing this loads Triton.

Threads do for most kernels, since Triton's passes and the assembler release the GIL. Its front end does not, and takes
up to three seconds for one of the Gluon kernels for Hopper. So those go to another process, if there are several.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import NamedTuple

import torch

from kernelcat.kernels.triton.runtime import aot
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.spec import KernelSpec
from kernelcat.serving.compile_process import LauncherCall, compiling
from kernelcat.serving.forks import usable_cores
from kernelcat.serving.model_calls import Keywords
from kernelcat.serving.progress import progress

# A new process first spends some seconds on importing PyTorch, which fewer kernels or cores do not win back.
_FEWEST_FOR_A_PROCESS = 4


class _Wanted(NamedTuple):
    """A kernel, and the first call that needs it."""

    request: aot.KernelRequest
    op: str
    call: LauncherCall


def _wanted(calls: Iterable[tuple[KernelSpec, Keywords]]) -> dict[str, _Wanted]:
    wanted: dict[str, _Wanted] = {}
    for spec, call in calls:
        # A launcher of another package may refuse tensors on the host. It then compiles when it is really called.
        with contextlib.suppress(Exception):
            for key, request in aot.requests_of(CATALOG.launcher(spec), call).items():
                wanted.setdefault(key, _Wanted(request, spec.op, LauncherCall(spec.target, call)))
    return wanted


def _in_turn(wanted: Mapping[str, _Wanted], workers: int) -> Generator[str]:
    """Each key once, when a thread should take it. One that the other process has not compiled comes last."""
    slow = {
        key: call
        for key, (request, _, call) in wanted.items()
        if request.kernel.is_gluon() and call.can_travel and request.is_missing()
    }
    left = dict.fromkeys(wanted)
    if min(len(slow), workers) >= _FEWEST_FOR_A_PROCESS:
        with contextlib.suppress(Exception), compiling(slow, workers) as compiled:
            for key in itertools.chain((key for key in wanted if key not in slow), compiled):
                del left[key]
                yield key
    yield from left


def compile_together(
    calls: Iterable[tuple[KernelSpec, Keywords]], device: torch.device, workers: int | None, show: bool
) -> None:
    """Ask the specs' launchers, with tensors on the host, which kernels they need, and load those on `device`."""
    if aot.INTERPRETED or not (wanted := _wanted(calls)):
        return
    workers = workers or usable_cores()
    silent: Callable[[str, str], None] = lambda *_: None  # noqa: E731
    with (
        progress(len(wanted)) if show else contextlib.nullcontext(silent) as step,
        contextlib.closing(_in_turn(wanted, workers)) as keys,
    ):
        for request in aot.load_in_threads((wanted[key].request for key in keys), device, workers):
            step(f"{wanted[request.key].op} {request.kernel.__name__}", "compiled")
