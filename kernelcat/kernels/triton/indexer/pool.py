"""Pooling the keys of each group that a token completes."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.cache.slots import checked_slots
from kernelcat.kernels.triton.common.checks import nan_if, report
from kernelcat.kernels.triton.common.lse import NEG_INF, pivot
from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.scans import cells, read
from kernelcat.kernels.triton.common.tensors import Table, Vector, count_of, table, vector
from kernelcat.kernels.triton.indexer.cache import Cache, cache_of, key_starts
from kernelcat.kernels.triton.runtime.hardware import gpu_of
from kernelcat.kernels.triton.runtime.launch import cdiv, constants, launch, next_power_of_2
from kernelcat.kernels.triton.runtime.replay import empty, replayable

_ALARM = Alarm("attention.pool_index_keys", "slots")


@triton.jit
def _rows(pages: Cache, place: tl.tuple, member: tl.tensor, column: tl.tensor, live: tl.tensor) -> tl.tensor:
    """That member's row of the groups whose first tokens lie at `place`."""
    return tl.load(key_starts(pages, place[0], place[1] + member)[:, None] + column, live, 0.0).to(tl.float32)


@triton.jit
def _rotated(key: tl.tensor, cos_sin: Cache, place: tl.tuple, live: tl.tensor, C: tl.constexpr) -> tl.tensor:
    HALF: tl.constexpr = C.rotary_dim // 2
    column = tl.arange(0, C.padded_dim)[None, :]
    turns, first = column < C.rotary_dim, column < HALF
    cos = _rows(cos_sin, place, 0, column % HALF, live & turns)
    sin = _rows(cos_sin, place, 0, HALF + column % HALF, live & turns)
    other = tl.where(turns, tl.where(first, column + HALF, column - HALF), column)
    partner = tl.gather(key, tl.broadcast_to(other, key.shape), 1)
    return tl.where(turns, key * cos + tl.where(first, -partner, partner) * sin, key)


@triton.jit
def _pooled(
    token_keys: Cache, gates: Cache, gate_bias: Table, place: tl.tuple, live: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The mean of the members, or with gates their softmax, which takes `C.step` members at a time."""
    column = tl.arange(0, C.padded_dim)[None, :]
    sums = tl.zeros([C.tokens, C.padded_dim], tl.float32)
    weights, largest = sums, sums + NEG_INF
    for start in range(0, C.group_size, C.step):
        if gates is None:
            for i in tl.static_range(C.step):
                sums += _rows(token_keys, place, start + i, column, live)
        else:
            logits: tl.tuple = ()
            before = largest
            for i in tl.static_range(C.step):
                own = _rows(gates, place, start + i, column, live)
                if gate_bias is not None:
                    own += tl.load(cells(gate_bias, start + i, column), column < C.dim, 0.0).to(tl.float32)
                logits += (own,)
                largest = tl.maximum(largest, own)
            kept = tl.exp(before - pivot(largest))
            sums, weights = sums * kept, weights * kept
            for i in tl.static_range(C.step):
                share = tl.exp(logits[i] - pivot(largest))
                sums, weights = sums + share * _rows(token_keys, place, start + i, column, live), weights + share
    return tl.where(live, sums / (C.group_size if gates is None else weights), 0.0)


@triton.jit(do_not_specialize=["tokens"])
def _pool(
    token_keys: Cache,
    slots: Vector,
    gates: Cache,
    gate_bias: Table,
    norm_weight: Vector,
    norm_eps: tl.tensor,
    cos_sin: Cache,
    keys: tl.tensor,
    key_slots: tl.tensor,
    tokens: tl.tensor,
    alarm: tl.tensor,
    C: tl.constexpr,
) -> None:
    wait_for_previous(C.pdl)
    token = tl.program_id(0).to(tl.int64) * C.tokens + tl.arange(0, C.tokens)
    column, capacity = tl.arange(0, C.padded_dim)[None, :], count_of(token_keys.pages_code).to(tl.int64) * C.page
    slot, fault = checked_slots(tl.where(token < tokens, read(slots, token, token < tokens), -1), capacity, "slots")
    completes = (slot >= 0) & (slot % C.group_size == C.group_size - 1)
    key = tl.zeros([C.tokens, C.padded_dim], tl.float32)
    if tl.max(completes.to(tl.int32)) > 0:
        place, live = (slot // C.page, slot % C.page - (C.group_size - 1)), completes[:, None] & (column < C.dim)
        key = _pooled(token_keys, gates, gate_bias, place, live, C)
        if norm_weight is not None:
            weight = tl.load(norm_weight.base + column.to(tl.int64) * norm_weight.stride, column < C.dim, 0.0)
            key *= tl.rsqrt(tl.sum(key * key, 1)[:, None] / C.dim + norm_eps) * weight.to(tl.float32)
        if cos_sin is not None:
            key = _rotated(key, cos_sin, place, live, C)
    key = nan_if(fault[:, None] != 0, tl.where(completes[:, None], key, 0.0))
    tl.store(keys + token[:, None] * C.dim + column, key, (token < tokens)[:, None] & (column < C.dim))
    tl.store(key_slots + token, tl.where(completes, slot // C.group_size, -1), token < tokens)
    report(alarm, fault)


@replayable
def pool_index_keys(
    token_keys: Tensor,
    slots: Tensor,
    group_size: int,
    *,
    gates: Tensor | None = None,
    gate_bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    cos_sin: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    (_, page, dim), tokens, device = token_keys.shape, slots.shape[0], slots.device
    alarm, rotary_dim = _ALARM.on(device), 0 if cos_sin is None else cos_sin.shape[2]
    results = empty((tokens, dim), token_keys.dtype, device), empty(tokens, slots.dtype, device)
    padded_dim, group_size, pdl = next_power_of_2(dim), int(group_size), gpu_of(device).has_pdl
    sizes = {"page": page, "dim": dim, "rotary_dim": rotary_dim, "group_size": group_size, "padded_dim": padded_dim}
    each, step = min(max(1024 // padded_dim, 1), 4), max(n for n in range(1, 17) if group_size % n == 0)
    fixed = constants(**sizes, tokens=each, step=step, pdl=pdl)
    gate_pages, angles = (None if pages is None else cache_of(pages) for pages in (gates, cos_sin))
    steps = gate_pages, table(gate_bias), vector(norm_weight), float(norm_eps), angles
    arguments = cache_of(token_keys), vector(slots), *steps, *results, tokens, alarm
    launch(_pool, (cdiv(tokens, each),), device, *arguments, C=fixed, num_warps=4, launch_pdl=pdl)
    return results
