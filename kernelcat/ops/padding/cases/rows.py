"""Inputs for the padding ops. Packed rows have gaps between them, and one request is too long to fit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.metadata.cases.batches import (
    cycled,
    starts_of,
)
from kernelcat.registry.op import Arguments

_LENGTHS = (4, 0, 2, 6)
_EXACT = {"*": 0.0}


def _copied(lengths: torch.Tensor, padded: torch.Tensor) -> int:
    """The bytes of the real rows of a padded batch."""
    return int(lengths.clamp_max(padded.shape[1]).sum()) * size_of(padded[:1, :1])


def build_sequences(
    make: Inputs,
    lengths: Sequence[int] = _LENGTHS,
    batch: int | None = None,
    padded_length: int = 4,
    hidden: int = 96,
    gap: int = 1,
    dtype: torch.dtype = torch.bfloat16,
) -> dict[str, Any]:
    lengths = cycled(lengths, batch)
    *backwards, rows = starts_of(lengths[::-1], gap)
    packed = make.normal(rows, hidden, dtype=dtype)
    packed[:gap] = torch.nan
    return {
        "input_emb": packed,
        "offsets": make.ints(backwards[::-1]),
        "lengths": make.ints(lengths),
        "max_len": padded_length,
    }


def sequences_cost(a: Arguments) -> Cost:
    rows = len(a.lengths) * a.max_len
    return Cost((int(a.lengths.clamp_max(a.max_len).sum()) + rows) * size_of(a.input_emb[:1]) + rows)


PAD_SEQUENCE_WITH_MASK = Cases(
    build_sequences,
    tests={
        "gaps_and_cuts": {},
        "narrow_float32": {"hidden": 5, "batch": 70, "padded_length": 3, "dtype": torch.float32},
        "float64": {"dtype": torch.float64},
        "fp8": {"dtype": torch.float8_e4m3fn},
        "wide_rows": {"hidden": 4500, "dtype": torch.float16},
        "no_columns": {"hidden": 0},
        "no_rows": {"lengths": (0, 0), "gap": 0},
        "no_length": {"padded_length": 0},
        "no_requests": {"batch": 0},
    },
    benchmarks={"deepseek_v3_tp8": {"batch": 64, "lengths": (4,), "hidden": 16 * 576, "gap": 0}},
    cost=sequences_cost,
    malformed=(
        Malformed("input_emb", lambda a: a.input_emb[None]),
        Malformed("lengths", lambda a: a.lengths[1:]),
        Malformed("lengths", lambda a: a.lengths - 1, by_value=True),
        Malformed("offsets", lambda a: a.offsets + 2, by_value=True),
        Malformed("max_len", lambda a: -1),
    ),
    tolerances=_EXACT,
)


def build_pad(
    make: Inputs,
    lengths: Sequence[int] = _LENGTHS,
    batch: int | None = None,
    padded_length: int = 4,
    heads: int = 3,
    head_dim: int = 80,
    gap: int = 1,
    dtype: torch.dtype = torch.bfloat16,
    transposed: bool = False,
) -> dict[str, Any]:
    lengths = cycled(lengths, batch)
    starts = starts_of(lengths, gap)
    q = make.normal(starts[-1], heads, head_dim, dtype=dtype)
    padded = make.poison(len(lengths) + 1, padded_length, heads, head_dim, dtype=dtype)
    if transposed:
        q, padded = q.mT.contiguous().mT, padded.transpose(1, 2).contiguous().transpose(1, 2)
    return {"q": q, "padded_q": padded, "seq_lens_q": make.ints(lengths), "cu_seqlens_q": make.ints(starts)}


_LAYOUTS: dict[str, dict[str, Any]] = {
    "gaps_and_cuts": {},
    "transposed": {"transposed": True},
    "wide_fp8": {"heads": 9, "head_dim": 576, "dtype": torch.float8_e4m3fn},
    "odd_float32": {"heads": 66, "head_dim": 7, "dtype": torch.float32},
    "no_requests": {"batch": 0},
}
_MTP = {"batch": 64, "lengths": (4,), "gap": 0}

PAD_DRAFT_EXTEND_QUERY = Cases(
    build_pad,
    tests=_LAYOUTS,
    benchmarks={
        f"deepseek_v3{split}{kind}": {"heads": heads, "head_dim": 576, "dtype": dtype, **_MTP}
        for split, heads in (("", 128), ("_tp8", 16))
        for kind, dtype in (("", torch.bfloat16), ("_fp8", torch.float8_e4m3fn))
    },
    cost=lambda a: Cost(2 * _copied(a.seq_lens_q, a.padded_q)),
    malformed=(
        Malformed("padded_q", lambda a: a.padded_q.float()),
        Malformed("padded_q", lambda a: a.padded_q[:2]),
        Malformed("padded_q", lambda a: a.padded_q[..., :64]),
        Malformed("seq_lens_q", lambda a: a.seq_lens_q[1:]),
        Malformed("cu_seqlens_q", lambda a: a.cu_seqlens_q + 9, by_value=True),
    ),
    tolerances=_EXACT,
)


def build_unpad(
    make: Inputs,
    lengths: Sequence[int] = _LENGTHS,
    batch: int | None = None,
    padded_length: int = 4,
    heads: int = 3,
    head_dim: int = 80,
    gap: int = 1,
    dtype: torch.dtype = torch.bfloat16,
    transposed: bool = False,
    buffer: torch.dtype | bool = True,
) -> dict[str, Any]:
    lengths = cycled(lengths, batch)
    starts = starts_of(lengths, gap)
    raw = make.normal(len(lengths) + 1, padded_length, heads, head_dim, dtype=dtype)
    buffer_dtype = buffer if isinstance(buffer, torch.dtype) else dtype
    packed = make.normal(starts[-1] + 2, heads, head_dim, dtype=buffer_dtype) if buffer else None
    if transposed and packed is not None:
        raw, packed = raw.transpose(1, 2).contiguous().transpose(1, 2), packed.mT.contiguous().mT
    return {
        "raw_out": raw,
        "cu_seqlens_q": make.ints(starts),
        "seq_lens_q": make.ints(lengths),
        "sum_seq_lens_q": starts[-1],
        "unpad_output_buffer": packed,
    }


UNPAD_DRAFT_EXTEND_OUTPUT = Cases(
    build_unpad,
    tests=_LAYOUTS
    | {
        "allocated": {"buffer": False, "lengths": (4, 0, 2), "gap": 0},
        "buffer_of_another_dtype": {"buffer": torch.float32},
    },
    benchmarks={
        "deepseek_v3": {"heads": 128, "head_dim": 512, **_MTP},
        "deepseek_v3_tp8": {"heads": 16, "head_dim": 512, **_MTP},
    },
    cost=lambda a: Cost(2 * _copied(a.seq_lens_q, a.raw_out)),
    malformed=(
        Malformed("raw_out", lambda a: a.raw_out[:2]),
        Malformed("unpad_output_buffer", lambda a: a.unpad_output_buffer[:5]),
        Malformed("unpad_output_buffer", lambda a: a.unpad_output_buffer.mT),
        Malformed("cu_seqlens_q", lambda a: a.cu_seqlens_q[:2]),
        Malformed("cu_seqlens_q", lambda a: a.cu_seqlens_q // 3, by_value=True),
        Malformed("sum_seq_lens_q", lambda a: 5, blames="cu_seqlens_q", by_value=True),
    ),
    tolerances=_EXACT,
)
