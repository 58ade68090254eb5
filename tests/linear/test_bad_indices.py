"""A bad index spoils its own request, in a way that shows, and leaves the others as they would have been."""

import pytest
import torch

from kernelcat import check_indices, get_kernel
from tests.indices.reports import blaming
from tests.support import case, ints

CHUNKED, SEG_LA = "chunk_gated_delta_rule", "seg_la_fwd"


def run(name, call):
    return get_kernel(f"attention.{name}", "triton")(**call)


def assert_only(rows, got, want):
    """Those `rows` of `got` are NaN, and the others are the same as in `want`."""
    want = want.clone()
    want[list(rows)] = torch.nan
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def assert_states(pool, before, after, skipped):
    after[skipped] = before[skipped]
    assert_only([], pool, after)


def delta(dtype):
    return case(CHUNKED, "l2norm", lengths=[2, 3, 1, 2, 2], slots=[4, 0, 3, 1, 2], dtype=dtype, heads=1, v_dim=16)


each_delta_kernel = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["chunked", "stepped"])


@each_delta_kernel
def test_a_state_index_past_the_pool_gives_nan_rows_and_checkpoints(dtype):
    call, clean = delta(dtype), delta(dtype)
    before = call["initial_state"].clone()
    call["initial_state_indices"][1] = len(before)
    (o, _, h), (want_o, _, want_h) = blaming("initial_state_indices", CHUNKED, **call), run(CHUNKED, clean)
    assert_only(range(2, 5), o[0], want_o[0])
    assert_only([1], h[0], want_h[0])
    assert_states(call["initial_state"], before, clean["initial_state"], [0])


@each_delta_kernel
@pytest.mark.parametrize(("offset", "rows", "slots"), [(11, range(2, 6), [0, 3]), (9, range(2, 8), [0, 3, 1])])
def test_a_bad_offset_spoils_the_sequences_in_doubt_and_all_later_checkpoints(dtype, offset, rows, slots):
    """9 is within the tokens, so the 6 after it might be the wrong one."""
    call, clean = delta(dtype), delta(dtype)
    before = call["initial_state"].clone()
    call["cu_seqlens"][2] = offset
    (o, _, h), (want_o, _, want_h) = blaming("cu_seqlens", CHUNKED, **call), run(CHUNKED, clean)
    assert_only(rows, o[0], want_o[0])
    assert_only(range(1, 5), h[0], want_h[0])
    assert_states(call["initial_state"], before, clean["initial_state"], slots)


@each_delta_kernel
def test_offsets_that_cover_the_tokens_twice_give_nan_and_leave_the_pool_as_it_was(dtype):
    call = case(CHUNKED, "l2norm", lengths=[1, 1] + [0] * 5, dtype=dtype, heads=1, v_dim=16)
    call["cu_seqlens"], before = ints([0, 1, 2, -1] * 2), call["initial_state"].clone()
    o, _, h = blaming("cu_seqlens", CHUNKED, **call)
    assert o.isnan().all() and h.shape[1] == 2 and h.isnan().all()
    assert_only([], call["initial_state"], before)


@pytest.mark.parametrize("inplace", [True, False])
def test_a_misplaced_sequence_keeps_its_state_in_a_pool_and_returns_nan_otherwise(inplace):
    name = "fused_recurrent_kda_fwd"
    call, clean = (case(name, "packed", lengths=[1, 1, 1, 1], spare=0, inplace=inplace, heads=1) for _ in range(2))
    before = call["initial_state"].clone()
    call["cu_seqlens"][2] = -1
    (o, final), (want_o, want_final) = blaming("cu_seqlens", name, **call), run(name, clean)
    assert_only([1, 2], o[0], want_o[0])
    if inplace:
        assert_states(final, before, want_final, [1, 2])
    else:
        assert_only([1, 2], final, want_final)


@pytest.mark.parametrize(
    ("which", "sizes", "each"),
    [
        ("prefill", {"lengths": [20] * 3, "gap": 0}, 20),
        ("decode", {"batch": 3, "head_dim": 16}, 1),
        ("tree", {}, 7),
    ],
)
@pytest.mark.parametrize(
    ("field", "value", "spoilt"), [("s_offsets", 5, [1]), ("q_offsets", 2**31 - 1, [1]), ("q_offsets", 0, [0, 1])]
)
def test_seg_la_spoils_the_rows_that_a_bad_request_really_has(which, sizes, each, field, value, spoilt):
    call, clean = (case(SEG_LA, which, **sizes, heads=1, fresh=(), padding=()) for _ in range(2))
    before, slots = call["s"].clone(), clean["meta"].s_offsets[spoilt]
    getattr(call["meta"], field)[1] = value
    blamed = "meta.s_offsets" if field == "s_offsets" else "meta.q_offsets or meta.q_lengths"
    rows = range(spoilt[0] * each, 2 * each)
    assert_only(rows, blaming(blamed, SEG_LA, **call), run(SEG_LA, clean))
    assert_states(call["s"], before, clean["s"], slots)


def test_seg_la_takes_requests_in_any_order_and_any_length_for_padding():
    def build():
        return case(SEG_LA, "long_requests", lengths=[258, 0, 515], padding=(1,), head_dim=16)

    call, clean = build(), build()
    meta = call["meta"]
    for name in ("s_offsets", "q_lengths", "s_scales"):
        setattr(meta, name, getattr(meta, name).flip(0))
    meta.q_offsets, meta.q_lengths[1] = ints([258, -5, 0, 0]), 2**31 - 1
    assert_only([], run(SEG_LA, call), run(SEG_LA, clean))
    assert_only([], call["s"], clean["s"])
    check_indices(wait=True)


def test_a_decode_slot_past_the_pool_gives_a_nan_row():
    name = "linear_decode_forward_triton"
    call, clean = (case(name, "narrow_heads") for _ in range(2))
    before = call["kv_caches"].clone()
    call["slot_idx"][1] = len(before)
    assert_only([1], blaming("slot_idx", name, **call), run(name, clean))
    assert_states(call["kv_caches"], before, clean["kv_caches"], clean["slot_idx"][1:2])
