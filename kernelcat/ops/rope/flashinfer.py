"""What FlashInfer can do of the RoPE ops."""

from __future__ import annotations

from kernelcat.ops.common.dtypes import FLOATS, HALVES
from kernelcat.ops.common.specs import register_flashinfer
from kernelcat.ops.rope.apply_rope import APPLY_ROPE
from kernelcat.ops.rope.mla_fp8 import MLA_FP8
from kernelcat.ops.rope.rms_normalize import RMS_NORMALIZE
from kernelcat.registry.spec import Rule

register_flashinfer(
    APPLY_ROPE,
    "rope:apply_rope",
    HALVES,
    {"table": FLOATS},
    prepare="modules:load_rope",
    description="FlashInfer's apply_rope_with_cos_sin_cache",
    features=("adjacent_pairs", "inplace"),
    can_use=(
        Rule("2 to 512 rotated features", lambda a: 0 < a.table.shape[1] <= 512),
        Rule("at least one head in q and in k", lambda a: a.q.shape[1] > 0 and (a.k is None or a.k.shape[1] > 0)),
    ),
    graph_safe=True,
)

register_flashinfer(
    MLA_FP8,
    "rope:mla_rope_to_fp8",
    HALVES,
    {"table": FLOATS},
    prepare="modules:load_rope",
    description="FlashInfer's mla_rope_quantize_fp8",
    features=("adjacent_pairs",),
    can_use=(
        Rule("a rotary dim of 32, 64 or 128", lambda a: a.qk_rope_head_dim in (32, 64, 128)),
        Rule("a rank that is a positive multiple of 32", lambda a: a.kv_lora_rank > 0 and a.kv_lora_rank % 32 == 0),
        # Every head takes one row of its launch grid for each stretch as wide as the rotary dim.
        Rule(
            "at most 65535 rotary-dim stretches in a token",
            lambda a: (
                sum(x.shape[1:].numel() for x in (a.q_nope, a.k_nope, a.q_rope, a.q_rope, a.k_rope, a.k_rope))
                <= 65535 * a.qk_rope_head_dim
            ),
        ),
    ),
    graph_safe=True,
)

register_flashinfer(
    RMS_NORMALIZE,
    "norm:rms_normalize",
    HALVES,
    prepare="modules:load_norm",
    description="FlashInfer's rmsnorm",
    features=("weight",),
    can_use=(
        Rule("a weight in the dtype of x", lambda a: a.weight is None or a.weight.dtype == a.x.dtype),
        Rule("fewer than 2^31 elements", lambda a: a.x.numel() < 2**31),
    ),
    graph_safe=True,
)
