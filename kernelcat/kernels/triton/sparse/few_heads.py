"""The kernels for sparse MLA on Hopper with one small tile of heads, which spends its time waiting for 16-bit rows."""

from __future__ import annotations

from kernelcat.kernels.triton.attention.core.config import Tile
from kernelcat.kernels.triton.attention.core.kernels import attention_split_kv
from kernelcat.kernels.triton.attention.plan.kernels import Kernels, Portable, PortableQueryTiled, TiledKernel
from kernelcat.kernels.triton.attention.plan.setup import Dims, Setup
from kernelcat.kernels.triton.runtime.hardware import Gpu
from kernelcat.kernels.triton.sparse.common import latent_tile

# Without the code for splitting, this fits an SM four times over instead of twice.
_LEAN = Tile(16, 32, 4, 1, one_loop=True, resident=4, registers=128, recompute_invariants=True)
# For a single tile, loading ahead is only more code to run.
_SINGLE = Tile(16, 64, 4, 0)
# With fewer rounds of programs than this, a partly filled last one loses what the lean tile gains.
_ROUNDS = 3


def has_few_heads(gpu: Gpu, dims: Dims) -> bool:
    return gpu.has_wgmma and dims.heads <= _LEAN.block_m and dims.kv_bytes == 2


def few_heads_kernels(setup: Setup) -> Kernels:
    """Large batches get a leaner kernel that never splits a list, and tiny ones a shorter one."""
    usual, single, sm_count = (
        Portable(latent_tile)(setup),
        TiledKernel(attention_split_kv, setup, _SINGLE),
        setup.gpu.sm_count,
    )
    return usual._replace(
        query_tiled=PortableQueryTiled(setup, _LEAN),
        split=[*usual.split, single],
        choose_split=lambda keys: single if keys <= _SINGLE.block_n * sm_count else usual.split[0],
        query_tiled_from=_ROUNDS * _LEAN.resident * sm_count,
    )
