"""Which kernels serve `sparse_attention` on Hopper, where each tile of keys is a run of 16-bit rows (see `runs`)."""

from __future__ import annotations

from kernelcat.kernels.triton.attention.core.config import Tile
from kernelcat.kernels.triton.attention.plan import tiles
from kernelcat.kernels.triton.attention.plan.cost import Workload
from kernelcat.kernels.triton.attention.plan.kernels import Arguments, Kernels, Portable
from kernelcat.kernels.triton.attention.plan.plan import Plan
from kernelcat.kernels.triton.attention.plan.setup import Setup
from kernelcat.kernels.triton.runtime.hardware import Gpu
from kernelcat.kernels.triton.sparse import by_block
from kernelcat.kernels.triton.sparse.paged_problem import SparseProblem

# So many lists for each SM keep the memory busy. If they are also short, splitting costs more than it can even out.
_LISTS_PER_SM, _SHORT_LIST = 1.5, 4096
RUN = 64
"""No tile has more keys."""


def has_large_blocks(setup: Setup) -> bool:
    dims, own = setup.dims, setup.own
    plain = (dims.q_bytes, dims.kv_bytes) == (2, 2) and not dims.shared_kv
    return setup.gpu.has_wgmma and plain and own.keys_per_entry % RUN == 0 and own.rows_per_page % RUN == 0


def _tile(gpu: Gpu, widths: tiles.Widths, heads: int) -> Tile:
    """The one with the most loads in flight. A third program on an SM would only mean more splits."""
    return tiles.key_tiles(gpu, widths, heads, True, 64)[-1]._replace(resident=2)


class _WholeIfShort:
    """Takes the place of the kernel for whole lists, and leaves long lists to a plan with the `usual` kernels."""

    def __init__(self, setup: Setup, usual: Kernels) -> None:
        self._whole, self._plan = usual.query_tiled, Plan(setup, lambda _: usual)

    def run(self, problem: SparseProblem, out: Arguments, load: Workload, min_q_len: int) -> bool:
        if load.keys <= _SHORT_LIST * load.tokens:
            return self._whole.run(problem, out, load, min_q_len)
        self._plan.run(problem, out, load.batch, load.tokens, load.longest, load.keys)
        return False

    def compile(self, problem: SparseProblem, out: Arguments) -> None:
        self._whole.compile(problem, out)


def large_block_kernels(setup: Setup, query_tiled_from: float) -> Kernels:
    """From `query_tiled_from` tokens on, not even long lists are split."""
    usual = Portable(_tile)(setup)._replace(query_tiled_from=query_tiled_from)
    by_query = _WholeIfShort(setup, usual)
    return usual._replace(
        query_tiled=by_block.ByBlock(setup, by_query) if by_block.suits(setup) else by_query,
        query_tiled_from=_LISTS_PER_SM * setup.gpu.sm_count / setup.dims.kv_heads,
    )
