"""The launcher of Mamba-2. The kernels find their own requests, so it reads no lengths."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelcat.kernels.triton.common.rows import strided
from kernelcat.kernels.triton.common.tensors import pack_count
from kernelcat.kernels.triton.recurrent.batch import batch_alarm, batch_of
from kernelcat.kernels.triton.recurrent.mamba2.operands import SHORT, Operands
from kernelcat.kernels.triton.recurrent.mamba2.scan import mamba2_scan, mamba2_summaries
from kernelcat.kernels.triton.recurrent.mamba2.step import mamba2_steps
from kernelcat.kernels.triton.runtime.hardware import Gpu, gpu_of
from kernelcat.kernels.triton.runtime.launch import cdiv, compile_ahead, constants, launch, next_power_of_2
from kernelcat.kernels.triton.runtime.replay import empty, replayable

_ALARM = batch_alarm("attention.mamba2")
# The elements of a state that a program of `mamba2_steps` holds: 32 registers a thread.
_STEP_TILE = 4096
# Hopper's matrix instructions take 64 rows, so smaller states and chunks would be no faster.
_MATRIX_SIDE = 64
# The scan's programs that an SM holds at a time, and how many times that number are launched at most.
_RESIDENT, _WAVES = 2, 4
# Summaries cost almost half as much as the scan, and a segment reads all those before it.
_FEWEST_SEGMENTS, _MOST_SEGMENTS, _SHORTEST_SEGMENT = 3, 16, 128
_UNCUT = 2**31 - 1


class _Dims(NamedTuple):
    heads: int
    groups: int
    head_dim: int
    state_dim: int
    softplus: bool

    def tiled(self, rows: int, columns: int, **more: Any) -> Any:
        """The constants of a kernel whose programs hold `rows` by `columns` of a state."""
        blocks = cdiv(self.head_dim, rows)
        sizes = {"P": self.head_dim, "N": self.state_dim, "GROUP_HEADS": self.heads // self.groups}
        tiles = {"ROWS": rows, "COLUMNS": columns, "BLOCKS": blocks, "PARTS": self.heads * blocks}
        return constants(SOFTPLUS=self.softplus, **sizes, **tiles, **more)


def _step_options(dims: _Dims, gpu: Gpu) -> dict[str, Any]:
    columns = next_power_of_2(dims.state_dim)
    rows = min(_STEP_TILE // columns, next_power_of_2(dims.head_dim))
    return {"C": dims.tiled(rows, columns, PDL=gpu.has_pdl), "num_stages": 1, "launch_pdl": gpu.has_pdl}


def _scan_options(dims: _Dims, dtype: torch.dtype, gpu: Gpu) -> dict[str, Any]:
    columns = max(next_power_of_2(dims.state_dim), _MATRIX_SIDE)
    # A summary is two tiles and a decay, padded to keep the next one aligned.
    sizes = dims.tiled(_MATRIX_SIDE, columns, CHUNK=_MATRIX_SIDE, RECORD=2 * _MATRIX_SIDE * columns + 16)
    return {"C": sizes, "num_warps": 4 if columns <= 128 else 8, "num_stages": 2 if dtype == torch.bfloat16 else 1}


def _segment_size(tokens: int, longest: int, parts: int, gpu: Gpu) -> int:
    """The tokens of a segment, or `_UNCUT` if no request is to be cut."""
    segments = min(_RESIDENT * gpu.sm_count // parts, _MOST_SEGMENTS)
    if segments < _FEWEST_SEGMENTS:
        return _UNCUT
    size = max(cdiv(tokens, segments * _MATRIX_SIDE) * _MATRIX_SIDE, _SHORTEST_SEGMENT)
    return size if longest > (_FEWEST_SEGMENTS - 1) * size else _UNCUT


def _by_head(tensor: Tensor | None) -> tuple[Any, ...]:
    return strided(tensor) or (None, None)


@replayable
def mamba2(
    x: Tensor,
    dt: Tensor,
    A_log: Tensor,
    B: Tensor,
    C: Tensor,
    states: Tensor,
    state_slots: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    max_seqlen_q: int,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_min: float | None = None,
    dt_max: float | None = None,
    draft_slots: Tensor | None = None,
    tree_mask: Tensor | None = None,
    save_at: Tensor | None = None,
    save_slots: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    (tokens, heads, head_dim), requests, device = x.shape, len(state_slots), x.device
    indices: Any = state_slots, cu_seqlens_q, seq_lens, max_seqlen_q, draft_slots, tree_mask, save_at, save_slots
    batch = batch_of(_ALARM, tokens, states, *indices)
    if out is None:
        out = empty((tokens, heads, head_dim), x.dtype, device)
    fields = [field for tensor in (x, B, C, out, dt) for field in (tensor, *tensor.stride()[:2])]
    fields += [field for tensor in (A_log, D, dt_bias) for field in _by_head(tensor)]
    limits = -math.inf if dt_min is None else float(dt_min), math.inf if dt_max is None else float(dt_max)
    args = batch, Operands._make((*fields, *limits)), strided(states)
    dims, gpu = _Dims(heads, B.shape[1], head_dim, B.shape[2], bool(dt_softplus)), gpu_of(device)

    step = _step_options(dims, gpu)
    is_first = launch(mamba2_steps, ((requests + 1) * step["C"].PARTS.value,), device, *args, **step)
    longest = min(int(max_seqlen_q), tokens)
    if longest <= SHORT.value and not is_first:
        return out

    scan = _scan_options(dims, x.dtype, gpu)
    parts = scan["C"].PARTS.value
    size = _segment_size(tokens, longest, parts, gpu)
    records = 0 if size == _UNCUT else (tokens // size + 1) * parts
    scratch = empty(records * scan["C"].RECORD.value, torch.float32, device)
    if is_first:
        may_cut = _RESIDENT * gpu.sm_count // parts >= _FEWEST_SEGMENTS
        for kernel in (mamba2_scan, mamba2_summaries)[: 1 + may_cut]:
            compile_ahead(kernel, device, *args, scratch, pack_count(size), **scan)
    if longest > SHORT.value:
        segments = min(requests, tokens // (SHORT.value + 1)) + tokens // size
        lanes = min(segments, cdiv(_WAVES * _RESIDENT * gpu.sm_count, parts))
        launch(mamba2_summaries, (tokens // size * parts,), device, *args, scratch, pack_count(size), **scan)
        launch(mamba2_scan, (lanes * parts,), device, *args, scratch, pack_count(size), **scan)
    return out
