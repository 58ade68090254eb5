"""Extend attention on the core."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from kernelcat.kernels.triton.attention import arguments, ragged
from kernelcat.kernels.triton.attention.keys import Keys
from kernelcat.kernels.triton.attention.masks import FARTHEST, NARROW
from kernelcat.kernels.triton.attention.plan import Plan, destination, heads, plan_for
from kernelcat.kernels.triton.replay import replayable

_NO_TABLE = ragged.Table()


def launcher(split: bool = True, kind: Any = Plan) -> Callable[..., None]:
    @replayable
    def extend(
        q_extend: Tensor,
        k_extend: Tensor,
        v_extend: Tensor,
        o_extend: Tensor,
        k_buffer: Tensor,
        v_buffer: Tensor,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        custom_mask: Tensor | None,
        is_causal: bool,
        mask_indptr: Tensor | None,
        max_len_extend: int,
        k_scale: float,
        v_scale: float,
        sm_scale: float | None = None,
        logit_cap: float = 0.0,
        skip_prefix_custom_mask: bool = True,
        sliding_window_size: int = -1,
        sinks: Tensor | None = None,
        window_kv_offsets: Tensor | None = None,
        xai_temperature_len: int = -1,
        lse_extend: Tensor | None = None,
        skip_prefix: bool = False,
        skip_extend: bool = False,
        page_size: int = 1,
        score_mod: Any = None,
        aux_tensors: Sequence[Tensor] | None = None,
        extend_seq_lens_cpu: Sequence[int] | None = None,
        identity_kv_indices: bool = False,
    ) -> None:
        if k_buffer.shape[1:] != k_extend.shape[1:] or v_buffer.shape[1:] != v_extend.shape[1:]:
            # The op admits caches of other dims only where it reads none of their slots.
            k_buffer, v_buffer, skip_prefix = k_extend, v_extend, True
        cached, dims = arguments.cache(q_extend, k_buffer, v_buffer, kv_indices)
        scale = float(sm_scale or dims.head_dim**-0.5)
        window = min(int(sliding_window_size), FARTHEST) if sliding_window_size > 0 else None
        table = _NO_TABLE
        if custom_mask is not None and mask_indptr is not None:
            skipped = window_kv_offsets.contiguous() if window and window_kv_offsets is not None else None
            table = ragged.Table(custom_mask.contiguous(), mask_indptr.contiguous(), skipped)
        problem = ragged.Ragged(
            q=heads(q_extend),
            q_offsets=qo_indptr.contiguous(),
            kv_offsets=kv_indptr.contiguous(),
            cached=None if skip_prefix else cached,
            cached_scale=None if skip_prefix else scale * float(k_scale),
            v_scale=float(v_scale),
            fresh=None if skip_extend else Keys(heads(k_extend), heads(v_extend), None),
            fresh_scale=None if skip_extend else scale,
            scoring=arguments.scoring(logit_cap, xai_temperature_len, score_mod, aux_tensors),
            window=window,
            table=table,
        )
        plan = plan_for(
            q_extend.device,
            dims,
            ragged,
            kind=kind,
            narrow=window is not None and window <= NARROW and bool(is_causal),
            positive_scale=bool(scale > 0 and k_scale > 0),
            score_mod=score_mod,
            causal=bool(is_causal) and custom_mask is None,
            # Masks take shared memory, and must not shrink the tiles of calls without one.
            has_table=custom_mask is not None,
            masked_prefix=custom_mask is not None and not skip_prefix_custom_mask,
        )
        out, batch, tokens = destination(o_extend, sinks, lse_extend), qo_indptr.numel() - 1, q_extend.shape[0]
        if split:
            plan.run(problem, out, batch, tokens, int(max_len_extend), 0 if skip_prefix else kv_indices.numel())
        else:
            plan.run_unsplit(problem, out, batch, tokens)

    return extend


extend = launcher()
extend_unsplit = launcher(split=False)
