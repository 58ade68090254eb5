"""attention.extend_attention_fwd: new tokens attend to their cached prefix and to each other."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_offsets, check_range, fail
from kernelcat.ops.common.dtypes import INDICES, working_dtype
from kernelcat.ops.common.regions import between
from kernelcat.ops.common.rules import affordable
from kernelcat.ops.slots import contract
from kernelcat.ops.slots.formula import Scoring, add_sinks, attend, gather
from kernelcat.registry.op import Arguments, Feature, Op


def extend_attention_fwd(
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
    """Prefill and draft verification. Writes `o_extend [T, Hq, Dv]`, and `lse_extend [T, Hq]` if given.

    Request `b` owns the `E` rows `qo_indptr[b] : qo_indptr[b + 1]` of `q_extend [T, Hq, D]`, `k_extend [T, Hkv, D]` and
    `v_extend [T, Hkv, Dv]`. Its prefix is the `P` slots `kv_indices[kv_indptr[b] : kv_indptr[b + 1]]` of `k_buffer` and
    `v_buffer`, oldest first. Prefix keys have positions `0 .. P - 1`, and new token `i` has `p = P + i`. The caches
    are in the queries' dtype, bf16 or fp8. With an empty `kv_indices` or with `skip_prefix` they are not read, and may
    have other heads and widths, as MLA's latent pool has.

    Key `j` is visible if `j <= p` (when `is_causal`) and `p - j <= sliding_window_size` (when that is positive; in a
    draft tree too it counts rows, not depth). A `custom_mask` replaces causality: its entry
    `mask_indptr[b] + i * (off + P + E) + off + j` decides, where `off` is `window_kv_offsets[b]` with a window and
    otherwise 0; with `skip_prefix_custom_mask` the prefix's columns count as true. `skip_prefix` hides the prefix and
    `skip_extend` the new keys. A query that sees no key gets the output 0 and the LSE -inf.

    Cached keys and values, not new ones, are multiplied by `k_scale` and `v_scale`. An `sm_scale` of None or 0 means
    `D ** -0.5`. Then come `logit_cap`, `xai_temperature_len` and `score_mod`. `sinks [Hq]` joins the denominator and
    the LSE.

    `max_len_extend` bounds `E`. `page_size`, `extend_seq_lens_cpu` and `identity_kv_indices` are hints.
    """
    dtype = working_dtype(q_extend)
    scoring = Scoring(sm_scale or q_extend.shape[-1] ** -0.5, logit_cap, xai_temperature_len, score_mod, aux_tensors)
    window = int(sliding_window_size) if sliding_window_size > 0 else None
    rows, lists = qo_indptr.tolist(), kv_indptr.tolist()
    for b in range(len(rows) - 1):
        new, cached = rows[b + 1] - rows[b], lists[b + 1] - lists[b]
        if new == 0:
            continue
        own = slice(rows[b], rows[b + 1])
        first_key = cached if skip_prefix else max(cached - window, 0) if window else 0
        slots = kv_indices[lists[b] + first_key : lists[b + 1]]
        k, v = (tensor[slice(0) if skip_extend else own].to(dtype) for tensor in (k_extend, v_extend))
        if len(slots):
            k = torch.cat([gather(k_buffer, slots, k_scale, dtype), k])
            v = torch.cat([gather(v_buffer, slots, v_scale, dtype), v])
        table = None
        if custom_mask is not None and mask_indptr is not None:
            start, off = (
                int(mask_indptr[b]),
                int(window_kv_offsets[b]) if window and window_kv_offsets is not None else 0,
            )
            table = custom_mask[start : start + new * (off + cached + new)].reshape(new, -1)[:, off:]
        visible = functools.partial(_visible, cached, is_causal, window, table, skip_prefix_custom_mask)
        partial = attend(
            q_extend[None, own], k[None], v[None], scoring, visible, q_start=cached, kv_start=first_key, q_rows=rows[b]
        )
        out, lse = add_sinks(*partial, sinks)
        o_extend[own] = out[0]
        if lse_extend is not None:
            lse_extend[own] = lse[0]


def _visible(
    cached: int, causal: bool, window: int | None, table: Tensor | None, open_prefix: bool, p: Tensor, j: Tensor
) -> Tensor:
    seen = (j <= p) | (not causal)
    if table is not None:
        seen = table[p - cached, j].bool() | ((j < cached) & bool(open_prefix))
    return seen if window is None else seen & (p - j <= window)


def _check(a: Arguments) -> None:
    c = Checker(a)
    c.flags("is_causal", "skip_prefix_custom_mask", "skip_prefix", "skip_extend", "identity_kv_indices")
    q = contract.check_queries(c, "q_extend", "T Hq D")
    rows = "_" if a.skip_extend else "T"
    c.tensor("k_extend", f"{rows} Hkv D", q.dtype, dense_rows=True)
    c.groups("k_extend")
    c.tensor("v_extend", f"{rows} Hkv Dv", q.dtype, dense_rows=True)
    contract.check_output(c, "o_extend", "T Hq Dv", q)
    listed = c.tensor("kv_indices", "_", INDICES)
    contract.check_caches(c, q, read=not a.skip_prefix and listed.numel() > 0)
    c.tensor("qo_indptr", "B+1", INDICES)
    c.tensor("kv_indptr", ">=B+1", INDICES)
    c.integer("max_len_extend", 0)
    c.integer("page_size", 1)
    c.number("sm_scale", optional=True)
    window = c.integer("sliding_window_size")
    if c.tensor("custom_mask", "_", (torch.bool, torch.uint8), optional=True) is not None:
        c.tensor("mask_indptr", ">=B", INDICES)
        if window > 0:
            c.tensor("window_kv_offsets", ">=B", INDICES)
    c.tensor("lse_extend", "T Hq", (torch.float32, working_dtype(q)), optional=True, written=True)
    contract.check_scoring(c, "T")


def _check_values(a: Arguments) -> None:
    check_offsets("qo_indptr", a.qo_indptr, len(a.q_extend))
    new, batch = a.qo_indptr.diff().long(), len(a.qo_indptr) - 1
    if batch and int(new.max()) > a.max_len_extend:
        fail("max_len_extend", f"at least the {int(new.max())} new tokens of the longest request", a.max_len_extend)
    lists = a.kv_indptr[: batch + 1]
    contract.check_slot_lists(lists, a.kv_indices, None if a.skip_prefix else len(a.k_buffer))
    check_mask_values(a)


def check_mask_values(a: Arguments) -> None:
    if a.custom_mask is not None:
        new, batch = a.qo_indptr.diff().long(), len(a.qo_indptr) - 1
        width = a.kv_indptr[: batch + 1].diff() + new
        if (a.sliding_window_size or 0) > 0:
            check_range("window_kv_offsets", a.window_kv_offsets[:batch], 0, 2**31 - 1)
            width = width + a.window_kv_offsets[:batch]
        check_range("mask_indptr", a.mask_indptr[:batch], 0, len(a.custom_mask))
        if batch and (needed := int((a.mask_indptr[:batch] + new * width).max())) > len(a.custom_mask):
            fail("custom_mask", f"the {needed} entries that mask_indptr and the lengths imply", len(a.custom_mask))


EXTEND = register_op(
    Op(
        "attention.extend_attention_fwd",
        extend_attention_fwd,
        check=_check,
        check_values=_check_values,
        writes=("o_extend", "lse_extend"),
        roles={"q": "q_extend", "kv": "k_buffer", "out": "o_extend"},
        features=(
            *contract.SCORE_FEATURES,
            Feature("window", lambda a: a.sliding_window_size > 0, {"sliding_window_size": -1}),
            Feature("custom_mask", lambda a: a.custom_mask is not None, {"custom_mask": None}),
            Feature("lse", lambda a: a.lse_extend is not None, {"lse_extend": None}),
            Feature("skip_prefix", lambda a: bool(a.skip_prefix), {"skip_prefix": False}),
            Feature("skip_extend", lambda a: bool(a.skip_extend), {"skip_extend": False}),
        ),
        anywhere=("extend_seq_lens_cpu",),
        reference_rules=(
            contract.HAS_TWIN,
            affordable(lambda a: min(a.max_len_extend, len(a.q_extend)), lambda a: a.q_extend.shape[1]),
        ),
        defined=lambda a: dict.fromkeys(("o_extend", "lse_extend"), between(a.qo_indptr)),
        infinities={"lse_extend": -math.inf},
        cases="kernelcat.ops.slots.cases.extend:CASES",
    )
)

_LIMITS = contract.core_widths(lambda a: (a.q_extend, a.v_extend.shape[-1])), contract.addressable("v_buffer")
contract.register_core(
    EXTEND,
    "attention.slots.extend:extend",
    q="q_extend",
    v="v_buffer",
    can_use=_LIMITS,
    features={
        "kv_scales",
        "logit_cap",
        "xai_temperature",
        "score_mod",
        "sinks",
        "window",
        "custom_mask",
        "lse",
        "skip_prefix",
        "skip_extend",
    },
)
