"""Block selection, against answers that follow from the formulas."""

import math

import pytest
import torch

from kernelcat import get_kernel
from tests.support import DEVICE, capture, case, each_spec, ints

DECODE, PREFILL = "flash_decode_with_topk_idx", "flash_prefill_with_topk_index"


def context(scores, tokens, **options):
    """One request and one head. Position `p` lies in slot `p`, with the score `scores[p]` and the value `p`."""
    count = len(scores)
    q, k = torch.zeros(tokens, 1, 16, device=DEVICE), torch.zeros(count, 1, 16, device=DEVICE)
    q[..., 0], k[:, 0, 0] = 1, torch.as_tensor(scores)
    return {
        "q": q.half(),
        "k_cache": k.half(),
        "v_cache": torch.arange(count, device=DEVICE)[:, None, None].expand_as(k).half(),
        "sink": None,
        "req_to_token": ints([list(range(count))]),
        "slot_ids": ints([0]),
        "seq_lens": ints([count]),
        "sm_scale": 1.0,
        "disable_index_value": True,
        "topk": 2,
        "init_blocks": 0,
        "local_blocks": 0,
        **options,
    }


def decode_call(scores, **options):
    return context(scores, 1, **{"max_seqlen": len(scores), "block_size": 2, **options})


def chosen(kernel, scores, **options):
    return kernel(**decode_call(scores, **options))[1].flatten().tolist()


SCORES = [0, 1, 5, -9, 4.5, 4.5, 2, 2, 7, 0, -3]


@each_spec(DECODE)
@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        ({}, [1, 4]),
        ({"score_type": "lse"}, [2, 4]),
        ({"sm_scale": -1.0}, [1, 5]),
        ({"topk": 3, "init_blocks": 1, "local_blocks": 1}, [0, 4, 5]),
        ({"topk": 8, "init_blocks": 4, "local_blocks": 4}, [0, 1, 2, 3, 4, 5, -1, -1]),
    ],
)
def test_the_best_and_the_forced_blocks_are_listed_in_order(kernel, options, blocks):
    assert chosen(kernel, SCORES, **options) == blocks


@each_spec(DECODE)
@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize("score", [0.0, math.nan, math.inf, -math.inf])
def test_degenerate_scores_still_give_distinct_blocks_and_keep_the_forced_ones(kernel, score):
    blocks = chosen(kernel, [score] * 20, topk=5, init_blocks=1, local_blocks=1)
    assert blocks == sorted(set(blocks))
    assert (blocks[0], blocks[-1]) == (0, 9)


@each_spec(DECODE)
@pytest.mark.parametrize("count", [700, 2000, 4500])
def test_a_large_topk_among_many_blocks_with_ties_in_both_forms(kernel, count):
    scores = torch.randint(-300, 300, (count,), generator=torch.Generator().manual_seed(0))
    scores[-2] = 400
    blocks = chosen(kernel, scores, block_size=1, topk=150, use_dense_main_attn=count > 4096)
    assert blocks == sorted(set(blocks))
    assert torch.equal(scores[blocks].sort().values, scores.sort().values[-150:])


@each_spec(DECODE)
def test_the_sink_has_no_k_scale_and_counts_once_however_the_keys_are_split(kernel):
    sink = torch.zeros(1, 16, dtype=torch.float16, device=DEVICE)
    sink[0, 0] = 1
    options = {"sink": sink, "q_scale": math.log(1001), "k_scale": 9.0, "v_scale": 3.0, "disable_index_value": False}
    out = kernel(**decode_call([0] * 1001, **options))[0]
    assert out.unique().item() == pytest.approx(3 * 500 / 2, abs=0.5)


@each_spec(DECODE)
def test_an_empty_request_gives_zeros_and_no_block(kernel):
    out, selection, _ = kernel(**decode_call([math.nan] * 4, seq_lens=ints([0]), disable_index_value=False))
    assert (out.unique().tolist(), selection.tolist()) == ([0], [[[-1, -1]]])


@each_spec(DECODE)
def test_a_request_id_may_exceed_the_number_of_slots(kernel):
    table = torch.zeros(40, len(SCORES), dtype=torch.int32, device=DEVICE)
    table[30] = torch.arange(len(SCORES))
    assert chosen(kernel, SCORES, req_to_token=table, slot_ids=ints([30])) == [1, 4]


@each_spec(DECODE)
def test_the_page_table_interleaves_heads_and_counts_a_partial_block(kernel):
    call = decode_call(SCORES, block_size=4, page_size=2, local_blocks=1, use_dense_main_attn=True)
    call["q"] = torch.cat([call["q"], 0 * call["q"]], 1)
    call["q"][0, 1, 1] = call["k_cache"][5, 0, 1] = 1
    _, table, lengths = kernel(**call)
    assert (table.tolist(), lengths.tolist()) == ([[0, 2, 8, 10], [5, 7, 9, 11]], [7, 7])


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize("layout", [False, True])
def test_in_prefill_the_first_token_of_a_group_decides_among_the_keys_that_it_sees(backend, layout):
    call = context(SCORES, 8, cu_seqlens=ints([0, 8]), prefix_lens=ints([3]), disable_index_value=False)
    call |= {"max_seqlen_q": 8, "max_seqlen_k": 11, "block_size_q": 2, "block_size_k": 3}
    call["q"][1::2] = 0
    if layout:
        call |= {"cu_seqblocks_q": ints([0, 4]), "max_seqblock_q": 4, "all_seqblock_q": 4}
    out, selection = get_kernel(f"attention.{PREFILL}", backend)(**call)
    assert selection.tolist() == [[[0, 1], [0, 1], [0, 1], [0, 2]]]
    assert out[1::2, 0, 0].tolist() == [2, 3, 4, 5]


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_offsets_that_are_refilled_in_place_give_a_new_layout(backend):
    prefill = get_kernel(f"attention.{PREFILL}", backend)
    call = case(PREFILL, requests=((90, 4), (90, 4)), every=4, layout=False)
    assert prefill(**call)[1].shape[1] == 2
    call["cu_seqlens"][1] = 5
    call["prefix_lens"] += ints([-1, 1])
    call["max_seqlen_q"] = 5
    selection = prefill(**call)[1]
    assert selection.shape[1] == 3
    assert torch.equal(selection, get_kernel(f"attention.{PREFILL}", "reference")(**call)[1])


@pytest.mark.gpu
def test_a_captured_decode_follows_new_lengths():
    decode, call = get_kernel(f"attention.{DECODE}", "triton"), case(DECODE)
    graph, returned = capture(decode, **call)
    call["seq_lens"] //= 2
    graph.replay()
    assert torch.equal(returned[1], get_kernel(f"attention.{DECODE}", "reference")(**call)[1])
