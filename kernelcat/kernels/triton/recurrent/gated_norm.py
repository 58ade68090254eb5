"""The gated RMS norm, in a single pass over memory."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.common.pdl import wait_for_previous
from kernelcat.kernels.triton.common.rows import load_floats, rows_at, store_columns, strided, tile_rows
from kernelcat.kernels.triton.recurrent.sigmoid import sigmoid
from kernelcat.kernels.triton.runtime.hardware import gpu_of
from kernelcat.kernels.triton.runtime.launch import cdiv, constants, launch, next_power_of_2
from kernelcat.kernels.triton.runtime.replay import empty, replayable

# Elements per program: with four warps, one 16-byte load a thread from each 16-bit input.
_TILE = 1024


@triton.jit(do_not_specialize=["tokens"])
def _gated_rms_norm(
    x: tl.tuple, gate: tl.tuple, weight: tl.tuple, out: tl.tuple, tokens: tl.tensor, eps: tl.tensor, C: tl.constexpr
) -> None:
    wait_for_previous(C.PDL)
    token, head, live = tile_rows(tl.program_id(0), tokens, C.HEADS, C.ROWS)
    values = load_floats(rows_at(x, token, head, live), 0, C.DIM, C.WIDTH)
    gates = load_floats(rows_at(gate, token, head, live), 0, C.DIM, C.WIDTH)
    weights = load_floats(rows_at(weight, token, head, live), 0, C.DIM, C.WIDTH)
    factor = sigmoid(gates)
    if C.SILU:
        factor *= gates
    if C.GATE_FIRST:
        values *= factor
    else:
        weights *= factor
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / C.DIM + eps)
    store_columns(rows_at(out, token, head, live), 0, C.DIM, values * scale * weights)


@replayable
def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    eps: float,
    *,
    activation: str = "silu",
    gate_first: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    tokens, heads, dim = x.shape
    if out is None:
        out = empty((tokens, heads, dim), x.dtype, x.device)
    width, pdl = next_power_of_2(dim), gpu_of(x.device).has_pdl
    rows, warps = max(_TILE // width, 1), min(max(width // 512, 4), 16)
    sizes = constants(
        HEADS=heads, DIM=dim, ROWS=rows, WIDTH=width, SILU=activation == "silu", GATE_FIRST=bool(gate_first), PDL=pdl
    )
    weights = weight, 0, weight.stride(0) if weight.dim() == 2 else 0, weight.stride(-1)
    args = strided(x), strided(gate), weights, strided(out), tokens, float(eps), sizes
    launch(_gated_rms_norm, (cdiv(tokens * heads, rows),), x.device, *args, num_warps=warps, launch_pdl=pdl)
    return out
