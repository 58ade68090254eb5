"""The specs of the kernels for sm90. What they decline goes to the portable kernels."""

from __future__ import annotations

from typing import Any

from kernelcat.ops.common.dtypes import HALVES
from kernelcat.ops.common.specs import register_hopper
from kernelcat.ops.paged.attention import ATTENTION
from kernelcat.ops.paged.paged_attention import PAGED_ATTENTION
from kernelcat.ops.paged.triton import limits
from kernelcat.ops.slots.hopper import prefill_dims
from kernelcat.registry.op import Op
from kernelcat.registry.spec import Rule

_SCORES = {"not_causal", "sinks", "logit_cap", "logn", "lse", "out_dtype"}
_SCALES = {"kv_scales", "q_scale", "grouped_q_scale", "request_scales"}
_MASKS = {"window", "window_right", "key_bounds", "chunk"}
_DESCRIPTION = "Warp-specialised Gluon for long queries; short ones split their keys as in the portable kernel"
_UNSPLIT_DESCRIPTION = "Warp-specialised Gluon, with the same bits whether or not a request's keys are split"


def _register_prefill(op: Op, target: str, *dtypes: Any, **fields: Any) -> None:
    """Declare `target`, and `target_unsplit` as batch-invariant."""
    register_hopper(op, target, *dtypes, description=_DESCRIPTION, **fields)
    twin = {"name": "hopper_unsplit", "priority": 7, "batch_invariant": True}
    register_hopper(op, f"{target}_unsplit", *dtypes, description=_UNSPLIT_DESCRIPTION, **twin, **fields)


_register_prefill(
    PAGED_ATTENTION,
    "attention.sm90.launchers:paged_attention",
    HALVES,
    features=_SCORES | _SCALES | _MASKS | {"cyclic", "cache_indirection"},
    can_use=(prefill_dims("q", "v_cache"), *limits("v_cache")),
)

register_hopper(
    PAGED_ATTENTION,
    "attention.sm90.launchers:paged_mla",
    HALVES,
    name="hopper_mla",
    description="Warp-specialised Gluon for MLA decode and drafts: 64 heads share one read of the latent",
    features={"sinks", "logit_cap", "kv_scales", "lse", "qv"},
    can_use=(
        Rule(
            "head dims 576/512, or 64/512 with qv",
            lambda a: (a.q.shape[2], a.v_cache.shape[3]) == (576 if a.qv is None else 64, 512),
        ),
        Rule(
            "values with the strides of the keys, or qv",
            lambda a: a.qv is not None or a.k_cache.stride() == a.v_cache.stride(),
        ),
        *limits("v_cache"),
    ),
)

_register_prefill(
    ATTENTION,
    "attention.sm90.launchers:attention",
    HALVES,
    features=_SCORES | _SCALES | _MASKS,
    can_use=(prefill_dims("q", "v"), *limits("v")),
)
