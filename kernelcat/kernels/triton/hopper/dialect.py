"""Gluon's names, which change between Triton versions. Nothing else in the project imports Gluon."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor


def _either(module: object, newer: str, older: str) -> Any:
    return getattr(module, newer if hasattr(module, newer) else older)


jit = gluon.jit
tma_load = _either(hopper.tma, "async_load", "async_copy_global_to_shared")
copy_async = _either(async_copy, "async_load", "async_copy_global_to_shared")
arrive_after_copies = async_copy.mbarrier_arrive
sync_warps = _either(gl, "barrier", "thread_barrier")
reinterpret = _either(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")

__all__ = ["TensorDescriptor", "fence_async_shared", "gl", "mbarrier", "warpgroup_mma", "warpgroup_mma_wait"]
