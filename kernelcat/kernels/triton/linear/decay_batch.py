"""What the fixed-decay kernels know about a call, and how they find a request's tokens and start state in it."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.common.checks import outside
from kernelcat.kernels.triton.common.scans import read
from kernelcat.kernels.triton.common.tensors import Vector, stride_of, varying
from kernelcat.kernels.triton.linear.addressing import LOG2_E, state_at, tile, tokens_at
from kernelcat.kernels.triton.runtime.launch import cdiv, compile_ahead, constants, launch


class DecayLimits(NamedTuple):
    """What the indices are checked against. Make it with `limits`, which encodes the sizes with `varying`."""

    alarm: Any
    requests: Any
    tokens: Any
    slots: Any
    cache_rows: Any


@functools.lru_cache(maxsize=1024)
def limits(alarm: int, requests: int, tokens: int, slots: int, cache_rows: int = 0) -> DecayLimits:
    return DecayLimits(alarm, varying(requests), varying(tokens), varying(slots), varying(cache_rows))


class DecayBatch(NamedTuple):
    """Strided tensors as in `addressing`, and a `Vector` or None for each fact about the requests.

    Without `slots`, request b is row b of the batch axis and has slot b. Without `offsets`, requests follow one
    another; without `lengths`, they have the kernel's `tokens` each; without `resumes`, all start from their slot.
    `limits` goes with `slots`.
    """

    q: Any
    k: Any
    v: Any
    o: Any
    pool: Any
    rates: Any
    slots: Any = None
    limits: Any = None
    offsets: Any = None
    lengths: Any = None
    resumes: Any = None


class DecayRequest(NamedTuple):
    index: Any
    head: Any
    row: Any
    begin: Any
    length: Any
    slot: Any  # negative if the request is padding or has a bad index
    resumes: Any
    rate: Any  # base 2


class DecayDims(NamedTuple):
    requests: int
    heads: int
    key_dim: int
    value_dim: int


class Tiling(NamedTuple):
    """A program's share of a state (BK, BV), its rows of output (BM), and the tokens that it loads at a time (BN)."""

    channels: int
    values: int
    rows: int = 1
    tokens: int = 1
    warps: int = 4
    stages: int = 1


def launch_tiles(
    kernel: Any,
    outer: int,
    dims: DecayDims,
    tiling: Tiling,
    batch: DecayBatch,
    *args: Any,
    others: Iterable[Tiling] = (),
) -> None:
    """Launch `outer` programs for each tile of each head's state; the kernel finds its own with `place`.

    `others`, which later calls may choose, are compiled together with the first launch.
    """
    programs = outer * dims.heads * cdiv(dims.key_dim, tiling.channels) * cdiv(dims.value_dim, tiling.values)
    device = batch.q[0].device
    if launch(kernel, (programs,), device, batch, *args, **_options(dims, tiling)):
        for other in others:
            compile_ahead(kernel, device, batch, *args, **_options(dims, other))


def _options(dims: DecayDims, tiling: Tiling) -> dict[str, Any]:
    channels, values, rows, tokens, warps, stages = tiling
    sizes = constants(H=dims.heads, K=dims.key_dim, V=dims.value_dim, BK=channels, BV=values, BM=rows, BN=tokens)
    return {"C": sizes, "num_warps": warps, "num_stages": stages}


def rates_of(rates: Tensor) -> Vector:
    """Of `[H]`, `[H, 1, 1]` or `[1, H, 1, 1]`."""
    return Vector(rates, rates.stride(1 if rates.dim() == 4 else 0))


@triton.jit
def claim_of(batch: DecayBatch, index: tl.tensor, tokens: tl.tensor, live: tl.tensor = True) -> tl.tuple:
    """(slot, first row, number of rows, misplaced) of one packed request or a block of them.

    A request is misplaced if its rows are not within q. It then claims none, and neither does padding.
    """
    slot = tl.where(live, read(batch.slots, index, live), -1)
    begin = index.to(tl.int64) * tokens if batch.offsets is None else read(batch.offsets, index, live)
    length = tokens if batch.lengths is None else read(batch.lengths, index, live)
    claims = (slot >= 0) & (length != 0)
    if batch.offsets is None:
        misplaced = tl.zeros_like(claims)
    else:
        misplaced = claims & ((begin < 0) | (length < 0) | (length > stride_of(batch.limits.tokens) - begin))
    claims &= ~misplaced
    return slot, tl.where(claims, begin, 0), tl.where(claims, length, 0).to(tl.int32), misplaced


@triton.jit
def request_of(batch: DecayBatch, index: tl.tensor, head: tl.tensor, tokens: tl.tensor) -> DecayRequest:
    """A request that is misplaced, or whose slot is not in the pool, has no tokens. `decay_faults` reports it."""
    index, head = index.to(tl.int64), head.to(tl.int64)
    if batch.slots is None:
        row, begin, length, slot = index, index * 0, tokens, index
    else:
        slot, begin, length, misplaced = claim_of(batch, index, tokens)
        row, slot = index * 0, tl.where(outside(slot, stride_of(batch.limits.slots)) | misplaced, -1, slot)
    resumes = slot >= 0
    if batch.resumes is not None:
        resumes &= read(batch.resumes, index) > 0
    rate = tl.load(batch.rates.base + head * batch.rates.stride).to(tl.float32) * LOG2_E
    return DecayRequest(index, head, row, begin, tl.where(slot >= 0, length, 0).to(tl.int32), slot, resumes, rate)


@triton.jit
def matrix_of(tensor: tl.tuple, request: DecayRequest) -> tl.tuple:
    return tokens_at(tensor, request.row, request.begin, request.head)


@triton.jit
def load_tokens(
    tensor: tl.tuple, request: DecayRequest, token: tl.tensor, end: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Rows `token` of a request, with zeros from `end` on."""
    inside = (token < end)[:, None] & (column < WIDTH)[None, :]
    return tl.load(tile(matrix_of(tensor, request), token, column), inside, 0.0)


@triton.jit
def in_state(channel: tl.tensor, value: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return (channel < C.K)[:, None] & (value < C.V)[None, :]


@triton.jit
def start_state(
    batch: DecayBatch, request: DecayRequest, channel: tl.tensor, value: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    cells = tile(state_at(batch.pool, request.slot, request.head), channel, value)
    return tl.load(cells, in_state(channel, value, C) & request.resumes, 0.0).to(tl.float32)


@triton.jit
def store_state(
    batch: DecayBatch,
    request: DecayRequest,
    slot: tl.tensor,
    state: tl.tensor,
    channel: tl.tensor,
    value: tl.tensor,
    C: tl.constexpr,
) -> None:
    cells = tile(state_at(batch.pool, slot, request.head), channel, value)
    tl.store(cells, state, in_state(channel, value, C) & (slot >= 0))


@triton.jit
def place(C: tl.constexpr) -> tl.tuple:
    """Split the grid: (the outer index, head, key channels, value channels) of this program's `[BK, BV]` tile."""
    K_PARTS: tl.constexpr = (C.K + C.BK - 1) // C.BK
    V_PARTS: tl.constexpr = (C.V + C.BV - 1) // C.BV
    program = tl.program_id(0)
    channel = program // V_PARTS % K_PARTS * C.BK + tl.arange(0, C.BK)
    value = program % V_PARTS * C.BV + tl.arange(0, C.BV)
    program //= K_PARTS * V_PARTS
    return program // C.H, program % C.H, channel, value
