"""What a server asks of the kernels that work row by row: huge buffers, huge batches and no recompilation.

The RoPE, cache, parallel and many-way merge kernels share their addressing, so they are held to this together.
"""

import json

import pytest
import torch

from kernelcat import get_kernel
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.verification.compare import bits
from kernelcat.verification.verify import differences, expected_results, results_of
from tests.far_memory import far_apart
from tests.support import DEVICE, case, python

# For each op: the parameter that is its batch, and cases whose strides follow the batch in different ways.
OPS = {
    "apply_rope": ("tokens", "neox", "strided"),
    "triton_mrope_fused": ("tokens", "neox", "transposed"),
    "triton_ernie45_rope_fused_inplace": ("tokens", "neox"),
    "apply_interleaved_rope_triton": ("tokens", "sections_past_the_end", "transposed"),
    "rms_normalize_triton": ("tokens", "weight", "strided"),
    "fused_qk_gemma_rmsnorm_rope_gate": ("tokens", "three_axes", "gated"),
    "mla_quantize_and_rope_for_fp8": ("tokens", "adjacent_pairs"),
    "fused_qk_norm_rope_swa_store": ("tokens", "packed_cache", "three_splits_odd_dims"),
    "launch_reshape_and_cache_flash": ("tokens", "remap"),
    "launch_reshape_and_cache_shuffle_5d": ("tokens", "remap"),
    "merge_states": ("tokens", "given_outputs", "float32_odd_dims"),
    "correct_attn_out": ("batch", "base_2", "float32_odd_dims"),
    "dcp_lse_combine_triton": ("batch", "base_e", "joint"),
    "dcp_pack_a2a_send": ("batch", "separate", "joint"),
}


def run(op, call):
    declared = CATALOG.op(f"attention.{op}")
    return results_of(declared, cases_of(declared), call, get_kernel(declared.name, "triton")(**call))


@pytest.mark.parametrize(
    ("op", "name", "argument", "axes"),
    [
        ("apply_rope", "inplace", "q", (0, 1, 2)),
        ("triton_mrope_fused", "neox", "k", (0,)),
        ("triton_mrope_fused", "neox", "cos_sin_cache", (0, 1)),
        ("apply_interleaved_rope_triton", "half_of_a_table", "x", (0, 1, 2)),
        ("rms_normalize_triton", "merging_axes", "x", (1, 2, 3)),
        ("fused_qk_gemma_rmsnorm_rope_gate", "gated", "q_gate", (0,)),
        ("mla_quantize_and_rope_for_fp8", "adjacent_pairs", "q_nope", (0, 1)),
        ("fused_qk_norm_rope_swa_store", "row_cache", "kv", (0,)),
        ("fused_qk_norm_rope_swa_store", "row_cache", "q_out", (0,)),
        ("merge_states", "given_outputs", "outputs", (0, 1, 2)),
        ("merge_states", "given_outputs", "output", (0, 1)),
        ("dcp_pack_a2a_send", "rows_of_odd_bytes", "cp_attn_out", (0, 1)),
        ("dcp_pack_a2a_send", "rows_of_odd_bytes", "dst_o", (0, 2)),
    ],
)
def test_offsets_beyond_32_bits_reach_the_right_elements(op, name, argument, axes):
    declared = CATALOG.op(f"attention.{op}")
    expected = expected_results(declared, cases_of(declared), case(op, name))
    for axis in axes:
        call = case(op, name)
        call[argument] = far_apart(call[argument], axis)
        assert differences(declared, cases_of(declared), call, run(op, call), expected) == []


@pytest.mark.parametrize(
    ("op", "name", "cache", "slots"),
    [
        ("launch_reshape_and_cache_flash", "copy", "key_cache", "slot_mapping"),
        ("launch_reshape_and_cache_shuffle_5d", "copy", "value_cache", "slot_mapping"),
        ("fused_qk_norm_rope_swa_store", "packed_cache", "swa_cache", "swa_loc"),
        ("fused_qk_norm_rope_swa_store", "row_cache", "swa_cache", "swa_loc"),
    ],
)
def test_an_int32_slot_reaches_the_last_page_of_a_huge_cache(op, name, cache, slots):
    near, far = (case(op, name, page_size=8, tokens=4) for _ in range(2))
    far[cache] = far_apart(far[cache], 0)
    untouched = bits(near[cache][-1])
    for call in (near, far):
        last = len(call[cache]) * (1 if call.get("bf16_store") else 8) - 1
        call[slots] = torch.tensor([last, -1, 0, 9], dtype=torch.int32, device=DEVICE)
        run(op, call)
    assert not torch.equal(bits(far[cache][-1]), untouched)
    assert torch.equal(bits(far[cache]), bits(near[cache]))


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
def test_more_tokens_than_the_short_grid_axes_hold(op):
    declared, (parameter, name, *_) = CATALOG.op(f"attention.{op}"), OPS[op]
    call, fresh = (case(op, name, **{parameter: 65_600}) for _ in range(2))
    got, expected = run(op, call), expected_results(declared, cases_of(declared), fresh)
    # The last rows only: among this many, fp32 and float64 would round some fp8 value differently.
    got, expected = ({key: x[-64:] for key, x in side.items() if x is not None} for side in (got, expected))
    assert differences(declared, cases_of(declared), call, got, expected) == []


def test_the_batch_size_causes_no_recompilation():
    words = [f"{op}:{name}:{parameter}" for op, (parameter, *names) in OPS.items() for name in names]
    finished = python("-m", "tests.rope.count_variants", *words)
    assert finished.returncode == 0, finished.stderr
    assert json.loads(finished.stdout) == dict.fromkeys(words, 1)
