"""A draft tree's flat mask as bits, with a program for each token."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.launch import launch
from kernelcat.kernels.triton.ragged import Table, Vector, cells, read, table, vector, write

_REQUESTS = tl.constexpr(256)


@triton.jit(do_not_specialize=["size", "count"])
def _pack(
    tree_mask: Table, position_offsets: Vector, mask: Vector, prefix_lens: Vector, size: tl.tensor, count: tl.tensor
) -> None:
    token = tl.program_id(0).to(tl.int64)
    request, index, start = token // count, token % count, token * count
    if prefix_lens is not None:
        start += (index + 1) * read(prefix_lens, request)
        for first in range(0, request, _REQUESTS):
            earlier = first + tl.arange(0, _REQUESTS)
            start += count * tl.sum(read(prefix_lens, earlier, earlier < request), 0)
    bit, depth = tl.arange(0, 32), -1
    for word in range(tl.cdiv(count, 32)):
        column = 32 * word + bit
        entry = start + column
        listed = read(mask, entry, (column < count) & (entry >= 0) & (entry < size)) != 0
        seen = (listed | (column == index)).to(tl.int32)
        tl.store(cells(tree_mask, token, word), tl.sum(seen << bit, 0))
        depth += tl.sum(seen, 0)
    write(position_offsets, token, depth)


def pack_tree_mask(
    tree_mask: Tensor, position_offsets: Tensor, mask: Tensor, count: int, prefix_lens: Tensor | None = None
) -> None:
    launch(
        _pack,
        (tree_mask.shape[0],),
        tree_mask.device,
        table(tree_mask),
        *map(vector, (position_offsets, mask, prefix_lens)),
        mask.shape[0],
        int(count),
    )
