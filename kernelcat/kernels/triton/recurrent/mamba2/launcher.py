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
# The bytes of a state that a program of `mamba2_steps` takes. It is a single warp, which waits for no other.
_STEP_BYTES = 4096
# Hopper's matrix instructions take 64 rows, so smaller states and chunks would be no faster.
_MATRIX_SIDE = 64
# The columns of a state that the scan holds at a time: 64 registers a thread. Products in fp32 have room for half.
_SLICE = 128
# The scan's programs that an SM holds at a time, and how many times that number are launched at most.
_RESIDENT, _WAVES = 2, 4
# Summaries cost almost half as much as the scan, and a segment reads all those before it.
_FEWEST_SEGMENTS, _MOST_SEGMENTS, _SHORTEST_SEGMENT = 2, 16, 128
_UNCUT = 2**31 - 1
_LARGEST = torch.finfo(torch.float32).max


class _Dims(NamedTuple):
    heads: int
    groups: int
    head_dim: int
    state_dim: int
    state_strides: tuple[int, ...]
    softplus: bool
    saves: bool

    def tiled(self, rows: int, columns: int, **more: Any) -> Any:
        """The constants of a kernel whose programs hold `rows` by `columns` of a state."""
        blocks = cdiv(self.head_dim, rows)
        sizes = {"HEADS": self.heads, "P": self.head_dim, "N": self.state_dim, "GROUP_HEADS": self.heads // self.groups}
        tiles = {"ROWS": rows, "COLUMNS": columns, "BLOCKS": blocks, "PARTS": self.heads * blocks}
        strides = {"ROW_STRIDE": self.state_strides[2], "COLUMN_STRIDE": self.state_strides[3]}
        return constants(SOFTPLUS=self.softplus, **sizes, **tiles, **strides, **more)


def _step_options(dims: _Dims, itemsize: int, is_tree: bool, gpu: Gpu) -> dict[str, Any]:
    # A tree keeps a second state in fp32 registers.
    tile = _STEP_BYTES // (4 if is_tree else itemsize)
    columns = next_power_of_2(dims.state_dim)
    rows = min(tile // columns, next_power_of_2(dims.head_dim))
    return {"C": dims.tiled(rows, columns, PDL=gpu.has_pdl), "num_stages": 1, "num_warps": 1, "launch_pdl": gpu.has_pdl}


def _scan_constants(dims: _Dims, dtype: torch.dtype) -> Any:
    columns = _MATRIX_SIDE if dims.state_dim <= _MATRIX_SIDE or dtype == torch.float32 else _SLICE
    # A summary is two tiles and a decay, padded to keep the next one aligned.
    record, slices = 2 * _MATRIX_SIDE * columns + 16, cdiv(dims.state_dim, columns)
    return dims.tiled(_MATRIX_SIDE, columns, CHUNK=_MATRIX_SIDE, RECORD=record, SLICES=slices, SAVES=dims.saves)


def _stages(dtype: torch.dtype, gpu: Gpu) -> tuple[int, int]:
    """The scan's stages of loads if two programs share an SM, and if each has its own.

    Only with three does Hopper load a chunk during the one before, but then two programs do not fit.
    """
    return (2, 3 if gpu.has_wgmma else 2) if dtype == torch.bfloat16 else (1, 1)


def _segment_size(tokens: int, longest: int, parts: int, gpu: Gpu) -> int:
    """The tokens of a segment, or `_UNCUT` if no request is to be cut."""
    segments = min(_RESIDENT * gpu.sm_count // parts, _MOST_SEGMENTS)
    if segments < _FEWEST_SEGMENTS:
        return _UNCUT
    size = max(cdiv(tokens, segments * _MATRIX_SIDE) * _MATRIX_SIDE, _SHORTEST_SEGMENT)
    return size if longest > 1.5 * size else _UNCUT


def _in_bytes(tensor: Tensor) -> tuple[Tensor, int, int]:
    return tensor, tensor.stride(0) * tensor.itemsize, tensor.stride(1) * tensor.itemsize


def _limit(value: float | None, default: float) -> float:
    """Within fp32's range, since some configs write 1e308 for no limit."""
    return min(max(float(default if value is None else value), -_LARGEST), _LARGEST)


def _launch_scan(args: tuple[Any, ...], x: Tensor, requests: int, longest: int, dims: _Dims, is_first: bool) -> None:
    """With the first call, this compiles all that later lengths may need."""
    tokens, device, gpu, sizes = len(x), x.device, gpu_of(x.device), _scan_constants(dims, x.dtype)
    parts, slices, (shared, alone) = sizes.PARTS.value, sizes.SLICES.value, _stages(x.dtype, gpu)
    size = _segment_size(tokens, longest, parts, gpu)
    records = 0 if size == _UNCUT else (tokens // size + 1) * parts * slices
    args += empty(records * sizes.RECORD.value, torch.float32, device), pack_count(size)
    partial = empty(tuple(x.shape), torch.float32, device) if slices > 1 else None
    if is_first:
        for stages in {shared, alone if parts <= gpu.sm_count else shared}:
            compile_ahead(mamba2_scan, device, *args, partial, sizes, num_stages=stages)
        if _RESIDENT * gpu.sm_count // parts >= _FEWEST_SEGMENTS:
            compile_ahead(mamba2_summaries, device, *args, sizes, num_stages=alone)
    if longest > SHORT.value:
        segments = min(requests, tokens // (SHORT.value + 1)) + tokens // size
        lanes = min(segments, cdiv(_WAVES * _RESIDENT * gpu.sm_count, parts))
        # The scan's programs have their SMs to themselves if few run for long.
        is_alone = size == _UNCUT and parts * tokens <= 1.5 * gpu.sm_count * longest and parts <= gpu.sm_count
        launch(mamba2_summaries, (tokens // size * parts, slices), device, *args, sizes, num_stages=alone)
        launch(mamba2_scan, (lanes * parts,), device, *args, partial, sizes, num_stages=alone if is_alone else shared)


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
    fields: list[Any] = [field for tensor in (x, B, C, out) for field in _in_bytes(tensor)]
    fields += [field for tensor in (dt, A_log, D, dt_bias) for field in strided(tensor) or (None, None)]
    fields += _limit(dt_min, -math.inf), _limit(dt_max, math.inf)
    args = batch, Operands._make(fields), (states, states.stride(0), states.stride(1))
    dims = _Dims(heads, B.shape[1], head_dim, B.shape[2], states.stride(), bool(dt_softplus), save_at is not None)

    step = _step_options(dims, states.itemsize, tree_mask is not None, gpu_of(device))
    longest = min(int(max_seqlen_q), tokens)
    is_first = launch(mamba2_steps, ((requests + 1) * step["C"].PARTS.value,), device, *args, **step)
    if longest > SHORT.value or is_first:
        _launch_scan(args, x, requests, longest, dims, is_first)
    return out
