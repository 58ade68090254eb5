"""attention.verify_splitkv_fwd: a few draft tokens attend to a long prefix."""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_offsets, check_range, fail
from kernelcat.ops.common.dtypes import FLOATS, INDICES
from kernelcat.ops.common.regions import NOWHERE, between
from kernelcat.ops.slots import contract
from kernelcat.ops.slots.extend import check_mask_values, extend_attention_fwd
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.spec import Rule


def verify_splitkv_fwd(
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
    k_scale: Tensor | float | None,
    v_scale: Tensor | float | None,
    sm_scale: float | None = None,
    logit_cap: float | None = 0.0,
    skip_prefix_custom_mask: bool = True,
    sliding_window_size: int | None = -1,
    sinks: Tensor | None = None,
    window_kv_offsets: Tensor | None = None,
    xai_temperature_len: int | None = -1,
    max_bs: int | None = None,
) -> bool:
    """Verify `max_len_extend` drafts of each request. Returns whether it wrote `o_extend`.

    The arguments and the result are those of a causal `extend_attention_fwd`, so a `custom_mask` replaces causality.
    `k_scale` and `v_scale` may also be None for 1, or tensors of one element; kernels read those on the device.

    It returns False and writes nothing, so that the caller can use `extend_attention_fwd`, if: there are `sinks`;
    `sliding_window_size`, `logit_cap` or `xai_temperature_len` is positive; `is_causal` is false; the new keys and
    values and the caches are not all `[_, Hkv, D]` for `q_extend [T, Hq, D]`, with `Hq` a multiple of `Hkv`; there is
    no request; or `max_len_extend` is not a positive integer with `T = B * max_len_extend`.

    `window_kv_offsets` only qualifies a window, and `max_bs` is a hint.
    """
    if _declines(Arguments(**locals())):
        return False
    tensors = q_extend, k_extend, v_extend, o_extend, k_buffer, v_buffer, qo_indptr, kv_indptr, kv_indices
    scales = _factor(k_scale), _factor(v_scale), sm_scale
    extend_attention_fwd(
        *tensors, custom_mask, True, mask_indptr, max_len_extend, *scales, 0.0, skip_prefix_custom_mask
    )
    return True


def _factor(scale: Tensor | float | None) -> Any:
    return scale.reshape(()) if isinstance(scale, Tensor) else 1.0 if scale is None else scale


def _declines(a: Arguments) -> bool:
    options = a.sliding_window_size, a.logit_cap, a.xai_temperature_len
    if a.sinks is not None or not a.is_causal or any(option is not None and option > 0 for option in options):
        return True
    if a.q_extend.dim() != 3 or a.k_extend.dim() != 3:
        return True
    (tokens, heads, width), kv_heads = a.q_extend.shape, a.k_extend.shape[1]
    if kv_heads == 0 or heads % kv_heads:
        return True
    if any(t.shape[1:] != (kv_heads, width) for t in (a.k_extend, a.v_extend, a.k_buffer, a.v_buffer)):
        return True
    batch, drafts = a.qo_indptr.shape[0] - 1, a.max_len_extend
    is_integer = isinstance(drafts, (numbers.Integral, torch.SymInt)) and not isinstance(drafts, bool)
    return not (is_integer and drafts >= 1 and batch >= 1 and tokens == batch * drafts)


def _check_scale(c: Checker, name: str, q: Tensor) -> None:
    if not isinstance(c.value(name), Tensor):
        c.number(name, optional=True)
    elif (scale := c.tensor(name, None, FLOATS)).numel() != 1:
        fail(name, "a number, None or a tensor of one element", f"shape {list(scale.shape)}")
    elif scale.device != q.device and scale.device.type != "cpu":
        fail(name, f"a tensor on {q.device} or on the host", scale.device)


def _check(a: Arguments) -> None:
    c = Checker(a)
    for name in ("q_extend", "k_extend", "v_extend", "k_buffer", "v_buffer"):
        c.tensor(name, None, None)
    c.tensor("qo_indptr", "_", INDICES)
    c.number("logit_cap", optional=True)
    for name in ("sliding_window_size", "xai_temperature_len", "max_bs"):
        c.integer(name, optional=True)
    if a.is_causal is not None:
        c.flags("is_causal")
    if _declines(a):
        return
    q = contract.check_queries(c, "q_extend", "T Hq D")
    c.tensor("k_extend", "T Hkv D", q.dtype, dense_rows=True)
    c.tensor("v_extend", "T Hkv Dv", q.dtype, dense_rows=True)
    contract.check_output(c, "o_extend", "T Hq Dv", q)
    contract.check_caches(c, q)
    c["B"] = len(a.qo_indptr) - 1
    c.tensor("kv_indptr", ">=B+1", INDICES)
    c.tensor("kv_indices", "_", INDICES)
    if c.tensor("custom_mask", "_", (torch.bool, torch.uint8), optional=True) is not None:
        c.tensor("mask_indptr", ">=B", INDICES)
        c.flags("skip_prefix_custom_mask")
    c.number("sm_scale", optional=True)
    _check_scale(c, "k_scale", q)
    _check_scale(c, "v_scale", q)


def _check_values(a: Arguments) -> None:
    if not _declines(a):
        check_offsets("qo_indptr", a.qo_indptr, len(a.q_extend))
        check_range("the steps of qo_indptr", a.qo_indptr.diff(), None, a.max_len_extend)
        contract.check_slot_lists(a.kv_indptr[: len(a.qo_indptr)], a.kv_indices, len(a.k_buffer))
        check_mask_values(a)


def _scales_cache(a: Arguments) -> bool:
    return any(isinstance(scale, Tensor) or scale not in (None, 1) for scale in (a.k_scale, a.v_scale))


VERIFY = register_op(
    Op(
        "attention.verify_splitkv_fwd",
        verify_splitkv_fwd,
        check=_check,
        check_values=_check_values,
        writes=("o_extend",),
        roles={"q": "q_extend", "kv": "k_buffer", "out": "o_extend"},
        features=(
            Feature("kv_scales", _scales_cache, {"k_scale": None, "v_scale": None}),
            Feature("custom_mask", lambda a: a.custom_mask is not None and not _declines(a), {"custom_mask": None}),
        ),
        anywhere=("k_scale", "v_scale", "window_kv_offsets"),
        returns=lambda a: not _declines(a),
        defined=lambda a: {"o_extend": NOWHERE if _declines(a) else between(a.qo_indptr)},
        cases="kernelcat.ops.slots.cases.verify:CASES",
    )
)


def _unless_declined(rule: Rule) -> Rule:
    """A kernel's limits do not keep it from answering False."""
    return Rule(rule.text, lambda a: _declines(a) or rule.holds(a))


_LIMITS = tuple(map(_unless_declined, contract.core_limits("q_extend", "v_buffer")))
contract.register_core(
    VERIFY,
    "attention.slots.verify:verify",
    q="q_extend",
    v="v_buffer",
    can_use=_LIMITS,
    features={"kv_scales", "custom_mask"},
)
