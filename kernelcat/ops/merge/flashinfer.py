"""What FlashInfer can do of the merge ops."""

from __future__ import annotations

from kernelcat.ops.common.dtypes import HALVES
from kernelcat.ops.common.rules import head_size_64_to_512, one_dtype, within_32_bits
from kernelcat.ops.common.specs import register_flashinfer
from kernelcat.ops.merge.merge_state import MERGE_STATE
from kernelcat.ops.merge.merge_states import MERGE_STATES

register_flashinfer(
    MERGE_STATE,
    "merge:merge_state",
    HALVES,
    prepare="modules:load_merge",
    description="FlashInfer's merge_state",
    can_use=(
        head_size_64_to_512("prefix_output"),
        one_dtype("prefix_output", "suffix_output", "output"),
        within_32_bits("prefix_output"),
    ),
    graph_safe=True,
    batch_invariant=True,
)

register_flashinfer(
    MERGE_STATES,
    "merge:merge_states",
    HALVES,
    prepare="modules:load_merge",
    description="FlashInfer's merge_states",
    can_use=(head_size_64_to_512("outputs"), one_dtype("outputs", "output"), within_32_bits("outputs")),
    graph_safe=True,
)
