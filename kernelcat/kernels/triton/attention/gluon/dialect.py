"""The names of Gluon that the kernels use, the same under every supported Triton."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kernelcat.kernels.triton.compat.gluon import ARRIVAL_SYNCS_WARPS, copy_async, reinterpret, sync_warps, tma_load

jit = gluon.jit
arrive_after_copies = async_copy.mbarrier_arrive
commit_copies, wait_for_copies = async_copy.commit_group, async_copy.wait_group


@jit
def spread(COUNT: gl.constexpr) -> gl.tensor:
    """The numbers below `COUNT`, one to a thread in turn. Of only 32, each warp has all, and reduces them alone."""
    return gl.arange(0, COUNT, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


__all__ = [
    "ARRIVAL_SYNCS_WARPS",
    "TensorDescriptor",
    "copy_async",
    "fence_async_shared",
    "gl",
    "mbarrier",
    "reinterpret",
    "spread",
    "sync_warps",
    "tma_load",
    "warpgroup_mma",
    "warpgroup_mma_wait",
]
