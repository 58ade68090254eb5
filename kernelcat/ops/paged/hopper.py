"""The specs of the kernels for sm90. What they decline goes to the portable kernels."""

from __future__ import annotations

from typing import Any

import torch

from kernelcat.ops.common.dtypes import FP8, HALVES
from kernelcat.ops.common.specs import register_hopper
from kernelcat.ops.paged.attention import ATTENTION
from kernelcat.ops.paged.paged_attention import PAGED_ATTENTION
from kernelcat.ops.paged.triton import limits
from kernelcat.ops.slots.hopper import mla_dims, prefill_dims
from kernelcat.registry.op import Arguments, Op
from kernelcat.registry.spec import Rule

_SCORES = {"not_causal", "sinks", "logit_cap", "logn", "lse", "out_dtype"}
_SCALES = {"kv_scales", "q_scale", "grouped_q_scale", "request_scales"}
_MASKS = {"window", "window_right", "key_bounds", "chunk", "tree_mask", "position_offsets"}
_ROLES = dict.fromkeys(("q", "kv"), (*HALVES, torch.float8_e4m3fn))
_DESCRIPTION = "Warp-specialised Gluon, with one kernel for long queries and one for decodes and drafts"
_UNSPLIT_DESCRIPTION = "Warp-specialised Gluon, with the same bits whether or not a request's keys are split"


def _prefill_rules(v: str) -> tuple[Rule, ...]:
    return (
        prefill_dims("q", v),
        Rule(
            "with e4m3, head dims among 64, 128, 256",
            lambda a: getattr(a, v).itemsize > 1 or a.q.shape[-1] in (64, 128, 256),
        ),
        Rule("no key_bounds beside position_offsets", lambda a: a.key_bounds is None or a.position_offsets is None),
        *limits(v),
    )


def _register_prefill(op: Op, target: str, **fields: Any) -> None:
    """Declare `target`, and `target_unsplit` as batch-invariant."""
    register_hopper(op, target, HALVES, _ROLES, description=_DESCRIPTION, **fields)
    twin: dict[str, Any] = {"name": "hopper_unsplit", "priority": 7, "batch_invariant": True}
    register_hopper(op, f"{target}_unsplit", HALVES, _ROLES, description=_UNSPLIT_DESCRIPTION, **twin, **fields)


_register_prefill(
    PAGED_ATTENTION,
    "attention.sm90.launchers:paged_attention",
    features=_SCORES | _SCALES | _MASKS | {"cyclic", "cache_indirection"},
    can_use=_prefill_rules("v_cache"),
)


def _latent_dims(a: Arguments) -> tuple[int, int, int, int]:
    (_, heads, width), v_dim = a.q.shape, a.v_cache.shape[3]
    return heads, a.k_cache.shape[1 if a.kv_layout == "HND" else 2], width + v_dim * (a.qv is not None), v_dim


def _register_mla(target: str, **fields: Any) -> None:
    rules = (
        mla_dims(_latent_dims),
        Rule("an e4m3 cache for e4m3 queries", lambda a: a.q.itemsize > 1 or a.k_cache.dtype == torch.float8_e4m3fn),
        Rule(
            "values with the strides of the keys, or qv",
            lambda a: a.qv is not None or a.k_cache.stride() == a.v_cache.stride(),
        ),
        *limits("v_cache"),
    )
    features = {"sinks", "logit_cap", "kv_scales", "q_scale", "lse", "qv", "tree_mask", "position_offsets"}
    roles = {"q": (*HALVES, torch.float8_e4m3fn), "kv": (*HALVES, *FP8)}
    register_hopper(PAGED_ATTENTION, target, HALVES, roles, features=features, can_use=rules, **fields)


_register_mla(
    "attention.sm90.launchers:paged_mla",
    name="hopper_mla",
    priority=21,
    description="Warp-specialised Gluon for MLA decode and drafts: up to 64 heads share one read of the latent",
)
_register_mla(
    "attention.sm90.launchers:paged_mla_unsplit",
    name="hopper_mla_unsplit",
    priority=8,
    batch_invariant=True,
    description="Warp-specialised Gluon for MLA, which cuts a request's keys only at fixed positions",
)

_register_prefill(
    ATTENTION,
    "attention.sm90.launchers:attention",
    features=_SCORES | _SCALES | _MASKS,
    can_use=_prefill_rules("v"),
)
