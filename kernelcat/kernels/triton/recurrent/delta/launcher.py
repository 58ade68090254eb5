"""The launcher of `gated_delta_rule`: short requests go token by token, and long ones in chunks on tensor cores."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelcat.kernels.triton.common.rows import strided
from kernelcat.kernels.triton.common.tensors import pack_count
from kernelcat.kernels.triton.linear.delta_chunk import key_width, scan_tilings, solve_options
from kernelcat.kernels.triton.linear.delta_sequences import CHUNK
from kernelcat.kernels.triton.linear.delta_solve import FACTORS
from kernelcat.kernels.triton.recurrent.batch import Batch, batch_alarm, batch_of
from kernelcat.kernels.triton.recurrent.chunks import ChunkList, list_chunks, new_chunk_list
from kernelcat.kernels.triton.recurrent.delta.inputs import Inputs
from kernelcat.kernels.triton.recurrent.delta.prefill import scan_listed, solve_listed
from kernelcat.kernels.triton.recurrent.delta.step import step_requests
from kernelcat.kernels.triton.runtime.hardware import gpu_of
from kernelcat.kernels.triton.runtime.launch import Constants, cdiv, compile_ahead, constants, launch, next_power_of_2
from kernelcat.kernels.triton.runtime.replay import empty, replayable

_ALARM = batch_alarm("attention.gated_delta_rule")
_CHUNK: int = CHUNK.value
# Up to here, the steps of a request hide behind the traffic of its state, or cost about what a chunk would.
_LONGEST_STEPPED = 16
_ANY_LENGTH = 2**31 - 1
# The bytes of a state that a warp of the step kernel takes. With more, too few warps would fit on an SM.
_WARP_BYTES = 4096
# Every warp finds each draft's parent, so for trees fewer and larger ones are faster.
_TREE_WARP_ELEMENTS = 2048
# A program of the scan that finds no request still takes a whole SM for a moment, so there are few spare ones.
_SCAN_WAVES = 8


class _Call(NamedTuple):
    batch: Batch
    inputs: Inputs
    states: Tensor
    out: Tensor
    scale: float
    dims: Constants


class _Launch(NamedTuple):
    kernel: Any
    programs: int
    args: tuple[Any, ...]
    options: dict[str, int]


def _dims(q: Tensor, a: Tensor, states: Tensor, max_beta: float, lower_bound: float | None) -> Constants:
    _, heads, value_dim, key_dim = states.shape
    channel_gates, width = a.dim() == 3, key_width(key_dim)
    return constants(
        HV=heads,
        GROUP=heads // q.shape[1],
        K=key_dim,
        V=value_dim,
        BK=width,
        STATE_ROW=states.stride(2),
        STATE_COLUMN=states.stride(3),
        CHANNEL_GATES=channel_gates,
        MAX_BETA=float(max_beta),
        LOWER_BOUND=None if lower_bound is None else float(lower_bound),
        COLUMNS=(3 if channel_gates else 1) * width + _CHUNK,
        FACTORS=width + _CHUNK if channel_gates else FACTORS.value,
        NORMALISE=True,
        PDL=gpu_of(q.device).has_pdl,
    )


def _step(call: _Call, requests: int, work: ChunkList | None) -> bool:
    """Serve all that is not in `work`. Within one warp, sums over the key channels need no shared memory."""
    (_, heads, value_dim), width, device = call.out.shape, call.dims.BK.value, call.out.device
    elements = _WARP_BYTES // call.states.itemsize if call.batch.tree_mask is None else _TREE_WARP_ELEMENTS
    rows = min(max(elements // width, 1), next_power_of_2(value_dim))
    return launch(
        step_requests,
        ((requests + 1) * heads * cdiv(value_dim, rows),),
        device,
        call.batch,
        call.inputs,
        strided(call.states),
        strided(call.out),
        empty(0, torch.int32, device) if work is None else work.counts,
        pack_count(_ANY_LENGTH if work is None else _LONGEST_STEPPED),
        call.scale,
        call.dims,
        BV=rows,
        num_warps=min(max(width // elements, 1), 8),
        launch_pdl=gpu_of(device).has_pdl,
    )


def _new_list(call: _Call, requests: int, rows: int) -> ChunkList:
    return new_chunk_list(call.out.device, requests, rows, _LONGEST_STEPPED + 1, _CHUNK, call.batch.save_at is not None)


def _chunk_launches(call: _Call, work: ChunkList, rows: int, prompts: int) -> list[_Launch]:
    """The list, the solve, the scan for about `prompts` long requests, and the scan that other batches may need."""
    (_, heads, value_dim), dims, device = call.out.shape, call.dims, call.out.device
    gpu, width, columns, by_channel = gpu_of(device), dims.BK.value, dims.COLUMNS.value, dims.CHANNEL_GATES.value
    solutions = empty((rows, heads, columns), call.out.dtype, device)
    factors = empty((len(work.chunks), heads, dims.FACTORS.value), torch.float32, device)
    solve = work, call.inputs, solutions, factors, call.scale, dims
    launches = [
        _Launch(list_chunks, 1, (call.batch, work, _LONGEST_STEPPED + 1, _CHUNK), {}),
        _Launch(solve_listed, len(work.chunks) * heads, solve, {} if by_channel else solve_options(gpu, width)),
    ]
    tensors = call.batch, work, call.inputs, strided(call.states), strided(call.out), solutions, factors
    for options in scan_tilings(gpu, prompts * heads, width, value_dim, buffers_values=True):
        options["WGMMA"] = gpu.has_wgmma and options["BV"] >= 64
        team = heads * cdiv(value_dim, options["BV"])
        teams = min(len(work.requests), max(prompts, cdiv(_SCAN_WAVES * gpu.sm_count, team)))
        launches.append(_Launch(scan_listed, teams * team, (*tensors, pack_count(teams), call.scale, dims), options))
    return launches


def compile_chunk_kernels(call: _Call) -> None:
    """Compile all that a batch with other lengths could launch."""
    for kernel, _, args, options in _chunk_launches(call, _new_list(call, 1, _CHUNK), _CHUNK, 1):
        compile_ahead(kernel, call.out.device, *args, **options)


@replayable
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    states: Tensor,
    state_slots: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    max_seqlen_q: int,
    *,
    scale: float | None = None,
    max_beta: float = 1.0,
    gate_lower_bound: float | None = None,
    draft_slots: Tensor | None = None,
    tree_mask: Tensor | None = None,
    save_at: Tensor | None = None,
    save_slots: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    rows, requests, device = q.shape[0], state_slots.shape[0], q.device
    indices = state_slots, cu_seqlens_q, seq_lens, max_seqlen_q, draft_slots, tree_mask, save_at, save_slots
    batch = batch_of(_ALARM, rows, states, *indices)
    out = empty(tuple(v.shape), v.dtype, device) if out is None else out
    inputs = Inputs._make(map(strided, (q, k, v, a, b, A_log, dt_bias)))
    dims = _dims(q, a, states, max_beta, gate_lower_bound)
    call = _Call(batch, inputs, states, out, q.shape[2] ** -0.5 if scale is None else float(scale), dims)

    # Wider tiles would not fit in shared memory.
    chunked = q.itemsize == 2 and q.shape[2] <= (128 if a.dim() == 3 else 256)
    longest = min(int(max_seqlen_q), rows)
    if chunked and requests and longest > _LONGEST_STEPPED:
        work = _new_list(call, requests, rows)
        # The host does not know the lengths. This many requests would be long if all others were decodes.
        prompts = max(cdiv(rows - requests, longest - 1), 1)
        for kernel, programs, args, options in _chunk_launches(call, work, rows, prompts)[:3]:
            launch(kernel, (programs,), device, *args, **options)
        is_new = _step(call, requests, work)
    else:
        is_new = _step(call, requests, None)
    if chunked and is_new:
        compile_chunk_kernels(call)
    return out
