"""Decode context parallelism from the ranks' partial results to full attention, with answers worked out by hand."""

import math

import pytest
import torch

from kernelcat import get_kernel
from kernelcat.verification.compare import bits
from tests.support import DEVICE, case, each_spec

RANKS, DIM = 4, 6
each_base = pytest.mark.parametrize("base", [2, math.e], ids=["base_2", "base_e"])
each_length = pytest.mark.parametrize(("tokens", "answer"), [(5, 2), (2, 0.5), (0, 0)])


def shards(tokens, base):
    """Each rank's result `[ranks, 1, heads, ...]` for q = 0 and V[p] = p · (head + 1), where rank p mod 4 has token p.

    A rank with no token holds NaN, and each such rank marks its LSE in another way.
    """
    owned = [range(rank, tokens, RANKS) for rank in range(RANKS)]
    means = [sum(own) / len(own) if own else math.nan for own in owned]
    marks = [-math.inf, -math.inf, math.inf, math.nan]
    lses = [math.log(len(own), base) if own else mark for own, mark in zip(owned, marks, strict=True)]
    outputs = torch.tensor(means, device=DEVICE)[:, None, None, None] * by_head(1)
    return outputs, torch.tensor(lses, device=DEVICE)[:, None, None].repeat(1, 1, RANKS)


def by_head(value):
    return value * torch.arange(1.0, RANKS + 1, device=DEVICE)[:, None].expand(RANKS, DIM)


def full_lse(tokens, base):
    return pytest.approx(math.log(tokens, base) if tokens else -math.inf)


@each_spec("correct_attn_out")
@each_base
@each_length
def test_corrected_outputs_add_up_to_full_attention(kernel, base, tokens, answer):
    outputs, lses = shards(tokens, base)
    options = {} if base == 2 else {"is_lse_base_on_e": True}
    results = [kernel(outputs[rank], lses, rank, object(), **options) for rank in range(RANKS)]
    torch.testing.assert_close(sum(output for output, _ in results), by_head(answer)[:, None])
    assert [total.tolist() for _, total in results] == [[[full_lse(tokens, base)] * RANKS]] * RANKS


@each_spec("dcp_lse_combine_triton")
@each_base
@each_length
def test_packing_exchanging_and_combining_gives_each_rank_its_heads(kernel, base, tokens, answer):
    pack = get_kernel("attention.dcp_pack_a2a_send")
    options = {"is_lse_base_on_e": False} if base == 2 else {}
    # [sender, receiver, request, head, output then LSE]: the exchange swaps the first two axes.
    wire = torch.empty(RANKS, RANKS, 1, 1, DIM + 1, device=DEVICE)
    for sent, output, lse in zip(wire, *shards(tokens, base), strict=True):
        pack(output, lse, sent[..., :DIM], sent[..., DIM])
    for rank, received in enumerate(wire.transpose(0, 1)):
        output, total = kernel(received[..., :DIM], received[..., DIM], return_lse=True, **options)
        torch.testing.assert_close(output[0, 0], by_head(answer)[rank])
        assert total.item() == full_lse(tokens, base)


@each_spec("dcp_lse_combine_triton")
def test_combined_results_are_contiguous_and_the_lse_is_optional(kernel):
    call = case("dcp_lse_combine_triton", "rank_inner_without_lse")
    assert kernel(**call)[1] is None
    assert all(x.is_contiguous() for x in kernel(**call | {"return_lse": True}))


@each_spec("dcp_pack_a2a_send")
def test_packing_keeps_every_bit_and_touches_nothing_else(kernel):
    # Signalling NaNs, which arithmetic or a conversion would change.
    payload = torch.arange(0x7C01, 0x7C09, dtype=torch.int16, device=DEVICE).view(1, 4, 2)
    lses = torch.arange(0x7F800001, 0x7F800005, dtype=torch.int32, device=DEVICE).view(1, 4)
    joint = torch.zeros(2, 2, 2, 4, dtype=torch.float16, device=DEVICE)
    kernel(payload.view(torch.float16), lses.view(torch.float32), joint[..., :2], joint.view(torch.float32)[..., 1])
    rows = torch.cat([payload.view(torch.int32), lses[..., None]], 2)
    assert torch.equal(bits(joint[:, 0]), bits(rows))
    assert not bits(joint[:, 1]).any()
