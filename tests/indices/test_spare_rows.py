"""What no request covers in a new result is zero, and not whatever the allocator's memory held before."""

import pytest
import torch

from kernelcat import get_kernel
from tests.indices.guards import FilledAllocations, confined_to_arguments
from tests.support import case, ints


def run(op, call):
    with confined_to_arguments(), FilledAllocations():
        return get_kernel(op, "triton").bind(**call)(**call)


@pytest.mark.parametrize("op", ["fused_recurrent_gated_delta_rule", "fused_recurrent_kda_fwd"])
@pytest.mark.parametrize("offsets", [[0, 1, 2], [0, 0], [0]])
def test_rows_after_the_last_sequence(op, offsets):
    call = case(op, "empty_sequences") | {"cu_seqlens": ints(offsets), "initial_state": None}
    o = run(op, call)[0][0]
    assert len(o) > offsets[-1]
    assert o[: offsets[-1]].flatten(1).any(1).all() and not o[offsets[-1] :].any()


def test_the_row_of_a_padding_request_in_linear_decode():
    call = case("linear_decode_forward_triton", "padding")
    assert (call["slot_idx"] < 0).any()
    assert torch.equal(run("linear_decode_forward_triton", call).any(1), call["slot_idx"] >= 0)


@pytest.mark.parametrize("name", ["chain", "strided"])
def test_the_rows_of_padding_requests_in_seg_la(name):
    call = case("seg_la_fwd", name)
    call["meta"].s_offsets.fill_(-1)
    assert not run("seg_la_fwd", call).any()


def test_the_rows_of_no_request_in_block_selection():
    call = case("flash_prefill_with_topk_index")
    call |= {"v_cache": call["k_cache"], "disable_index_value": False}
    call["cu_seqlens"].zero_()
    call["seq_lens"].copy_(call["prefix_lens"])
    layout = dict.fromkeys(["cu_seqblocks_q", "max_seqblock_q", "all_seqblock_q"])
    assert not run("flash_prefill_with_topk_index", call | layout)[0].any()


def test_the_end_of_a_unified_list():
    offsets, slots, _ = run("build_unified_kv_indices", case("build_unified_kv_indices", "oversized_buffer"))
    assert len(slots) > offsets[-1] and not slots[offsets[-1] :].any()
