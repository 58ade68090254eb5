"""Inputs for attention.extend_attention_fwd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.slots.cases import parts
from kernelcat.ops.slots.cases.parts import GPT_OSS, LLAMA, MLA
from kernelcat.registry.op import Arguments


def _random_masks(make: Inputs, requests: Sequence[tuple[int, int]], skipped: list[int]) -> dict[str, Any]:
    """Entries above the diagonal may be true, and each request's second query sees nothing."""
    tables = [
        torch.rand(new, off + cached + new, generator=make.generator) < 0.6
        for (cached, new), off in zip(requests, skipped, strict=True)
    ]
    for table in tables:
        table[1:2] = False
    return {
        "custom_mask": make.ints(torch.cat([t.flatten() for t in tables]), torch.uint8 if any(skipped) else torch.bool),
        "mask_indptr": make.offsets((table.numel() for table in tables), torch.int64),
    }


def build(
    make: Inputs,
    requests: Sequence[tuple[int, int]] = ((150, 37), (0, 5), (20, 0), (3, 1)),
    heads: int = 4,
    kv_heads: int = 2,
    head_dim: int = 64,
    v_dim: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    kv_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    shared: bool = False,
    latent_pool: bool = False,
    spare_rows: int = 0,
    sinks: bool = False,
    bias: bool = False,
    mask: bool = False,
    lse: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """`requests` holds (cached, new) token counts, and `options` are arguments of the op."""
    v_dim = v_dim or head_dim
    cached, new = [n for n, _ in requests], [n for _, n in requests]
    rows = sum(new) + spare_rows
    call: dict[str, Any] = {
        "q_extend": make.normal(rows, heads, head_dim, dtype=dtype),
        "k_extend": make.normal(rows, kv_heads, head_dim, dtype=dtype),
        "v_extend": make.normal(rows, kv_heads, v_dim, dtype=dtype),
        "o_extend": make.poison(rows, heads, v_dim, dtype=out_dtype or dtype),
        **parts.slot_cache(make, cached, kv_heads, head_dim, v_dim, kv_dtype or dtype, shared),
        "qo_indptr": make.offsets(new),
        "custom_mask": None,
        "is_causal": True,
        "mask_indptr": None,
        "max_len_extend": max(new, default=0),
        "k_scale": 1.0,
        "v_scale": 1.0,
        **parts.score_options(make, rows, heads, sinks, bias),
    }
    if latent_pool:  # MLA's expanded prefill has no prefix, and passes its pool all the same
        pool = make.poison(9, 1, MLA["head_dim"], dtype=kv_dtype or dtype)
        call |= {"k_buffer": pool, "v_buffer": pool[..., : MLA["v_dim"]], "kv_indices": call["kv_indices"][:0]}
    for name in ("q_extend", "k_extend", "v_extend"):
        call[name][sum(new) :] = torch.nan
    if mask:
        windowed = options.get("sliding_window_size", -1) > 0
        skipped = [(3 + b) * windowed for b in range(len(requests))]
        call |= _random_masks(make, requests, skipped) | {"window_kv_offsets": make.ints(skipped) if windowed else None}
    if lse:
        call["lse_extend"] = make.poison(heads, rows, dtype=torch.float32).T
    return call | options


def cost(a: Arguments) -> Cost:
    pairs = slots = 0
    for cached, new in zip(a.kv_indptr.diff().tolist(), a.qo_indptr.diff().tolist(), strict=False):
        window = a.sliding_window_size if a.sliding_window_size > 0 else cached + new
        p = cached + torch.arange(new)
        pairs += int(((p + 1 if a.is_causal else cached + new) - (p - window).clamp_min(0)).sum())
        slots += min(cached, window)
    moved = size_of(a.q_extend, a.k_extend, a.v_extend, a.o_extend) + slots * parts.cache_row_bytes(
        a.k_buffer, a.v_buffer
    )
    return Cost(moved, 2 * pairs * a.q_extend.shape[1] * (a.q_extend.shape[2] + a.v_extend.shape[2]))


_LONG = ((300, 150), (5, 70))
_DRAFTS = ((700, 4), (0, 4), (65, 3), (300, 1))
_EXPANDED = {"requests": ((0, 70), (0, 9)), "kv_heads": 4, "head_dim": 192, "v_dim": 128, "latent_pool": True}

CASES = Cases(
    build,
    tests={
        "ragged": {"spare_rows": 3},
        "long": {"requests": _LONG, "head_dim": 128, "heads": 2, "kv_heads": 1},
        "drafts": {"requests": _DRAFTS},
        "no_prefix": {"requests": ((0, 70), (0, 9))},
        "no_requests": {"requests": ()},
        "not_causal": {"is_causal": False},
        "lse": {"lse": True},
        "window": {"sliding_window_size": 20},
        "wide_window": {"requests": _LONG, "kv_heads": 1, "sliding_window_size": 260},
        "window_not_causal": {"sliding_window_size": 1, "is_causal": False},
        "custom_mask": {"mask": True},
        "mask_over_prefix": {"mask": True, "skip_prefix_custom_mask": False, "sliding_window_size": 90, "lse": True},
        "skip_prefix": {"skip_prefix": True, "lse": True},
        "skip_extend": {"skip_extend": True, "lse": True},
        **parts.SCORE_TESTS,
        "narrow_values": {"head_dim": 192, "v_dim": 16, "kv_dtype": torch.float8_e4m3fn, "strided": True},
        "mla": {**MLA, "heads": 4, "requests": ((70, 9), (0, 3))},
        "mla_expanded": _EXPANDED,
        "mla_expanded_e4m3_pool": {**_EXPANDED, "kv_dtype": torch.float8_e4m3fn, "k_scale": 0.6, "v_scale": 2.0},
        "everything": {
            "requests": _DRAFTS,
            "kv_dtype": torch.float8_e4m3fn,
            "k_scale": 0.6,
            "v_scale": 2.0,
            "logit_cap": 4.0,
            "xai_temperature_len": 64,
            "sliding_window_size": 500,
            "skip_prefix_custom_mask": False,
            **dict.fromkeys(("sinks", "bias", "mask", "lse", "strided"), True),
        },
    },
    benchmarks={
        "E1": {**LLAMA, "requests": [(0, 4096)] * 4},
        "E2": {**LLAMA, "requests": [(8192, 512)] * 8},
        # A server lists only the part of each 4096-token prefix that the window can reach.
        "E3": {**GPT_OSS, "requests": [(127, 4096)] * 4, "sliding_window_size": 127},
        "E4": {**LLAMA, "requests": [(4096, 4)] * 32},
        "E5": {"heads": 16, "kv_heads": 16, "head_dim": 192, "v_dim": 128, "requests": [(0, 4096)] * 4},
        "H2": {**LLAMA, "requests": [(16, 4)]},
        "llama_8k": {**LLAMA, "requests": [(0, 8192)]},
        "llama_16k": {**LLAMA, "requests": [(0, 16384)]},
        "llama_tree": {**LLAMA, "requests": [(8192, 8)] * 32, "mask": True},
        "deepseek_absorbed": {**MLA, "requests": [(4096, 128)] * 8},
    },
    cost=cost,
    malformed=(
        Malformed("q_extend", lambda a: a.q_extend.flatten(1)),
        Malformed("q_extend", lambda a: a.q_extend.int()),
        Malformed("q_extend", lambda a: a.q_extend[:, :3], blames="k_extend"),
        Malformed("k_extend", lambda a: a.k_extend[:5]),
        Malformed("k_extend", lambda a: a.k_extend.half()),
        Malformed("v_extend", lambda a: a.v_extend[:, :1]),
        Malformed("o_extend", lambda a: a.o_extend[:-1]),
        Malformed("o_extend", lambda a: a.o_extend[:1].expand_as(a.o_extend)),
        Malformed("qo_indptr", lambda a: a.qo_indptr[:0]),
        Malformed("qo_indptr", lambda a: a.qo_indptr + 50, by_value=True),
        Malformed("max_len_extend", lambda a: float(a.max_len_extend)),
        Malformed("max_len_extend", lambda a: 2, by_value=True),
        Malformed("kv_indices", lambda a: a.kv_indices.new_zeros(1), case="mla_expanded", blames="k_buffer"),
        Malformed("is_causal", lambda a: None),
        Malformed("lse_extend", lambda a: a.lse_extend.T, case="lse"),
        Malformed("lse_extend", lambda a: a.lse_extend.half(), case="lse"),
        Malformed("custom_mask", lambda a: a.custom_mask.float(), case="custom_mask"),
        Malformed("custom_mask", lambda a: a.custom_mask[:-1], case="custom_mask", by_value=True),
        Malformed("mask_indptr", lambda a: None, case="custom_mask"),
        Malformed("window_kv_offsets", lambda a: None, case="mask_over_prefix"),
        *parts.MALFORMED_CACHE_AND_SCORES,
    ),
    tolerances={"lse_extend": 1e-3},
)
