"""What FlashInfer can do of the context-parallel ops."""

from __future__ import annotations

from kernelcat.ops.common.dtypes import HALVES
from kernelcat.ops.common.rules import head_size_64_to_512, within_32_bits
from kernelcat.ops.common.specs import register_flashinfer
from kernelcat.ops.parallel.combine import COMBINE

register_flashinfer(
    COMBINE,
    "merge:lse_combine",
    HALVES,
    prepare="modules:load_merge",
    description="FlashInfer's merge_states",
    features=("base_2",),
    can_use=(head_size_64_to_512("recv_output"), within_32_bits("recv_output")),
    graph_safe=True,
)
