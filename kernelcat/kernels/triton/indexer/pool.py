"""Pooling the keys of each group that a token completes."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.cache.slots import checked_slots
from kernelcat.kernels.triton.common.checks import nan_if, report
from kernelcat.kernels.triton.common.scans import cells, read
from kernelcat.kernels.triton.common.tensors import Table, Vector, count_of, table, vector
from kernelcat.kernels.triton.indexer.cache import Cache, cache_of, key_starts
from kernelcat.kernels.triton.runtime.launch import constants, launch, next_power_of_2
from kernelcat.kernels.triton.runtime.replay import empty, replayable

_ALARM = Alarm("attention.pool_index_keys", "slots")


@triton.jit
def _rotated(key: tl.tensor, cos_sin: tl.tensor, C: tl.constexpr) -> tl.tensor:
    HALF: tl.constexpr = C.rotary_dim // 2
    column = tl.arange(0, C.padded_dim)
    turns, first = column < C.rotary_dim, column < HALF
    cos = tl.load(cos_sin + column % HALF, turns, 0.0).to(tl.float32)
    sin = tl.load(cos_sin + HALF + column % HALF, turns, 0.0).to(tl.float32)
    partner = tl.gather(key, tl.where(turns, tl.where(first, column + HALF, column - HALF), column), 0)
    return tl.where(turns, key * cos + tl.where(first, -partner, partner) * sin, key)


@triton.jit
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
    alarm: tl.tensor,
    C: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, C.padded_dim)
    capacity = count_of(token_keys.pages_code).to(tl.int64) * C.page
    slot, fault = checked_slots(read(slots, token), capacity, "slots")
    completes = (slot >= 0) & (slot % C.group_size == C.group_size - 1)
    key = tl.zeros([C.padded_dim], tl.float32)
    if completes:
        page, first = slot // C.page, slot % C.page - (C.group_size - 1)
        member = tl.arange(0, C.padded_group)[:, None]
        live = (member < C.group_size) & (column < C.dim)[None, :]
        members = tl.load(key_starts(token_keys, page, first + member) + column[None, :], live, 0.0).to(tl.float32)
        if gates is None:
            key = tl.sum(members, 0) / C.group_size
        else:
            logits = tl.load(key_starts(gates, page, first + member) + column[None, :], live, 0.0).to(tl.float32)
            if gate_bias is not None:
                logits += tl.load(cells(gate_bias, member, column[None, :]), live, 0.0).to(tl.float32)
            logits = tl.where(member < C.group_size, logits, float("-inf"))
            shares = tl.exp(logits - tl.max(logits, 0)[None, :])
            key = tl.sum(shares * members, 0) / tl.sum(shares, 0)
        if norm_weight is not None:
            weight = tl.load(norm_weight.base + column.to(tl.int64) * norm_weight.stride, column < C.dim, 0.0)
            key *= tl.rsqrt(tl.sum(key * key) / C.dim + norm_eps) * weight.to(tl.float32)
        if cos_sin is not None:
            key = _rotated(key, key_starts(cos_sin, page, first), C)
    tl.store(keys + token * C.dim + column, nan_if(fault != 0, key), column < C.dim)
    tl.store(key_slots + token, tl.where(completes, slot // C.group_size, -1))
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
    padded_dim, padded_group = next_power_of_2(dim), next_power_of_2(int(group_size))
    sizes = {"page": page, "dim": dim, "rotary_dim": rotary_dim, "group_size": int(group_size)}
    fixed = constants(**sizes, padded_dim=padded_dim, padded_group=padded_group)
    gate_pages, angles = (None if pages is None else cache_of(pages) for pages in (gates, cos_sin))
    steps = gate_pages, table(gate_bias), vector(norm_weight), float(norm_eps), angles
    warps = 4 if padded_dim * padded_group <= 8192 else 16
    launch(
        _pool, (tokens,), device, cache_of(token_keys), vector(slots), *steps, *results, alarm, C=fixed, num_warps=warps
    )
    return results
