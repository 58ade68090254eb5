"""The ragged indexing that kernels share, against PyTorch."""

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from kernelcat.kernels.triton.common.scans import cells, first_cursor, locate, owner_in, read, write_scan  # noqa: E402
from kernelcat.kernels.triton.common.tensors import table, vector  # noqa: E402
from kernelcat.kernels.triton.runtime.launch import launch  # noqa: E402
from tests.support import DEVICE  # noqa: E402


@triton.jit(do_not_specialize=["count", "start", "tokens"])
def _find(out, sizes, offsets, count, start, tokens, TILE: tl.constexpr):
    write_scan(offsets, read, sizes, count, count)
    tl.debug_barrier()
    cursor = first_cursor()
    for first in range(0, tokens, TILE):
        column = first + tl.arange(0, TILE)
        owner, place, cursor = locate(read, sizes, count, cursor, start + first, TILE)
        tl.store(cells(out, 0, column), owner, column < tokens)
        tl.store(cells(out, 1, column), place, column < tokens)
        tl.store(cells(out, 2, column), owner_in(offsets, count, start + column), column < tokens)


@pytest.mark.parametrize("tile", [1, 128])
@pytest.mark.parametrize(
    ("sizes", "start"),
    [([5], 0), ([0, 2, 0, 0, 3, 0], 0), ([2] + [0] * 254 + [1, 1] + [0] * 600 + [3], 0), ([2**32, 0, 4], 2**32 - 3)],
    ids=["one_request", "empty_requests", "several_steps", "past_32_bits"],
)
def test_tokens_are_traced_to_their_requests(sizes, start, tile):
    offsets = torch.tensor([0, *sizes], device=DEVICE).cumsum(0)
    token = torch.arange(start, sum(sizes), device=DEVICE)
    owner = torch.searchsorted(offsets[1:], token, right=True)
    out, scanned = token.new_full((3, len(token) + 1), -1), torch.full_like(offsets, -1)
    arguments = table(out), vector(offsets.diff()), vector(scanned), len(sizes), start, len(token) + 1, tile
    launch(_find, (1,), out.device, *arguments)
    assert torch.equal(scanned, offsets)
    assert torch.equal(out[:, :-1], torch.stack([owner, token - offsets[owner], owner]))
    assert out[0, -1] == len(sizes)
