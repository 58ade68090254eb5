"""The index ops of context parallelism, against answers worked out from the formulas."""

import pytest
import torch

from kernelcat import get_kernel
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
