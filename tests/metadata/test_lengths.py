"""Lengths, offsets and positions, against answers worked out from the formulas."""

import pytest
import torch

from tests.metadata.tensors import _, blank
from tests.support import case, each_spec, ints


@each_spec("build_unified_kv_indices")
def test_prefixes_and_new_slots_are_joined_by_request(kernel):
    prefixes, new = ints([0, 10, 11, 12]), ints([20, 0, 21, 22])
    offsets, slots, prefix_lens = kernel(ints([1, 3, 3, 4, 0]), prefixes, ints([3, 0, 9]), ints([1, 1, 0]), new, 3)
    assert (offsets.tolist(), offsets.dtype) == ([0, 3, 4, 5], torch.int64)
    assert (slots[:5].tolist(), len(slots), slots.dtype) == ([10, 11, 22, 20, 12], 8, torch.int64)
    assert (prefix_lens.tolist(), prefix_lens.dtype) == ([2, 0, 1], torch.int32)


@each_spec("get_num_kv_splits_triton")
@pytest.mark.parametrize(
    ("lengths", "cores", "splits"),
    [
        ([100, 90], 1, [1, 1]),
        ([100, 81], 1, [1, 1]),
        ([100, 80], 1, [2, 2]),  # exactly 4/5 no longer counts as even
        ([1000, 300], 1, [4, 2]),  # chunks of 250
        ([1024, 1024], 12, [3, 3]),  # 12 * log2(16) cores for 2 * 8 head tiles
        ([1025, 1025], 12, [3, 3]),  # 48.02 cores are 48
        ([1100, 1100], 12, [4, 4]),
        ([800, 0, -5], 1, [8, 1, 1]),
    ],
)
def test_splits_balance_the_batch_and_occupy_the_cores(kernel, lengths, cores, splits):
    out = blank(len(lengths) + 1)
    kernel(out, ints([*lengths, 10**6]), len(lengths), 1, 32, 8, 8, cores, MAX_NUM_SEQ=4)
    assert out.tolist() == [*splits, _]


@each_spec("get_num_kv_splits_triton")
def test_each_query_row_of_a_request_gets_its_splits(kernel):
    out = blank(4)
    kernel(out, ints([1000, 300]), 2, 2, 32, 8, 8, 1, MAX_NUM_SEQ=2)
    assert out.tolist() == [4, 4, 2, 2]


@each_spec("seqlens_expand_triton")
def test_padding_requests_see_no_keys_and_the_length_hint_does_not_matter(kernel):
    assert kernel(ints([2, 0, 3]), ints([5, 7, 1]), 5, 1).tolist() == [4, 5, 0, 0, 1]


@each_spec("compute_position_triton")
def test_positions_continue_each_prefix(kernel):
    positions, starts = kernel(ints([5, 9, 0]), ints([2, 0, 3]), 5)
    assert (positions.tolist(), positions.dtype) == ([5, 6, 0, 1, 2], torch.int64)
    assert (starts.tolist(), starts.dtype) == ([0, 2, 2], torch.int32)
    assert kernel(ints([], torch.float32), ints([2, 0, 3]), 5)[0].tolist() == [0, 1, 0, 1, 2]


@each_spec("compute_position_triton")
def test_prefixes_of_the_wrong_length_are_refused(kernel):
    with pytest.raises(ValueError, match=r"extend_prefix_lens: expected shape \[bs\] with bs = 3"):
        kernel(ints([5, 9]), ints([2, 0, 1]), 3)


@each_spec("expand_prefill_causally")
@pytest.mark.parametrize(
    ("new", "visible", "rows"),
    [([2, 1, 0], [4, 5, 3, 1, 1], [7, 7, 8, 8, 8]), ([0, 0, 0], [1] * 5, [9] * 5)],
    ids=["last_request_empty", "no_tokens"],
)
def test_padding_repeats_the_last_real_token(kernel, new, visible, rows):
    out = kernel(
        req_pool_indices=ints([7, 8, 9], torch.int64),
        seq_lens=ints([5, 3, 6]),
        extend_seq_lens=ints(new),
        extend_start_loc=None,
        seq_lens_cpu=[5, 3, 6],
        extend_seq_lens_cpu=new,
        num_tokens=sum(new),
        padded_num_tokens=5,
    )
    assert (out.seq_lens_casual.tolist(), out.seq_lens_casual.dtype) == (visible, torch.int32)
    assert (out.req_pool_indices_repeated.tolist(), out.req_pool_indices_repeated.dtype) == (rows, torch.int64)


@each_spec("normal_decode_set_metadata")
def test_an_empty_decode_batch_still_starts_its_offsets(kernel):
    call = case("normal_decode_set_metadata", "no_requests")
    kernel(**call)
    assert call["cu_seqlens_k"].tolist() == [0]
