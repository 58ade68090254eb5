"""Splitting keys without changing a bit of the result, for the batch-invariant mode.

Keys are cut into chunks at fixed positions. Each chunk is attended from an empty state, and the chunks' results are
folded together in order. One program may do all of that, or each chunk may have a program, with the folding left to
`combine_units`. The arithmetic is the same, so the scheduler is free to choose.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.common.lse import pivot, reciprocal

# The first chunks have 512 keys, and later ones grow: 1,500 keys at the position 16,000, and 4,000 at 128,000. A decode
# waits for its longest chunk, and a prefill pays for each chunk that it starts.
_UNIT = tl.constexpr(128)


@triton.jit
def chunk_start(chunk: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The chunk's first tile of keys."""
    return (4 * chunk + (chunk * chunk >> 2)) * ((_UNIT + C.block_n - 1) // C.block_n)


@triton.jit
def chunks_of(first_tile: tl.tensor, last_tile: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The chunks that hold the tiles `first_tile .. last_tile`, as a range of at least one."""
    return _chunk_at(first_tile, C), _chunk_at(tl.maximum(last_tile - 1, first_tile), C) + 1


@triton.jit
def _chunk_at(tile: tl.tensor, C: tl.constexpr) -> tl.tensor:
    units = (tile // ((_UNIT + C.block_n - 1) // C.block_n)).to(tl.float32)
    # The root is not exact, so this is the chunk or the one before it.
    chunk = tl.maximum(tl.sqrt(4 * units + 67) - 8.5, 0.0).to(tl.int32)
    return chunk + (chunk_start(chunk + 1, C) <= tile).to(tl.int32)


@triton.jit
def rounded(lse: tl.tensor) -> tl.tensor:
    """`lse` as it would come from memory. Its last multiplication could otherwise be fused with a later subtraction."""
    return tl.minimum(lse, 3.4e38, tl.PropagateNan.ALL)


@triton.jit
def fold(values: tl.tensor, lse: tl.tensor, more: tl.tensor, more_lse: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Merge the next chunk's result, leaving the compiler no choice of roundings. An empty side changes nothing."""
    largest = pivot(tl.maximum(lse, more_lse))
    weight, more_weight = tl.exp(lse - largest), tl.exp(more_lse - largest)
    total = weight + more_weight
    scale = reciprocal(total)
    return tl.fma(values, (weight * scale)[:, None], more * (more_weight * scale)[:, None]), largest + tl.log(total)
