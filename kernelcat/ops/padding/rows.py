"""Ops that copy rows, bit for bit, between a packed batch and a padded one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import FLOATS, FP8, INDICES
from kernelcat.ops.common.regions import NOWHERE, rows_from
from kernelcat.ops.metadata.bounds import check_segments
from kernelcat.ops.metadata.declare import declare
from kernelcat.ops.metadata.ragged import count_up, put, take
from kernelcat.registry.op import Arguments
from kernelcat.registry.results import NewTensor

_DTYPES = FLOATS + FP8


def _indexable(tensor: Tensor) -> Tensor:
    """PyTorch lacks some indexing operations for fp8, and has them all for bytes."""
    return tensor.view(torch.uint8) if tensor.dtype in FP8 else tensor


def _packed_rows(starts: Tensor, lengths: Tensor, padded_length: int) -> tuple[Tensor, Tensor]:
    """The packed row of each padded position, `[requests, padded_length]`, and whether it has one."""
    place = count_up(padded_length, lengths)
    return starts[: len(lengths), None] + place, place < lengths[:, None]


def pad_sequence_with_mask(
    input_emb: Tensor, offsets: Tensor, lengths: Tensor, max_len: int
) -> tuple[int, Tensor, Tensor]:
    """Turn packed rows `[T, H]` into a batch padded with zeros.

    Sequence `b` is the `lengths[b]` rows from `offsets[b]` on, cut to `max_len`. Returns the number of sequences `B`,
    the batch `[B, max_len, H]`, and a flat boolean mask `[B * max_len]` that is true for real rows.
    """
    rows, live = _packed_rows(offsets, lengths, max_len)
    return len(offsets), take(_indexable(input_emb), rows, live=live).view(input_emb.dtype), live.flatten()


def pad_draft_extend_query(q: Tensor, padded_q: Tensor, seq_lens_q: Tensor, cu_seqlens_q: Tensor) -> Tensor:
    """Copy packed queries `[T, H, D]` into `padded_q` `[>= bs, S, H, D]`, and return that.

    Request `b` is the `seq_lens_q[b]` rows from `cu_seqlens_q[b]` on, cut to `S`. `cu_seqlens_q` is `[bs + 1]`.
    Padding positions are untouched.
    """
    rows, live = _packed_rows(cu_seqlens_q, seq_lens_q, padded_q.shape[1])
    batch = _indexable(padded_q)[: len(seq_lens_q)]
    batch.copy_(take(_indexable(q), rows, live=live).where(live[..., None, None], batch))
    return padded_q


def unpad_draft_extend_output(
    raw_out: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens_q: Tensor,
    sum_seq_lens_q: int,
    unpad_output_buffer: Tensor | None = None,
) -> Tensor:
    """Pack the real rows of `raw_out` `[>= bs, S, H, D]` into `[sum_seq_lens_q, H, D]`, in the same dtype.

    The first `seq_lens_q[b]` rows of request `b`, at most `S`, go to the rows from `cu_seqlens_q[b]` on, which no
    other request may have. Rows that none covers are zero, or with `unpad_output_buffer`, keep its contents. The
    result is a view of the buffer if that has the dtype of `raw_out`; otherwise it is a converted copy, and the buffer
    is untouched.
    """
    if unpad_output_buffer is None:
        out = raw_out.new_zeros(sum_seq_lens_q, *raw_out.shape[2:])
    else:
        out = unpad_output_buffer[:sum_seq_lens_q].to(raw_out.dtype)
    rows, live = _packed_rows(cu_seqlens_q, seq_lens_q, raw_out.shape[1])
    put(_indexable(out), rows, _indexable(raw_out)[: len(seq_lens_q)], live)
    return out


def _check_rows(a: Arguments, starts: str, lengths: str, padded_length: int, rows: int) -> None:
    sizes = getattr(a, lengths)
    check_range(lengths, sizes, 0, None)
    check_segments(starts, getattr(a, starts)[: len(sizes)], sizes.clamp_max(padded_length), rows)


def _check_unpad_values(a: Arguments) -> None:
    _check_rows(a, "cu_seqlens_q", "seq_lens_q", a.raw_out.shape[1], a.sum_seq_lens_q)
    rows = rows_from(a.cu_seqlens_q, a.seq_lens_q.clamp_max(a.raw_out.shape[1]))
    if shared := len(rows) - len(rows.unique()):
        fail("cu_seqlens_q", "requests that share no rows", f"{shared} shared")


def _check_sequences(arguments: Arguments) -> None:
    c = Checker(arguments)
    c.tensor("input_emb", "T H", _DTYPES)
    c.tensor("offsets", "B", INDICES)
    c.tensor("lengths", "B", INDICES)
    c.integer("max_len", 0)


def _check_pad(arguments: Arguments) -> None:
    c = Checker(arguments)
    q = c.tensor("q", "T H D", _DTYPES)
    c.tensor("cu_seqlens_q", "bs+1", INDICES)
    c.tensor("seq_lens_q", "bs", INDICES)
    c.tensor("padded_q", ">=bs S H D", q.dtype, written=True)


def _check_unpad(arguments: Arguments) -> None:
    c = Checker(arguments)
    c.tensor("seq_lens_q", "bs", INDICES)
    c.tensor("cu_seqlens_q", ">=bs", INDICES)
    c.tensor("raw_out", ">=bs S H D", _DTYPES)
    c["T"] = c.integer("sum_seq_lens_q", 0)
    c.tensor("unpad_output_buffer", ">=T H D", _DTYPES, optional=True, written=True)


def _padded_returns(a: Arguments) -> Any:
    batch = a.offsets.shape[0]
    rows = NewTensor((batch, a.max_len, *a.input_emb.shape[1:]), a.input_emb.dtype)
    return batch, rows, NewTensor((batch * a.max_len,), torch.bool)


def _copied_buffer(a: Arguments) -> tuple[str, ...]:
    buffer = a.unpad_output_buffer
    return ("unpad_output_buffer",) if buffer is not None and buffer.dtype != a.raw_out.dtype else ()


def _unpadded_returns(a: Arguments) -> Any:
    if a.unpad_output_buffer is not None and a.unpad_output_buffer.dtype == a.raw_out.dtype:
        return a.unpad_output_buffer[: a.sum_seq_lens_q]
    return NewTensor((a.sum_seq_lens_q, *a.raw_out.shape[2:]), a.raw_out.dtype)


def _unpadded_rows(a: Arguments) -> dict[str, Any]:
    rows = rows_from(a.cu_seqlens_q, a.seq_lens_q.clamp_max(a.raw_out.shape[1]))
    rows = rows[rows < a.sum_seq_lens_q]
    in_place = a.unpad_output_buffer is not None and a.unpad_output_buffer.dtype == a.raw_out.dtype
    return {"unpad_output_buffer": rows if in_place else NOWHERE, "return": rows}


_DESCRIPTION = "One launch, any sizes and strides"

declare(
    pad_sequence_with_mask,
    _DESCRIPTION,
    check=_check_sequences,
    check_values=lambda a: _check_rows(a, "offsets", "lengths", a.max_len, len(a.input_emb)),
    roles={"rows": "input_emb"},
    returns=_padded_returns,
)
declare(
    pad_draft_extend_query,
    _DESCRIPTION,
    check=_check_pad,
    check_values=lambda a: _check_rows(a, "cu_seqlens_q", "seq_lens_q", a.padded_q.shape[1], len(a.q)),
    writes=("padded_q",),
    roles={"rows": "q"},
    returns=lambda a: a.padded_q,
    defined=lambda a: {
        "padded_q": _packed_rows(a.cu_seqlens_q, a.seq_lens_q, a.padded_q.shape[1])[1].nonzero(as_tuple=True)
    },
)
declare(
    unpad_draft_extend_output,
    _DESCRIPTION,
    check=_check_unpad,
    check_values=_check_unpad_values,
    writes=("unpad_output_buffer",),
    only_read=_copied_buffer,
    roles={"rows": "raw_out"},
    returns=_unpadded_returns,
    defined=_unpadded_rows,
)
