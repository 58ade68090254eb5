"""Inputs for attention.dcp_pack_a2a_send."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of


def exchange_buffers(
    make: Inputs, layout: str, ranks: int, batch: int, group: int, dim: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Poisoned outputs `[ranks, batch, group, dim]` and their LSEs.

    In the layout "joint" each row is followed by its LSE in one buffer. In "rank_inner" the rank is the innermost of
    the leading axes. In "separate" they are two ordinary tensors.
    """
    if layout == "joint":
        joint = make.poison(ranks, batch, group, dim + 4 // dtype.itemsize, dtype=dtype, dense=True)
        return joint[..., :dim], joint.view(torch.float32)[..., -1]
    if layout == "rank_inner":
        outputs = make.poison(batch, group, ranks, dim, dtype=dtype)
        lses = make.poison(batch, group, ranks, 2, dtype=torch.float32)
        return outputs.movedim(2, 0), lses[..., 0].movedim(2, 0)
    return make.poison(ranks, batch, group, dim, dtype=dtype), make.poison(ranks, batch, group, dtype=torch.float32)


def build(
    make: Inputs,
    batch: int = 3,
    heads: int = 8,
    head_dim: int = 64,
    ranks: int = 4,
    spare_rows: int = 2,
    dtype: torch.dtype = torch.bfloat16,
    layout: str = "separate",
    offset: int = 0,
) -> dict[str, Any]:
    dst_o, dst_lse = exchange_buffers(make, layout, ranks, batch + spare_rows, heads // ranks, head_dim, dtype)
    return {
        "cp_attn_out": make.normal(batch, heads, head_dim + 2 * offset, dtype=dtype)[..., offset : offset + head_dim],
        "cp_attn_lse": make.normal(batch, heads, dtype=torch.float32),
        "dst_o": dst_o,
        "dst_lse": dst_lse,
    }


CASES = Cases(
    build,
    tests={
        "separate": {},
        "joint": {"layout": "joint"},
        "joint_fp8": {"layout": "joint", "dtype": torch.float8_e4m3fn, "head_dim": 512},
        "rank_inner_long_rows": {"layout": "rank_inner", "dtype": torch.float32, "head_dim": 1100, "heads": 4},
        "rows_of_odd_bytes": {"dtype": torch.float8_e5m2, "head_dim": 7, "heads": 15, "ranks": 3},
        "unaligned_rows": {"dtype": torch.float16, "offset": 1},
        "no_requests": {"batch": 0},
    },
    benchmarks={
        f"{layout}_{batch}": {"batch": batch, "layout": layout, "heads": 128, "ranks": 8, "head_dim": 512}
        for layout in ("joint", "rank_inner")
        for batch in (1, 256)
    },
    cost=lambda a: Cost(2 * size_of(a.cp_attn_out, a.cp_attn_lse)),
    malformed=(
        Malformed("cp_attn_out", lambda a: a.cp_attn_out.mT.contiguous().mT),
        Malformed("cp_attn_lse", lambda a: a.cp_attn_lse.half()),
        Malformed("dst_o", lambda a: a.dst_o.half()),
        Malformed("dst_o", lambda a: a.dst_o[:3]),
        Malformed("dst_o", lambda a: a.dst_o[:, :2]),
        Malformed("dst_lse", lambda a: a.dst_lse[:, :4]),
        Malformed("dst_lse", lambda a: a.dst_lse.double()),
    ),
    tolerances={"*": 0},
)
