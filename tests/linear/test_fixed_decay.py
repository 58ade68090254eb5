"""Fixed decay against answers worked out by hand. The state halves at every token unless a test says otherwise."""

import math
from types import SimpleNamespace

import pytest
import torch

from tests.support import DEVICE, each_spec, ints


def floats(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def assert_values(got, want):
    torch.testing.assert_close(got.cpu().flatten(), torch.tensor(want, dtype=got.dtype).flatten(), rtol=2e-5, atol=0)


def one_request(values, resumes=1, mask=None):
    """A state of one number, 8 in slot 0, with q = k = 1: each output is the state."""
    count, v = len(values), floats(values).view(-1, 1, 1)
    meta = SimpleNamespace(
        batch_size=1, q_offsets=ints([0, count]), s_offsets=ints([0]), q_lengths=ints([count]), s_scales=ints([resumes])
    )
    meta.mask = None if mask is None else ints([mask])
    pool = floats([8, 99]).view(2, 1, 1, 1)
    return {"q": v**0, "k": v**0, "v": v, "s": pool, "decay_scales": floats([math.log(2)]), "meta": meta}


@each_spec("seg_la_fwd")
def test_prefill_stores_the_final_and_the_tracked_state_and_takes_s_scales_as_a_flag(kernel):
    call = one_request([2, 1, 3], resumes=7)
    assert_values(kernel(**call, track_lens=ints([2]), track_state_indices=ints([1])), [6, 4, 5])
    assert_values(call["s"], [5, 4])


@each_spec("seg_la_fwd")
def test_a_fresh_prompt_of_one_token_does_not_inherit_its_slot(kernel):
    call = one_request([2], resumes=0)
    assert_values(kernel(**call, softmax_scale=3), [6])
    assert_values(call["s"], [2, 99])


@each_spec("seg_la_fwd")
def test_a_chain_fills_its_cache_row(kernel):
    call, caches = one_request([2, 1]), floats([0] * 6).view(2, 3, 1, 1, 1)
    o = kernel(**call, caches=caches, cache_indices=ints([1]))
    assert_values(o, [6, 4])
    assert_values(caches, [0, 0, 0, 6, 4, 0])
    assert_values(call["s"], [8, 99])


@each_spec("seg_la_fwd")
def test_chains_trees_and_tracking_exclude_each_other(kernel):
    chain = {"caches": floats([0] * 6).view(2, 3, 1, 1, 1), "cache_indices": ints([1])}
    tree, tracking = (
        one_request([2, 1], mask=[[1, 0], [0, 1]]),
        {"track_lens": ints([1]), "track_state_indices": ints([1])},
    )
    for call, name in (
        (tree | chain, "meta.mask"),
        (tree | tracking, "track_lens"),
        (one_request([2, 1]) | chain | tracking, "track_lens"),
    ):
        with pytest.raises(ValueError, match=f"{name}: expected None"):
            kernel(**call)


@each_spec("seg_la_fwd")
def test_a_tree_decays_by_depth_even_when_a_parent_comes_after_its_child(kernel):
    call = one_request([2, 1, 3, 5], mask=[[1, 0, 0, 0], [1, 1, 0, 1], [1, 0, 1, 0], [1, 0, 0, 1]])
    assert_values(kernel(**call), [6, 5, 6, 8])
    assert_values(call["s"], [8, 99])


@each_spec("lightning_attention")
def test_a_carried_state_decays_before_the_first_token_of_every_block(kernel):
    ones, history = floats([1] * 258).view(1, 1, -1, 1), floats([1]).view(1, 1, 1, 1)
    o, kv = kernel(ones, ones, 0 * ones, floats([0.01]), 64, history)
    assert_values(o, [math.exp(-0.01 * (t + 1)) for t in range(258)])
    assert_values(kv, [1, math.exp(-2.56), math.exp(-2.58)])


@each_spec("lightning_attention")
def test_the_state_is_key_major_and_may_exceed_the_range_of_half_inputs(kernel):
    q, k, v = (floats([[rows]], torch.float16) for rows in ([[0, 0], [1 / 1024, 0]], [[512, 1]] * 2, [[256, 1, 2]] * 2))
    o, kv = kernel(q, k, v, floats([0]))
    assert_values(o, [0, 0, 0, 256, 1, 2])
    assert_values(kv[:, :, 1], [[262144, 1024, 2048], [512, 2, 4]])


@each_spec("linear_decode_forward_triton")
def test_decode_is_key_major_and_reads_the_state_before_rounding_it(kernel):
    pool = floats([[[[512, 0], [4, 0]]]], torch.bfloat16)
    q, k, v = (floats([[[row]]]) for row in ([1, 0], [1, 2], [0.25, 3]))
    assert_values(kernel(q, k, v, pool, floats([math.log(2)]), ints([0])), [256.25, 3])
    assert_values(pool, [[256, 3], [2.5, 6]])
