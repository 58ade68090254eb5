"""attention.paged_attention on FlashInfer's trtllm-gen kernels for sm100 and sm103. This has never run on either."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelcat.kernels.cuda.layout import gathered, offsets_of, packed
from kernelcat.kernels.cuda.modules import load
from kernelcat.kernels.cuda.page_tables import (
    Arguments,
    PlannedStep,
    attend_step,
    factor,
    output_dtype,
    paged_launcher,
    score_scale,
)
from kernelcat.kernels.cuda.paged import LN2, Pages

_MIB = 1 << 20


def _table(pages: Pages) -> Tensor:
    """The lists as rows of one width, filled up with each request's last page."""
    columns = pages.offsets[:-1, None] + torch.arange(int(pages.offsets.diff().max()))
    return pages.listed[torch.minimum(columns, pages.offsets[1:, None] - 1).to(pages.listed.device)]


def _with_zeroed_tails(pages: Pages) -> Pages:
    """A copy of the listed pages, with zeros in the slots past each request's length."""
    count, page, device = len(pages.listed), pages.k.shape[1], pages.k.device
    filled = torch.full((count,), page)
    filled[pages.offsets[1:] - 1] = (pages.lengths.long() - 1) % page + 1
    unused = (torch.arange(page) >= filled[:, None]).to(device)[..., None, None]
    k, v = (packed(gathered(cache, pages.listed)) for cache in (pages.k, pages.v))
    for cache in (k, v):
        cache.view(torch.uint8).masked_fill_(unused, 0)
    return pages._replace(k=k, v=v, listed=torch.arange(count, dtype=torch.int32, device=device))


def _workspace(a: Arguments, step: PlannedStep, longest: int) -> Tensor:
    """Room for the partial results of split keys, and for the statistics behind an LSE.

    Before FlashInfer 0.7.8, trtllm-gen does not check this size, and splits into at most one block on each SM.
    """
    _, heads, dim = step.q.shape
    sms = torch.cuda.get_device_properties(step.q.device).multi_processor_count
    statistics = 8 * heads * len(step.pages.lengths) * -(-longest // 256) * 256 * bool(a.return_lse)
    return torch.zeros(sms * 128 * (8 + 2 * dim) + statistics + 2 * _MIB, dtype=torch.uint8, device=step.q.device)


def _context(a: Arguments, step: PlannedStep, longest: int, **shared: Any) -> None:
    import flashinfer

    lengths = step.pages.lengths
    flashinfer.prefill.trtllm_batch_context_with_kv_cache(
        max_q_len=longest,
        max_kv_len=int(lengths.max()),
        batch_size=len(lengths),
        cum_seq_lens_kv=offsets_of(lengths).to(step.q.device),
        causal=bool(a.causal),
        **shared,
    )


def _generation(_: Arguments, step: PlannedStep, longest: int, cum_seq_lens_q: Tensor, **shared: Any) -> None:
    import flashinfer

    ragged = {"q_len_per_req": None, "max_q_len": longest, "cum_seq_lens_q": cum_seq_lens_q}
    queries = {"q_len_per_req": longest} if bool((step.q_offsets.diff() == longest).all()) else ragged
    flashinfer.decode.trtllm_batch_decode_with_kv_cache(max_seq_len=int(step.pages.lengths.max()), **queries, **shared)


def _run(a: Arguments, kernel: Callable[..., None]) -> tuple[Tensor, Tensor | None]:
    def attend(step: PlannedStep) -> tuple[Tensor, Tensor | None]:
        q, longest = packed(step.q), int(step.q_offsets.diff().max())
        out = q.new_empty(q.shape, dtype=output_dtype(q))
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if a.return_lse else None

        def launch(pages: Pages) -> None:
            kernel(
                a,
                step,
                longest,
                query=q,
                kv_cache=(pages.k, pages.v),
                workspace_buffer=_workspace(a, step, longest),
                block_tables=_table(pages),
                seq_lens=pages.lengths.to(q.device),
                cum_seq_lens_q=step.q_offsets.to(q.device),
                bmm1_scale=score_scale(a),
                bmm2_scale=factor(a.v_scale),
                window_left=a.window_left,
                sinks=None if a.sinks is None else packed(a.sinks.float()),
                kv_layout="NHD",
                out=out,
                lse=lse,
                enable_pdl=False,
                backend="trtllm-gen",
            )

        launch(step.pages)
        # The kernels may load whole pages, and a weight of 0 does not hide NaN in the unused end of the last one.
        if not out.isfinite().all():
            launch(_with_zeroed_tails(step.pages))
        return out, None if lse is None else lse.mul_(LN2)

    return attend_step(a, attend)


context = paged_launcher(functools.partial(_run, kernel=_context))
decode = paged_launcher(functools.partial(_run, kernel=_generation))


def prepare_context(*_: Any, **__: Any) -> None:
    load("trtllm-gen", "prefill", "get_trtllm_gen_fmha_module")


def prepare_decode(*_: Any, **__: Any) -> None:
    load("trtllm-gen", "decode", "get_trtllm_gen_fmha_module")
