"""The checks of the operands and the output that the two attention ops share. Those of options are in `options`."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from kernelcat.ops.common.checks import Checker, check_offsets, check_range, fail
from kernelcat.ops.common.dtypes import FLOATS, FP8, KERNEL_FLOATS
from kernelcat.ops.paged.quantised import BLOCK, BLOCK_SCALE, FORMATS, NVFP4
from kernelcat.ops.paged.results import output_dtype, value_dim
from kernelcat.registry.op import Arguments


def check_layout(c: Checker, name: str) -> bool:
    """Return whether heads come before tokens."""
    layout = c.value(name)
    if not isinstance(layout, str) or layout not in ("NHD", "HND"):
        fail(name, "'NHD' or 'HND'", repr(layout))
    return layout == "HND"


def check_scale(c: Checker, name: str, *heads: str, by_request: bool = False) -> None:
    """None, a positive number, or a tensor with one element or one for each of an axis among `heads`.

    With `by_request`, a 2-D tensor has such a row for each request.
    """
    scale = c.value(name)
    if isinstance(scale, Tensor):
        c.tensor(name, None, FLOATS)
        row = scale.shape[1:] if by_request and scale.dim() == 2 and scale.shape[0] == c["B"] else scale.shape
        if len(row) > 1 or (len(row) == 1 and row[0] not in (1, *(c[axis] for axis in heads))):
            shapes = "".join(f", or shape [{axis}] with {axis} = {c[axis]}" for axis in heads)
            rows = f", or such a row for each of {c['B']} requests" if by_request else ""
            fail(name, f"one element{shapes}{rows}", list(scale.shape))
    elif scale is not None and c.number(name) <= 0:
        fail(name, "a positive number", scale)


def check_longest(c: Checker) -> None:
    """Check `max_seqlen_q`, and name it Q. A symbolic one stays symbolic."""
    longest = c.value("max_seqlen_q")
    c["Q"] = longest if isinstance(longest, torch.SymInt) else c.integer("max_seqlen_q", 0)  # type: ignore[assignment]


def check_block_scales(c: Checker, name: str, rows: str, width: str, packed: bool, written: bool = False) -> None:
    if not packed:
        if c.value(name) is not None:
            fail(name, "None, since only NVFP4 (uint8) has block scales", "a value")
        return
    if c[width] % BLOCK:
        fail(name, f"a head dim that is a multiple of {BLOCK}, for NVFP4", c[width])
    c.tensor(name, f"{rows} {c[width] // BLOCK}", BLOCK_SCALE, dense_rows=True, written=written)


def check_operands(c: Checker, q_rows: str, k_name: str, v_name: str, kv_rows: str) -> None:
    """Check the queries, keys and values, whose axes before the last are `q_rows` and `kv_rows`."""
    q = c.tensor("q", f"{q_rows} D", (*FLOATS, torch.float8_e4m3fn), dense_rows=True)
    if c["D"] < 1 or c["Hq"] < 1:
        fail("q", "at least one head, of width 1 or more", list(q.shape))
    k = c.tensor(k_name, None, (*FLOATS, *FORMATS) if q.dtype in FP8 else (q.dtype, *FORMATS), dense_rows=True)
    if q.dtype in FP8 and k.dtype not in FP8:
        fail(k_name, "an fp8 dtype, since a q in e4m3 asks for fp8 matmuls", k.dtype)
    packed = k.dtype == NVFP4
    if packed and c.value("k_block_scales") is None:
        fail("k_block_scales", f"a tensor, since {k_name} in uint8 is NVFP4 (view fp8 bytes in their own dtype)", None)
    c.shape(k_name, k, f"{kv_rows} {c['D'] // 2}" if packed else f"{kv_rows} D")
    c.groups(k_name)
    v = c.tensor(v_name, f"{kv_rows} _", k.dtype, dense_rows=True)
    c["Dv"] = value_dim(v)
    if c["Dv"] < 1:
        fail(v_name, "a width of 1 or more", list(v.shape))
    check_block_scales(c, "k_block_scales", kv_rows, "D", packed)
    check_block_scales(c, "v_block_scales", kv_rows, "Dv", packed)
    if c.tensor("qv", f"{q_rows} Dv", q.dtype, optional=True, dense_rows=True) is not None:
        if k.dtype in FORMATS:
            fail(
                "qv", "None with quantised keys, which must be one row with their values and share a scale", "a tensor"
            )
        for name in ("k_scale", "v_scale", "shift_cos_sin"):
            if c.value(name) is not None:
                fail("qv", f"None with {name}, since the values are then a part of the keys", "a tensor")


def _check_swizzled(c: Checker, a: Arguments) -> None:
    if output_dtype(a) != NVFP4 or c["Dv"] % BLOCK:
        fail("out_scales_swizzled", f"False, unless the output is NVFP4 of a multiple of {BLOCK} features", True)
    scales = c.tensor("out_block_scales", "_ _", BLOCK_SCALE, written=True)
    padded = -(-math.prod(a.q.shape[:-2]) // 128) * 128, -(-c["Hq"] * c["Dv"] // BLOCK // 4) * 4
    if scales.shape != padded or not scales.is_contiguous():
        fail("out_block_scales", f"a contiguous tensor {list(padded)}, to be swizzled", list(scales.shape))


def check_output(c: Checker, a: Arguments, rows: str) -> None:
    allowed = (*KERNEL_FLOATS, a.q.dtype, *FP8, NVFP4)
    if a.out_dtype is not None and (not isinstance(a.out_dtype, torch.dtype) or a.out_dtype not in allowed):
        fail("out_dtype", "a floating-point dtype, fp8, or uint8 for NVFP4", a.out_dtype)
    out = c.tensor("out", None, a.out_dtype or allowed, optional=True, dense_rows=True, written=True)
    packed = output_dtype(a) == NVFP4
    if a.out_scales_swizzled:
        _check_swizzled(c, a)
    else:
        check_block_scales(c, "out_block_scales", rows, "Dv", packed, written=True)
    if out is not None:
        c.shape("out", out, f"{rows} {c['Dv'] // 2}" if packed else f"{rows} Dv")


def check_packing(name: str, offsets: Tensor, rows: int) -> None:
    check_offsets(name, offsets, rows)
    check_range(name, offsets[:1], 0, 0)
