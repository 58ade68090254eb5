"""Makes Triton compile for an older NVIDIA card, and run that card's PTX on this one."""

from __future__ import annotations

import copy
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime import driver


def assemble_for(real_sm: int, posed_sm: int) -> None:
    """From now on, the PTX that is made for `posed_sm` becomes machine code for `real_sm`. It needs no GPU."""
    real = CUDABackend(GPUTarget("cuda", real_sm, 32))
    plain_cubin, plain_hash = CUDABackend.make_cubin, CUDABackend.hash

    def make_cubin(backend: Any, ptx: str, metadata: Any, options: Any, sm: int) -> bytes:
        backend, sm = (real, real_sm) if sm == posed_sm else (backend, sm)
        return plain_cubin(backend, ptx, metadata, options, sm)

    def cache_key(backend: Any) -> str:
        """The disk cache may also serve the older card itself, which must never be given this machine code."""
        return plain_hash(backend) + (f" assembled by {plain_hash(real)}" if backend.target.arch == posed_sm else "")

    CUDABackend.make_cubin, CUDABackend.hash = make_cubin, cache_key


class _Limited:
    """A driver's `utils`, with another limit on shared memory. Triton refuses to load a kernel that is above it."""

    def __init__(self, utils: Any, shared_bytes: int) -> None:
        self._utils, self._shared_bytes = utils, shared_bytes

    def get_device_properties(self, device: int) -> dict[str, int]:
        return self._utils.get_device_properties(device) | {"max_shared_mem": self._shared_bytes}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._utils, name)


def has_met_the_card() -> bool:
    """From then on, each kernel that has run remembers its target."""
    return driver._active is not None


def pose_as(sm: int, shared_bytes: int) -> None:
    """For the rest of the process, in which Triton must not have met the card yet."""
    posed = copy.copy(driver.active)
    assemble_for(posed.get_current_target().arch, sm)
    posed.get_current_target = lambda: GPUTarget("cuda", sm, 32)
    posed.utils = _Limited(posed.utils, shared_bytes)
    driver.set_active(posed)
