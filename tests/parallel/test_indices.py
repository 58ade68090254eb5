"""The index ops of context parallelism, against answers worked out from the formulas."""

import pytest
import torch

from kernelcat import get_kernel
from tests.indices.reports import blaming
from tests.metadata.tensors import _, blank
from tests.support import each_spec, ints


def dcp_call(out):
    """Prefixes of 2, 0 and 1 tokens, then 1, 2 and 0 new ones; the first request is followed by a gap."""
    return ints([0, 4, 6, 7]), ints([1, 2, 0]), ints([0, 1, 3]), ints([2, 0, 1]), ints([0, 2, 2]), out, 3, 4


@each_spec("create_dcp_kv_indices")
def test_new_tokens_are_indexed_behind_all_prefixes(kernel):
    out = blank(8)
    kernel(*dcp_call(out))
    assert out.tolist() == [0, 1, 3, _, 4, 5, 2, _]


def test_the_grid_must_be_the_number_of_requests():
    kernel, out = get_kernel("attention.create_dcp_kv_indices"), blank(7)
    with pytest.raises(ValueError, match=r"grid: expected \(3,\)"):
        kernel[(2,)](*dcp_call(out))
    assert out.tolist() == [_] * 7
    kernel[(3,)](*dcp_call(out))
    assert out.tolist() == [0, 1, 3, _, 4, 5, 2]


@each_spec("dsa_cp_interleave_q_seqs_kernel")
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("rank", "shares", "requests"), [(0, [2], [0]), (1, [1, 1], [0, 2]), (2, [1, 1], [0, 3]), (3, [1], [0])]
)
def test_tokens_are_dealt_across_request_boundaries(kernel, dtype, rank, shares, requests):
    out = blank(2, len(shares) + 1)
    kernel(ints([5, 0, 1, 1], dtype), out[0, :-1], out[1, :-1], 4, 4, rank)
    assert out.tolist() == [[*shares, _], [*requests, _]]


@each_spec("dsa_cp_interleave_q_seqs_kernel")
def test_a_rank_without_tokens_writes_nothing(kernel):
    out = blank(2, 1)
    kernel(ints([2]), out[0], out[1], 1, 4, 3)
    assert out.tolist() == [[_], [_]]


@pytest.mark.parametrize(
    ("place", "values", "argument", "expected"),
    [
        (0, [0, 4, 5, 7], "kv_indptr", [0, 1, 3, _, -1, 2, _, _]),
        (0, [0, 4, 1, 7], "kv_indptr", [0, 1, 3, _, _, _, _, _]),
        (0, [0, 99, 6, 7], "kv_indptr", [0, 1, 3, _, _, _, 2, _]),
        (1, [1, 2**31 - 1, 0], "kv_indptr", [0, 1, 3, _, -1, -1, 2, _]),
        (1, [1, -1, 0], "extend_lens_ptr", [0, 1, 3, _, -1, -1, 2, _]),
        (2, [0, 2**31 - 4, 3], "extend_cu_lens_ptr", [0, 1, 3, _, -1, -1, 2, _]),
        (4, [-1, 2, 2], "extend_cu_prefix_lens_ptr", [-1, -1, -1, -1, 4, 5, 2, _]),
    ],
)
def test_a_bad_request_gets_minus_one_and_spares_its_neighbours(place, values, argument, expected):
    call = list(dcp_call(out := blank(8)))
    call[place] = ints(values)
    blaming(argument, "create_dcp_kv_indices", *call)
    assert out.tolist() == expected


def test_a_request_that_the_indices_have_no_room_for_gets_minus_one():
    out = blank(8)
    blaming("kv_indices_ptr", "create_dcp_kv_indices", *dcp_call(out[:5]))
    assert out.tolist() == [0, 1, 3, _, -1, _, _, _]


@pytest.mark.parametrize("length", [-1, 2**32 + 4])
def test_shares_are_minus_one_from_a_bad_length_on(length):
    out, lengths = blank(2, 131), ints([8, length] + [4] * 128, torch.int64)
    blaming("in_seqs_ptr", "dsa_cp_interleave_q_seqs_kernel", lengths, out[0], out[1], 130, 4, 0)
    assert out.tolist() == [[2, *[-1] * 129, _], [0, *[-1] * 129, _]]


@pytest.mark.parametrize(("argument", "rooms"), [("out_seqs_ptr", (1, 2)), ("bs_idx_ptr", (2, 1))])
def test_shares_that_do_not_fit_are_reported(argument, rooms):
    out = blank(2, 2)
    blaming(argument, "dsa_cp_interleave_q_seqs_kernel", ints([8, 4]), out[0, : rooms[0]], out[1, : rooms[1]], 2, 4, 0)
    assert out.tolist() == [[2, 1 if rooms[0] == 2 else _], [0, 1 if rooms[1] == 2 else _]]
