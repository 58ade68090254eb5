"""Compiling launchers' kernels for a GPU that is absent, to read what they would need on it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver
from triton.runtime.errors import OutOfResources

from kernelcat.kernels.triton import INTERPRETED
from kernelcat.kernels.triton.attention.plan import plan_for
from kernelcat.kernels.triton.hardware import Gpu, gpu_of
from kernelcat.kernels.triton.machine_code import inspect


class Usage(NamedTuple):
    name: str
    shared_bytes: int
    registers: int
    spilled_bytes: int


def usage(kernel: Any) -> Usage:
    report = inspect(kernel.asm["cubin"], "-res-usage")
    counts = dict(re.findall(r"(REG|STACK):(\d+)", report))
    return Usage(kernel.name, kernel.metadata.shared, int(counts["REG"]), int(counts["STACK"]))


def _forget_the_card() -> None:
    """These caches go by device, and every absent card borrows the same one."""
    gpu_of.cache_clear()
    plan_for.cache_clear()


@contextlib.contextmanager
def compiling_for(gpu: Gpu) -> Iterator[list[Any]]:
    """Within the block, launchers given CPU or meta tensors run nothing. Yields the distinct kernels they compile."""
    if INTERPRETED:
        raise RuntimeError("kernels cannot be compiled under TRITON_INTERPRET=1")
    limits = {"max_shared_mem": gpu.shared_bytes, "multiprocessor_count": gpu.sm_count}
    stand_in = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", gpu.sm, 32),
        get_current_device=lambda: gpu,  # Triton keeps one target for each device key
        get_current_stream=lambda _: 0,
        utils=SimpleNamespace(get_device_properties=lambda _: limits),
    )
    kernels: list[Any] = []
    plain_run = JITFunction.run

    def run(self: Any, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        kernel = plain_run(self, *args, warmup=True, **kwargs)
        if kernel is None:  # a `jit_cache_hook` has skipped the compilation
            return None
        if kernel.metadata.shared > gpu.shared_bytes:  # as loading it on the card would
            raise OutOfResources(kernel.metadata.shared, gpu.shared_bytes, f"shared memory of {kernel.name}")
        if kernel not in kernels:
            kernels.append(kernel)
        return kernel

    with mock.patch.object(driver, "_active", stand_in), mock.patch.object(JITFunction, "run", run):
        _forget_the_card()
        try:
            yield kernels
        finally:
            _forget_the_card()
