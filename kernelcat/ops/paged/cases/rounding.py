"""How the results of the two attention ops are named and compared.

A quantised output is compared with the exact one, before quantisation. Each element may be off by half a step of its
format, and what remains must meet the usual tolerance. So it is the right code, or the next one if the exact value lies
near the boundary between them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.cases import Rounded
from kernelcat.ops.common.dtypes import FP8, oracle
from kernelcat.ops.common.regions import part
from kernelcat.ops.paged.quantised import BLOCK, E2M1, NVFP4, decode
from kernelcat.ops.paged.results import output_dtype, swizzled_places
from kernelcat.registry.op import Arguments

TOLERANCES = {"lse": 1e-3}
_NAMES = {"return": "output", "return[0]": "output", "return[1]": "lse"}
_E4M3_ROUNDING = torch.finfo(torch.float8_e4m3fn).eps / 2


def observe(_: Arguments, results: dict[str, Any]) -> dict[str, Any]:
    return {_NAMES.get(name, name): value for name, value in results.items()}


def _half_step(codes: Tensor, least_normal: float, eps: float) -> Tensor:
    return codes.abs().clamp_min(least_normal).log2().floor().exp2() * eps / 2


def _fp8(stored: Tensor, exact: Tensor) -> Rounded:
    form, got = torch.finfo(stored.dtype), stored.float()
    return Rounded(got, exact.clamp(-form.max, form.max), _half_step(got, form.smallest_normal, form.eps))


def _nvfp4(stored: Tensor, block_scales: Tensor, exact: Tensor) -> Rounded:
    """Codes are judged by the block scales that came with them, which are judged separately."""
    codes = decode(stored, torch.float32, None, torch.ones(block_scales.shape, device=stored.device))
    step = block_scales.float().repeat_interleave(BLOCK, -1)
    return Rounded(codes * step, exact.clamp(-E2M1[-1] * step, E2M1[-1] * step), _half_step(codes, 1.0, 0.5) * step)


def rounded(
    reference: Callable[..., Any], a: Arguments, got: dict[str, Any], want: dict[str, Any]
) -> dict[str, Rounded]:
    dtype, outputs = output_dtype(a), [name for name in ("output", "out") if name in got]
    found = {name: Rounded(got[name], want[name]) for name in got}
    if dtype in (*FP8, NVFP4):
        unquantised = {"out": None, "out_dtype": torch.float32, "out_block_scales": None, "return_lse": False}
        unquantised["out_scales_swizzled"] = False
        with oracle():
            exact = reference(**vars(a) | unquantised)
        if dtype == NVFP4:
            scales, largest = got["out_block_scales"], exact.unflatten(-1, (-1, BLOCK)).abs().amax(-1)
            scales = part(scales, swizzled_places(a)) if a.out_scales_swizzled else scales
            found["out_block_scales"] = _fp8(scales, largest / E2M1[-1])
            found |= {name: _nvfp4(got[name], scales, exact) for name in outputs}
        else:
            found |= {name: _fp8(got[name], exact) for name in outputs}
    if a.q.dtype in FP8:  # fp8 matmuls sum in fewer bits than fp32 has
        return {name: pair._replace(tolerance=TOLERANCES.get(name, _E4M3_ROUNDING)) for name, pair in found.items()}
    if a.shift_cos_sin is not None and "lse" in found:  # rotated queries and keys are rounded to the dtype of q
        found["lse"] = found["lse"]._replace(tolerance=torch.finfo(a.q.dtype).eps)
    return found
