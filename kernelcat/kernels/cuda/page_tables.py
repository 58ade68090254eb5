"""What the adapters of attention.paged_attention share: the signature, the scales and a step's lists of pages."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelcat.attention_options import takes_attention_options, with_options
from kernelcat.guards.indices import report, report_offsets, report_outside
from kernelcat.kernels.cuda.layout import expand_ranges, gathered, offsets_of
from kernelcat.kernels.cuda.paged import Pages, listed_pages

Arguments = SimpleNamespace
OP = "attention.paged_attention"


def paged_launcher(run: Callable[[Arguments], tuple[Tensor, Tensor | None]]) -> Callable[..., Any]:
    """Give the op's signature to `run`, which gets the caches as NHD views and returns the output and the LSE.

    Its spec must decline every option that it does not read.
    """

    @takes_attention_options
    def launch(
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        block_tables: Tensor,
        cu_seqlens_q: Tensor,
        seq_lens: Tensor,
        max_seqlen_q: int,
        *,
        kv_layout: str = "NHD",
        cache_capacity: int = 0,
        cache_indirection: Tensor | None = None,
        **options: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        a = with_options(locals())
        if kv_layout == "HND":
            a.k_cache, a.v_cache = k_cache.transpose(1, 2), v_cache.transpose(1, 2)
        # FlashInfer adds the window to positions in 32 bits, and no request is longer than its row of the table.
        a.window_left = min(int(a.window_left), block_tables.shape[1] * a.k_cache.shape[1])
        with torch.cuda.device_of(q):
            result, lse = run(a)
        result = result if a.out is None else a.out.copy_(result)
        return result if lse is None or not a.return_lse else (result, lse)

    return launch


def factor(scale: Tensor | float | None) -> float:
    """Planning waits for the GPU anyway, so a scale on the device is read here."""
    return 1.0 if scale is None else float(scale.flatten()[0] if isinstance(scale, Tensor) else scale)


def score_scale(a: Arguments) -> float:
    sm_scale = a.q.shape[2] ** -0.5 if a.sm_scale is None else float(a.sm_scale)
    return sm_scale * factor(a.q_scale) * factor(a.k_scale)


def bad_requests(a: Arguments, bounds: Tensor, lengths: Tensor) -> Tensor:
    """Report bad offsets and lengths, which raises if they are on the host, and say which requests they spoil."""
    counts, bad = bounds.diff(), report_offsets(OP, "cu_seqlens_q", bounds, len(a.q))
    bad = bad | report(OP, "max_seqlen_q", counts, (counts > a.max_seqlen_q) & ~bad)
    room = a.block_tables.shape[1] * a.k_cache.shape[1] if len(a.k_cache) else 0
    return bad | report_outside(OP, "seq_lens", lengths, room + 1)


class PlannedStep(NamedTuple):
    """The queries that see a key, request by request, and the pages within their reach.

    FlashInfer's causal bounds wrap round if there are more queries than keys, and it reads pages before the window.
    """

    q: Tensor
    q_offsets: Tensor  # int32, on the host
    pages: Pages


def attend_step(
    a: Arguments, attend: Callable[[PlannedStep], tuple[Tensor, Tensor | None]]
) -> tuple[Tensor, Tensor | None]:
    """Plan on the host, call `attend`, and give the rows that it did not get the output 0 and the LSE -inf."""
    bounds, lengths, page = a.cu_seqlens_q.cpu().long(), a.seq_lens.cpu().long(), a.k_cache.shape[1]
    bad_requests(a, bounds, lengths)
    seeing = torch.minimum(bounds.diff(), lengths) if a.causal else bounds.diff() * (lengths > 0)
    requests = seeing.nonzero()[:, 0]
    seeing, lengths, total = seeing[requests], lengths[requests], int(seeing.sum())
    rows = expand_ranges(bounds[requests + 1] - seeing, seeing, total).to(a.q.device) if total < len(a.q) else None
    if total:
        skipped = (lengths - seeing - a.window_left).clamp_min(0) // page * (a.window_left >= 0)
        lengths = lengths - skipped * page
        counts = (lengths + page - 1) // page
        entries = requests.repeat_interleave(counts), expand_ranges(skipped, counts, int(counts.sum()))
        listed = a.block_tables[tuple(index.to(a.q.device) for index in entries)]
        report_outside(OP, "block_tables", listed.cpu(), len(a.k_cache))
        pages = listed_pages(a.k_cache, a.v_cache, offsets_of(counts), listed, lengths.int())
        result, totals = attend(PlannedStep(a.q if rows is None else gathered(a.q, rows), offsets_of(seeing), pages))
        if rows is None:
            return result, totals
    out = a.q.new_zeros(*a.q.shape[:2], a.v_cache.shape[3], dtype=output_dtype(a.q))
    lse = a.q.new_full(a.q.shape[:2], -torch.inf, dtype=torch.float32)
    if total:
        out[rows] = result
        if totals is not None:
            lse[rows] = totals
    return out, lse


def output_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.itemsize == 1 else q.dtype
