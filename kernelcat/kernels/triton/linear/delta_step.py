"""The delta rule one token at a time, for short sequences: each state is read once and written once."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.common.checks import nan_if, report_if
from kernelcat.kernels.triton.common.rows import strided
from kernelcat.kernels.triton.common.tensors import Vector
from kernelcat.kernels.triton.linear.addressing import indices, line, state_at, tile, tokens_at
from kernelcat.kernels.triton.linear.delta_sequences import CHUNK, first_chunk, mark_misplaced, slot_of, span
from kernelcat.kernels.triton.runtime.launch import cdiv, constants, launch, next_power_of_2

_GATED_ALARM = Alarm("attention.fused_recurrent_gated_delta_rule", "cu_seqlens")
_KDA_ALARM = Alarm("attention.fused_recurrent_kda_fwd", "cu_seqlens")


@triton.jit
def _unit(x: tl.tensor, NORMALISE: tl.constexpr) -> tl.tensor:
    x = x.to(tl.float32)
    if NORMALISE:
        x *= tl.rsqrt(tl.sum(x * x) + 1e-6)
    return x


@triton.jit
def advance_token(
    state: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    gate: tl.tensor,
    rate: tl.tensor,
    scale: tl.tensor,
    NORMALISE: tl.constexpr,
) -> tl.tuple:
    """Some rows of a `[V, K]` state after one token, and their outputs."""
    query, key = _unit(query, NORMALISE), _unit(key, NORMALISE)
    state *= tl.exp(gate.to(tl.float32))
    update = rate * (value - tl.sum(state * key[None, :], 1))
    state += update[:, None] * key[None, :]
    return state, tl.sum(state * query[None, :], 1) * scale


@triton.jit(
    do_not_specialize=[
        *("g_batch", "beta_batch", "slots_stride", "bounds_stride"),
        *("sequences", "tokens", "pool_size", "room"),
    ],
    do_not_specialize_on_alignment=["slots", "bounds"],
)
def _step_tokens(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    g: tl.tuple,
    g_batch: tl.tensor,
    beta: tl.tuple,
    beta_batch: tl.tensor,
    start: tl.tuple,
    final: tl.tuple,
    slots: tl.tensor,
    slots_stride: tl.tensor,
    bounds: tl.tensor,
    bounds_stride: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    pool_size: tl.tensor,
    room: tl.tensor,
    alarm: tl.tensor,
    scale: tl.tensor,
    o: tl.tensor,
    checkpoints: tl.tensor,
    firsts: tl.tensor,
    C: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (C.V + C.BV - 1) // C.BV
    program = tl.program_id(0)
    sequence, head = (program // (PARTS * C.HV)).to(tl.int64), (program // PARTS % C.HV).to(tl.int64)
    channel, value = tl.arange(0, C.BK), program % PARTS * C.BV + tl.arange(0, C.BV)
    has_channel, has_value = (channel < C.K) | (C.K == C.BK), (value < C.V) | (C.V % C.BV == 0)
    slot, pooled, bad = slot_of(slots, slots_stride, sequence, pool_size, alarm)
    in_state = has_value[:, None] & has_channel[None, :]
    if start is None:
        state = tl.zeros((C.BV, C.BK), tl.float32)
    else:
        state = tl.load(tile(state_at(start, slot, head), value, channel), in_state & pooled, 0.0).to(tl.float32)

    batch, begin, length, misplaced = span(bounds, bounds_stride, sequence, sequences, tokens)
    state = nan_if(bad | misplaced, state)
    queries, keys = tokens_at(q, batch, begin, head // C.GROUP), tokens_at(k, batch, begin, head // C.GROUP)
    values = tokens_at(v, batch, begin, head)
    for count in range(length):
        step = tl.cast(count, tl.int64)
        token = begin + step
        if checkpoints is not None:
            if step % CHUNK == 0:
                first, kept = first_chunk(firsts, sequence, sequences, tokens)
                entry = (first + step // CHUNK) * C.HV + head
                tl.store(tile((checkpoints + entry * (C.V * C.K), C.K, 1), value, channel), state, in_state & kept)
        query = tl.load(line(queries, step, channel), has_channel, 0.0)
        key = tl.load(line(keys, step, channel), has_channel, 0.0)
        update = tl.load(line(values, step, value), has_value, 0.0).to(tl.float32)
        gates = g[0] + batch * g_batch + token * g[1]
        if len(g) == 4:
            gate = tl.load(gates + head // C.GROUP * g[2] + channel.to(tl.int64) * g[3], has_channel, 0.0)[None, :]
        else:
            gate = tl.load(gates + head * g[2])
        if beta is None:
            rate = 1.0
        else:
            rates = beta[0] + batch * beta_batch + token * beta[1] + head * beta[2]
            rate = tl.load(rates + value.to(tl.int64) * beta[3], has_value, 0.0) if len(beta) == 4 else tl.load(rates)
            rate = rate.to(tl.float32)

        state, out = advance_token(state, query, key, update, gate, rate, scale, C.NORMALISE)
        tl.store(o + ((batch * tokens + token) * C.HV + head) * C.V + value, out, has_value)

    if final is not None:
        # A misplaced sequence leaves its state in a pool as it was, and gives a new state of NaN.
        written = pooled & ~misplaced if C.IN_PLACE else pooled
        tl.store(tile(state_at(final, slot, head), value, channel), state, in_state & written)
    if bounds is not None:
        if misplaced:
            report_if(alarm, misplaced, "cu_seqlens")
            offsets = Vector(bounds, bounds_stride)
            mark_misplaced(offsets, sequence, sequences, tokens, o, checkpoints, firsts, room, head, value, C)
        elif sequence == sequences - 1:
            for spare in range(begin + length, tokens):
                tl.store(o + (tl.cast(spare, tl.int64) * C.HV + head) * C.V + value, 0.0, has_value)


def _gate(tensor: Tensor | None) -> tuple[tuple[Tensor | int, ...] | None, int]:
    """Its batch stride stands apart, so that the kernel is not specialised on a value that follows the length."""
    if tensor is None:
        return None, 0
    batch, *others = tensor.stride()
    return (tensor, *others), batch


def _tile(width: int, value_dim: int) -> tuple[int, int]:
    """State rows and warps per program. Within one warp, sums over the key channels need no shared memory."""
    return min(max(1024 // width, 1), next_power_of_2(value_dim)), min(max(width // 1024, 1), 8)


def count_sequences(q: Tensor, bounds: Tensor | None) -> int:
    return q.shape[0] if bounds is None else bounds.shape[0] - 1


def step_tokens(
    inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None],
    o: Tensor,
    start: Tensor | None,
    final: Tensor | None,
    bounds: Tensor | None,
    scale: float | None,
    normalise: bool,
    alarm: int,
    *,
    slots: Tensor | None = None,
    checkpoints: Tensor | None = None,
    firsts: Tensor | None = None,
) -> None:
    """Run `inputs` (q, k, v, g, beta) from the states in `start` to those in `final`, into the contiguous `o`."""
    q, k, v, g, beta = inputs
    _, tokens, heads, key_dim = q.shape
    _, _, value_heads, value_dim = v.shape
    sequences, width = count_sequences(q, bounds), next_power_of_2(key_dim)
    rows, warps = _tile(width, value_dim)
    launch(
        _step_tokens,
        (sequences * value_heads * cdiv(value_dim, rows),),
        q.device,
        strided(q),
        strided(k),
        strided(v),
        *_gate(g),
        *_gate(beta),
        strided(start),
        strided(final),
        *indices(None if start is None else slots),
        *indices(bounds),
        sequences,
        tokens,
        0 if start is None else start.shape[0],
        0 if checkpoints is None else checkpoints.shape[1],
        alarm,
        key_dim**-0.5 if scale is None else float(scale),
        o,
        checkpoints,
        firsts,
        constants(
            HV=value_heads,
            GROUP=value_heads // heads,
            K=key_dim,
            V=value_dim,
            BK=width,
            BV=rows,
            NORMALISE=bool(normalise),
            IN_PLACE=final is start,
        ),
        num_warps=warps,
    )


def _new_output(q: Tensor, v: Tensor, bounds: Tensor | None) -> Tensor:
    """The last sequence's programs clear the rows after it, if there is one."""
    return q.new_empty(v.shape) if count_sequences(q, bounds) else q.new_zeros(v.shape)


def _new_states(q: Tensor, v: Tensor, bounds: Tensor | None, dtype: torch.dtype) -> Tensor:
    return q.new_empty((count_sequences(q, bounds), *v.shape[2:], q.shape[3]), dtype=dtype)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor | None]:
    alarm, o = _GATED_ALARM.on(q.device), _new_output(q, v, cu_seqlens)
    final = _new_states(q, v, cu_seqlens, torch.float32) if output_final_state else None
    step_tokens((q, k, v, g, beta), o, initial_state, final, cu_seqlens, scale, use_qk_l2norm_in_kernel, alarm)
    return o, final


def fused_recurrent_kda_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float,
    initial_state: Tensor | None,
    inplace_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    alarm, o = _KDA_ALARM.on(q.device), _new_output(q, v, cu_seqlens)
    if initial_state is not None and inplace_final_state:
        final = initial_state
    else:
        final = _new_states(q, v, cu_seqlens, torch.float32 if initial_state is None else initial_state.dtype)
    step_tokens((q, k, v, g, beta), o, initial_state, final, cu_seqlens, scale, use_qk_l2norm_in_kernel, alarm)
    return o, final
