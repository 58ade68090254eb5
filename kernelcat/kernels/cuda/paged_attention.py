"""attention.paged_attention on FlashInfer's paged prefill and decode wrappers, both with the fa2 kernel."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from kernelcat.kernels.cuda.modules import arguments_of, load_attention
from kernelcat.kernels.cuda.page_tables import Arguments, PlannedStep, attend_step, factor, paged_launcher, score_scale
from kernelcat.kernels.cuda.paged import attend_pages, finish


def _run(a: Arguments, decode: bool) -> tuple[Tensor, Tensor | None]:
    def attend(step: PlannedStep) -> tuple[Tensor, Tensor]:
        out = step.q.new_empty(*step.q.shape[:2], a.v_cache.shape[3])
        options = {"scale": score_scale(a), "causal": a.causal, "window": a.window_left, "cap": a.logit_cap}
        lse = attend_pages(*step, out, decode=decode and a.max_seqlen_q <= 1, **options)
        finish(out, lse, factor(a.v_scale), None)
        return out, lse

    return attend_step(a, attend)


prefill = paged_launcher(functools.partial(_run, decode=False))
decode = paged_launcher(functools.partial(_run, decode=True))


def prepare(*args: Any, **kwargs: Any) -> None:
    a = arguments_of(prefill, args, kwargs)
    dims = a.q.shape[2], a.v_cache.shape[3]
    load_attention(a.q.dtype, a.k_cache.dtype, *dims, window=bool(a.window_left >= 0), cap=a.logit_cap)
