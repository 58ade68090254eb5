"""What FlashInfer can do of the RoPE ops."""

from __future__ import annotations

from kernelcat.ops.dtypes import FLOATS, HALVES
from kernelcat.ops.rope.apply_rope import APPLY_ROPE
from kernelcat.ops.specs import register_flashinfer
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
