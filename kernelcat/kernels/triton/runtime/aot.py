"""Finding and compiling the kernels that a launcher needs without running them, also for a GPU that is absent."""

from __future__ import annotations

import contextlib
import hashlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import triton_key
from triton.runtime.errors import OutOfResources

from kernelcat.kernels.triton import INTERPRETED
from kernelcat.kernels.triton.compat.interception import (
    NotCompiledError,
    only_from_the_cache,
    plain_run,
    replacing_compilation,
    replacing_launches,
    using_driver,
)
from kernelcat.kernels.triton.compat.ptxas import inspect, sound_options
from kernelcat.kernels.triton.runtime import amd
from kernelcat.kernels.triton.runtime.hardware import Gpu, gpu_of
from kernelcat.kernels.triton.runtime.launch import compile_and_load

COMPILER = f"Triton {triton.__version__}"

_TENSOR_COLUMNS = 512


class Usage(NamedTuple):
    """What a compiled kernel takes of a card. Registers and spills are for each thread."""

    name: str
    shared_bytes: int
    registers: int
    spilled_bytes: int
    tensor_columns: int = 0

    def enforce(self, gpu: Gpu) -> None:
        """Raise as loading the kernel on that card would. Launchers may answer with a smaller tile."""
        if self.shared_bytes > gpu.shared_bytes:
            raise OutOfResources(self.shared_bytes, gpu.shared_bytes, f"shared memory of {self.name}")
        if self.tensor_columns > _TENSOR_COLUMNS:
            raise OutOfResources(self.tensor_columns, _TENSOR_COLUMNS, f"tensor memory of {self.name}")


def usage(kernel: Any) -> Usage:
    if kernel.metadata.target.backend == "hip":
        counts = dict(re.findall(r"\.(vgpr_count|vgpr_spill_count):\s*(\d+)", kernel.asm["amdgcn"]))
        registers, spilled_bytes = int(counts["vgpr_count"]), 4 * int(counts["vgpr_spill_count"])
    else:
        counts = dict(re.findall(r"(REG|STACK):(\d+)", inspect(kernel.asm["cubin"], "-res-usage")))
        registers, spilled_bytes = int(counts["REG"]), int(counts["STACK"])
    columns = getattr(kernel.metadata, "tmem_size", None) or 0
    return Usage(kernel.name, kernel.metadata.shared, registers, spilled_bytes, columns)


class KernelRequest(NamedTuple):
    """A kernel that a launcher asked for. On one card and one Triton, equal keys mean equal machine code."""

    key: str
    kernel: Any
    args: tuple[Any, ...]
    options: dict[str, Any]

    def compile(self, **options: Any) -> Any:
        return plain_run(self.kernel, *self.args, grid=(1,), warmup=True, **self.options | options)

    def is_missing(self) -> bool:
        """Whether it has yet to be compiled, because Triton's disk cache lacks it. Other failures wait for its use."""
        try:
            with only_from_the_cache(self.kernel):
                self.compile()
        except Exception as error:
            return isinstance(error, NotCompiledError)
        return False

    def build(self, launcher_class: Any) -> None:
        """Leave in the disk cache all that a first launch would make. It does not touch the GPU."""
        compiled = self.compile(**sound_options(self.compile, self.options))
        if launcher_class:
            launcher_class(compiled.src, compiled.metadata)  # Triton 3.6 compiles a C file for each signature


def launcher_class() -> Any:
    """What `KernelRequest.build` needs of this machine's driver, which a forked child could not load."""
    return triton.runtime.driver.active.launcher_cls


@contextlib.contextmanager
def requesting(notice: Callable[[KernelRequest], None]) -> Iterator[None]:
    """Within the block, launchers given CPU or meta tensors neither run nor compile anything.

    `notice` gets each kernel that this process has not compiled yet. What it raises reaches the launcher.
    """
    if INTERPRETED:
        raise RuntimeError("kernels cannot be compiled under TRITON_INTERPRET=1")

    def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **options: Any) -> object | None:
        if not isinstance(key := plain_run(kernel, *args, grid=grid, warmup=True, **options), _Key):
            return None
        notice(KernelRequest(str(key), kernel, args, options))
        return object()  # a new kernel, so the launcher also asks for those that other lengths need

    def identify(kernel: Any, specialisation: str) -> _Key:
        return _Key(hashlib.sha256(f"{kernel.cache_key}{specialisation}".encode()).hexdigest()[:12])

    with replacing_launches(run), replacing_compilation(identify):
        yield


def requests_of(launcher: Callable[..., Any], call: Mapping[str, Any]) -> dict[str, KernelRequest]:
    """By key, the kernels that a call with CPU or meta tensors needs, and that this process has not compiled yet."""
    found: list[KernelRequest] = []
    with requesting(found.append):
        launcher(**call)
    return {request.key: request for request in found}


class _Key(str):
    """Stands where Triton would return a compiled kernel."""


def _forget_the_card() -> None:
    """Launchers cache their plans by device, and every absent card borrows the same one."""
    for name, module in list(sys.modules.items()):
        if name.startswith("kernelcat.kernels.triton."):
            for value in vars(module).values():
                if hasattr(type(value), "cache_clear"):
                    value.cache_clear()


def current_gpu() -> Gpu:
    """The card for which launchers compile when they are given CPU or meta tensors."""
    return gpu_of(torch.device("cpu"))


@contextlib.contextmanager
def standing_in(gpu: Gpu) -> Iterator[None]:
    """Within the block, Triton and the launchers take `gpu` for this machine's card."""
    target = GPUTarget("hip", gpu.gfx, 64 if gpu.gfx.startswith("gfx9") else 32) if gpu.gfx else None
    stand_in = SimpleNamespace(
        get_current_target=lambda: target or GPUTarget("cuda", gpu.sm, 32),
        get_current_device=lambda: gpu,  # Triton keeps one target for each device key
        get_current_stream=lambda _: 0,
    )
    with using_driver(stand_in), amd.targeted(bool(gpu.gfx)):
        _forget_the_card()
        try:
            yield
        finally:
            _forget_the_card()


def load_in_threads(requests: Iterable[KernelRequest], device: torch.device, workers: int) -> Iterator[KernelRequest]:
    """Compile kernels for a GPU that is present, load them, and yield each when it is done.

    `requests` may be slow to come. A failure is left for the kernel's launcher to meet.
    """

    def load(request: KernelRequest) -> KernelRequest:
        with contextlib.suppress(Exception):
            compile_and_load(request.kernel, device, request.args, request.options)
        return request

    pool = ThreadPoolExecutor(workers)
    running: set[Future[KernelRequest]] = set()
    try:
        for request in requests:
            finished, running = wait({*running, pool.submit(load, request)}, timeout=0)
            yield from (done.result() for done in finished)
        yield from (done.result() for done in as_completed(running))
    finally:
        pool.shutdown(cancel_futures=True)


def prepare_to_fork() -> None:
    """Hashing Triton's own files takes a second, which each child would otherwise spend again."""
    triton_key()
