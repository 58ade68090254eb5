"""What block selection lists for a request with a bad index, and that its neighbours stay right."""

import pytest
import torch

from kernelcat import get_kernel
from tests.indices.reports import blaming
from tests.support import case

DECODE, PREFILL = "flash_decode_with_topk_idx", "flash_prefill_with_topk_index"
FAR = 2**31 - 1
ONE_HEAD = {"heads": 1, "kv_heads": 1, "block_size": 4, "values": True}
OFFSETS, LAYOUT = "cu_seqlens, prefix_lens or seq_lens", "cu_seqblocks_q, all_seqblock_q or cu_seqlens"


def decode_call():
    return case(DECODE, lengths=(30, 40, 21), **ONE_HEAD)


def prefill_call():
    return case(PREFILL, requests=((20, 2), (30, 2), (0, 2), (25, 2)), **ONE_HEAD)


def expected(name, call, nan_rows, empty_rows):
    out, selection = get_kernel(f"attention.{name}", "triton")(**call)[:2]
    out[nan_rows], selection[:, empty_rows] = torch.nan, -1
    return out, selection


def assert_same(got, want):
    torch.testing.assert_close(got[0], want[0], rtol=1e-2, atol=1e-2, equal_nan=True)
    assert torch.equal(got[1], want[1])


@pytest.mark.parametrize(
    ("argument", "value", "blamed"),
    [
        ("seq_lens", 41, "seq_lens or max_seqlen"),
        ("seq_lens", -1, "seq_lens or max_seqlen"),
        ("slot_ids", 5, "slot_ids"),
    ],
)
def test_a_bad_decode_lists_no_block(argument, value, blamed):
    call = decode_call()
    want = expected(DECODE, call, [1], [1])
    call[argument][1] = value
    assert_same(blaming(blamed, DECODE, **call), want)


@pytest.mark.parametrize(
    ("argument", "place", "value", "blamed", "nan_rows", "empty_rows"),
    [
        ("cu_seqlens", 2, 5, OFFSETS, [2, 3, 4, 5], [2, 3, 4, 5]),
        ("prefix_lens", 1, 29, OFFSETS, [2, 3], [2, 3]),
        ("slot_ids", 0, -1, "slot_ids", [0, 1], [0, 1]),
        ("cu_seqblocks_q", 2, FAR, LAYOUT, [], [2, 3, 4, 5]),
    ],
)
def test_the_rows_of_a_bad_prefill_list_no_block(argument, place, value, blamed, nan_rows, empty_rows):
    call = prefill_call()
    want = expected(PREFILL, call, nan_rows, empty_rows)
    call[argument][place] = value
    assert_same(blaming(blamed, PREFILL, **call), want)


@pytest.mark.parametrize(("count", "right"), [(0, 0), (3, 3), (5, 4)])
def test_a_wrong_number_of_selection_rows_is_reported(count, right):
    call = case(PREFILL, requests=((20, 2), (30, 2), (0, 2), (25, 2)), every=2, **ONE_HEAD | {"values": False})
    want = get_kernel(f"attention.{PREFILL}", "triton")(**call)[1]
    selection = blaming(LAYOUT, PREFILL, **call | {"all_seqblock_q": count})[1]
    assert torch.equal(selection[:, :right], want[:, :right])
    assert selection[:, right:].flatten().tolist() == [-1] * (count - right) * call["topk"]


def test_a_block_with_a_bad_slot_is_chosen_so_that_attention_meets_it():
    call = decode_call()
    out, selection = expected(DECODE, call, [1], [])
    block = min(set(range(10)) - set(selection[0, 1].tolist()))
    call["req_to_token"][call["slot_ids"][1], 4 * block + 1] = len(call["k_cache"])
    got_out, got, _ = blaming("req_to_token", DECODE, **call)
    assert block in got[0, 1].tolist()
    assert_same((got_out, got[:, ::2]), (out, selection[:, ::2]))


@pytest.mark.parametrize(
    ("blamed", "pages", "keys"),
    [("slot_ids", [-1] * 4, -1), ("seq_lens or max_seqlen", [-1] * 4, -1), ("req_to_token", [-1, -1, 0, 0], 6)],
)
def test_a_bad_request_lists_no_selected_pages(blamed, pages, keys):
    call = case(DECODE, "page_table", lengths=(6, 3), heads=1, kv_heads=1, block_size=4)
    _, table, lengths = get_kernel(f"attention.{DECODE}", "triton")(**call)
    call[blamed.split()[0]][call["slot_ids"][0] if blamed == "req_to_token" else 0] = FAR
    _, got_table, got_lengths = blaming(blamed, DECODE, **call)
    assert got_table.tolist() == [pages, table[1].tolist()]
    assert got_lengths.tolist() == [keys, lengths[1]]
