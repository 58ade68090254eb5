"""Fixed decay over a tree of draft tokens: masked attention, with depths in place of positions."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.linear.addressing import dot_size, tile
from kernelcat.kernels.triton.linear.decay_batch import (
    DecayBatch,
    DecayDims,
    Tiling,
    launch_tiles,
    load_tokens,
    matrix_of,
    place,
    request_of,
    start_state,
)
from kernelcat.kernels.triton.linear.decay_faults import vetted
from kernelcat.kernels.triton.linear.products import attend, bounded, product
from kernelcat.kernels.triton.runtime.launch import cdiv

_NODES = tl.constexpr(16)


@triton.jit
def _ancestors(tree: tl.tuple, node: tl.tensor, other: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return tl.load(tile(tree, node, other), (node < tokens)[:, None] & (other < tokens)[None, :], 0) != 0


@triton.jit
def _path_lengths(tree: tl.tuple, node: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    lengths = tl.zeros((_NODES,), tl.int32)
    for first in range(0, tokens, _NODES):
        lengths += tl.sum(_ancestors(tree, node, first + tl.arange(0, _NODES), tokens).to(tl.int32), 1)
    return lengths


@triton.jit(do_not_specialize=["mask_request", "mask_row", "mask_column", "tokens"])
def _attend_tree(
    batch: DecayBatch,
    mask: tl.tensor,
    mask_request: tl.tensor,
    mask_row: tl.tensor,
    mask_column: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    C: tl.constexpr,
) -> None:
    outer, head, channel, value = place(C)
    request = vetted(batch, request_of(batch, outer // tl.cdiv(tokens, _NODES), head, tokens), tokens, value, C)
    if request.slot < 0:
        return
    tree = (mask + request.index * mask_request, mask_row, mask_column)
    node = outer % tl.cdiv(tokens, _NODES) * _NODES + tl.arange(0, _NODES)
    path = _path_lengths(tree, node, tokens)
    queries, size = bounded(load_tokens(batch.q, request, node, tokens, channel, C.K))
    state = start_state(batch, request, channel, value, C)
    out = product(queries, state, tl.zeros((_NODES, C.BV), tl.float32), queries.dtype)
    out *= tl.exp2(-request.rate * path)[:, None]
    for first in range(0, tokens, _NODES):
        other = first + tl.arange(0, _NODES)
        keys = load_tokens(batch.k, request, other, tokens, channel, C.K)
        values = load_tokens(batch.v, request, other, tokens, value, C.V)
        decay = tl.exp2(-request.rate * (path[:, None] - _path_lengths(tree, other, tokens)[None, :]))
        out = attend(queries, keys, values, tl.where(_ancestors(tree, node, other, tokens), decay, 0.0), out)
    inside = (node < tokens)[:, None] & (value < C.V)[None, :]
    tl.store(tile(matrix_of(batch.o, request), node, value), out * (size * scale), inside)


def attend_tree(batch: DecayBatch, dims: DecayDims, mask: Tensor, scale: float) -> None:
    tokens, width = mask.shape[1], dot_size(dims.key_dim)
    tiling = Tiling(width, min(8192 // width, dot_size(dims.value_dim)))
    tiles = dims.requests * cdiv(tokens, _NODES.value)
    launch_tiles(_attend_tree, tiles, dims, tiling, batch, mask, *mask.stride(), tokens, scale)
