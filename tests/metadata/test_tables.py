"""Page tables and slot lists, against answers worked out from the formulas."""

from types import SimpleNamespace

import pytest
import torch

from kernelcat import get_kernel
from tests.metadata.tensors import _, blank, pool
from tests.support import DEVICE, each_spec, ints


@each_spec("normal_decode_set_metadata")
def test_decode_tables_hold_the_live_pages_up_to_the_cap(kernel):
    lengths, offsets, pages, wide = blank(2), blank(3), blank(2, 4), blank(2, 8)
    mapping = torch.arange(300, device=DEVICE) + 30
    mapping[203] = -1
    kv_pool = SimpleNamespace(full_to_swa_index_mapping=mapping)
    kernel(lengths, offsets, pages, pool(), ints([2, 0]), 3, ints([3, 9]), 1, 3, wide[:, ::2], kv_pool)
    assert (lengths.tolist(), offsets.tolist()) == ([4, 10], [0, 4, 14])
    assert pages.tolist() == [[66, 67, _, _], [0, 1, 2, _]]
    assert wide.tolist() == [[76, _, -1, _, _, _, _, _], [10, _, 11, _, 12, _, _, _]]


@each_spec("normal_decode_set_metadata")
def test_an_unassigned_slot_stays_unassigned_in_both_tables(kernel):
    pages, window_pages = blank(1, 2), blank(1, 2)
    kv_pool = SimpleNamespace(full_to_swa_index_mapping=ints([0, 0, 6, 8], torch.int64))
    kernel(blank(1), blank(2), pages, ints([[2, 3, -1]]), ints([0]), 2, ints([3]), 0, 2, window_pages, kv_pool)
    assert (pages.tolist(), window_pages.tolist()) == ([[1, -1]], [[3, -1]])


@each_spec("normal_decode_set_metadata")
def test_a_pool_without_a_mapping_is_fine_when_tables_are_skipped(kernel):
    lengths, pages, kv_pool = blank(1), blank(2, 4), SimpleNamespace(full_to_swa_index_mapping=None)
    kernel(lengths, blank(2), pages[:1], pool(), ints([0]), 4, ints([3]), 2, 1, pages[1:], kv_pool, True)
    assert (lengths.tolist(), pages.unique().tolist()) == ([5], [_])


@each_spec("prepare_swa_spec_page_table_triton")
def test_draft_rows_are_the_context_and_then_the_ancestors(kernel):
    out = blank(4, 4)
    kernel(out, pool(2, 3), pool(4, 2) + 50, ints([2, 0]), ints([1, 2, 0, 2]), 2)
    assert out.tolist() == [[0, 1, 50, _], [0, 1, 150, 151], [_, _, _, _], [350, 351, _, _]]


def prompt_call(columns):
    rows, lengths, prompts = ints([2, 0, 1]), ints([9, 4, 2]), ints([3, 5, 2])
    return pool(), rows, lengths, prompts, 2, 3, columns, DEVICE


@each_spec("build_pa_page_table")
@pytest.mark.parametrize("columns", [5, 3, 0])
def test_the_prompt_and_the_window_are_kept_as_far_as_the_table_is_wide(kernel, columns):
    table, kept = kernel(*prompt_call(columns))
    assert table.tolist() == [row[:columns] for row in ([200, 201, 207, 208, 0], [0, 1, 2, 3, 0], [100, 101, 0, 0, 0])]
    assert kept.tolist() == [4, 4, 2]


@each_spec("build_pa_page_table")
def test_given_buffers_come_back_whole_and_unpadded(kernel):
    table, kept = blank(4, 3), blank(4)
    returned = kernel(*prompt_call(1), table, kept)
    assert returned[0] is table
    assert returned[1] is kept
    assert table.tolist() == [[200, 201, 207], [0, 1, 2], [100, 101, _], [_, _, _]]
    assert kept.tolist() == [4, 4, 2, _]


def per_token():
    return {"req_to_token": pool(), "req_pool_indices_repeated": ints([1, 2, 2]), "seq_lens_casual": ints([0, 2, 9])}


@each_spec("build_page_table_positions")
def test_token_tables_have_every_column_but_stop_at_the_pools_width(kernel):
    out = kernel(**per_token(), max_seq_len=50, page_size=4, swa_window=3)
    assert {name: value.tolist() for name, value in vars(out).items()} == {
        "seq_lens_casual": [0, 2, 9],
        "positions_casual": [-1, 1, 8],
        "swa_topk_lengths": [0, 2, 3],
        "page_table": [[25, 26, 27], [50, 51, 52], [50, 51, 52]],
    }
    assert {value.dtype for value in vars(out).values()} == {torch.int32}


@each_spec("build_causal_swa_page_indices")
def test_windows_run_backwards_and_end_in_minus_one_without_a_sentinel(kernel):
    mapping = torch.arange(300, device=DEVICE) + 1000
    out = kernel(**per_token(), full_to_swa_mapping=mapping, swa_window=3, page_index_aligned_size=2)
    assert out.tolist() == [[-1, -1, -1, -1], [1201, 1200, -1, -1], [1208, 1207, 1206, -1]]


@each_spec("transform_index_page_table_decode")
def test_positions_outside_the_table_choose_nothing(kernel):
    result, chosen = blank(2, 3), ints([[2, 0], [-1, -7], [4, 3]]).T
    assert kernel(pool(2, 4), chosen, result) is result
    assert result.tolist() == [[2, -1, -1], [100, -1, 103]]


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize(
    ("expanded", "offsets", "slots"),
    [(False, None, [1, 2, 203]), (False, [0, 2, 2, 3], [1, 2, 203]), (True, [0, 1, 2, 3], [1, 102, 203])],
)
def test_queries_use_their_requests_row_and_padding_is_minus_one(backend, expanded, offsets, slots):
    kernel = get_kernel("attention.transform_index_page_table_prefill", backend)
    out = kernel(pool(), ints([[1], [2], [3], [4]]), [2, 0, 1], 1, 5, expanded, offsets and ints(offsets))
    assert out[:, 0].tolist() == [*slots, -1, -1]


@each_spec("prepare_trtllm_nope_sparse_metadata")
def test_an_empty_row_gets_slot_zero_in_the_callers_view(kernel):
    wide = ints([[0, -1, -1, 5], [-1, -1, -1, 5], [-1, 4, 6, 5]])
    assert kernel(wide[:, :3]).tolist() == [1, 1, 2]
    assert wide.tolist() == [[0, -1, -1, 5], [0, -1, -1, 5], [-1, 4, 6, 5]]
