"""The attention variants against answers worked out from their formulas.

Calls start from the ops' cases, so that they share compiled kernels. With q = 0 all scores tie, and the output is the
mean of the visible values.
"""

import math

import numpy as np
import pytest
import torch

from kernelcat import get_kernel
from kernelcat.verification.verify import poisoned_allocations
from tests.attention.calls import BF16, assert_levels, nan, rows
from tests.support import DEVICE, case, each_spec, ints

VERIFY, MTP, ROPE = "verify_splitkv_fwd", "unified_attention_3d_mtp_func", "decode_attention_fwd_grouped_rope"
SUFFIX, QSA = "merge_suffix_attention_in_place", "kda_qwen38_qsa_sm121"
E4M3 = torch.float8_e4m3fn
SIGMOID_1 = 1 / (1 + math.exp(-1))


def chain(cached, drafts, **options):
    """One request whose cached and drafted values have these levels."""
    call = case(VERIFY, lengths=[len(cached)], drafts=len(drafts))
    cache = {
        "k_buffer": rows([0] * len(cached), 2),
        "v_buffer": rows(cached, 2),
        "kv_indices": ints(range(len(cached))),
    }
    return call | cache | {"q_extend": rows([0] * len(drafts), 4), "v_extend": rows(drafts, 2)} | options


@each_spec(VERIFY)
@pytest.mark.parametrize(("cached", "want"), [([], [2, 3]), ([0], [1, 2]), ([1, 3] * 500, [2, 2 + 2 / 1002])])
def test_drafts_see_the_prefix_and_earlier_drafts_whatever_the_scratch_holds(kernel, cached, want):
    call = chain(cached, [2, 4])
    with poisoned_allocations():
        assert kernel(**call) is True
    assert_levels(call["o_extend"], want)


@each_spec(VERIFY)
@pytest.mark.parametrize("place", [None, "cpu", DEVICE], ids=["number", "host", "device"])
def test_verify_scales_only_the_cache(kernel, place):
    k_scale, v_scale = (torch.tensor([x], device=place) if place else x for x in (0.5, 0.25))
    # The cached key scores 2 * 0.5 and has the value 1. The draft's scores 2 and has the value 0.
    scoring = {"q_extend": rows([1], 4), "k_buffer": rows([2], 2), "k_extend": rows([2], 2), "sm_scale": 1 / 64}
    kernel(**(call := chain([4], [0], **scoring, k_scale=k_scale, v_scale=v_scale)))
    assert_levels(call["o_extend"], [1 - SIGMOID_1])


@each_spec(VERIFY)
def test_verify_takes_none_for_off(kernel):
    off = dict.fromkeys(("logit_cap", "sliding_window_size", "xai_temperature_len"))
    call = chain([0], [2, 4], **off, max_len_extend=np.int64(2), max_bs=1)
    assert kernel(**call) is True
    assert_levels(call["o_extend"], [1, 2])


@each_spec(VERIFY)
def test_a_draft_in_a_tree_does_not_see_its_sibling(kernel):
    mask = ints([int(bit) for bit in "11100" + "11110" + "11101"], torch.bool)
    call = chain([1, 2], [3, 10, 2], custom_mask=mask, mask_indptr=ints([0, 15]))
    assert kernel(**call) is True
    assert_levels(call["o_extend"], [2, 4, 2])


DECLINED = {
    "sinks": {"sinks": torch.zeros(4, device=DEVICE)},
    "window": {"sliding_window_size": 1},
    "logit_cap": {"logit_cap": 0.5},
    "temperature": {"xai_temperature_len": 1},
    "not_causal": {"is_causal": False},
    "flat_q": {"q_extend": nan(2, 4096)},
    "flat_k": {"k_extend": nan(2, 128)},
    "4d_v": {"v_extend": nan(1, 2, 2, 64)},
    "uneven_groups": {"q_extend": nan(2, 3, 64)},
    "no_kv_heads": dict.fromkeys(("k_extend", "v_extend", "k_buffer", "v_buffer"), nan(2, 0, 64)),
    "q_width": {"q_extend": nan(2, 4, 32)},
    "v_heads": {"v_extend": nan(2, 1, 64)},
    "cache_heads": {"k_buffer": nan(1, 1, 64)},
    "cache_width": {"v_buffer": nan(1, 2, 32)},
    "narrow_values": {"v_extend": nan(2, 2, 32), "v_buffer": nan(1, 2, 32), "o_extend": nan(2, 4, 32)},
    "no_requests": {"qo_indptr": ints([0])},
    "no_offsets": {"qo_indptr": ints([])},
    "ragged": {"max_len_extend": 3},
    **{f"length_{value}": {"max_len_extend": value} for value in (None, 0, -2, 2.0)},
}


@each_spec(VERIFY)
@pytest.mark.parametrize("name", DECLINED)
def test_verify_declines_without_an_error_and_writes_nothing(kernel, name):
    call = chain([0], [2, 4], **DECLINED[name])
    assert get_kernel(f"attention.{VERIFY}", "triton").can_use(**call)
    assert kernel(**call) is False
    assert call["o_extend"].isnan().all()


def paged(drafts, **options):
    """One request of 20 keys on the pages 2 and 0. Key `j` has the value 4 if `j < 18`, else 128."""
    call = case(MTP, requests=[(20, drafts)], descales=(1.0, 0.25))
    values = rows([4, 4, 128, 128] + [math.nan] * 28 + [4] * 16, 2, dtype=E4M3).view(3, 16, 2, 64)
    cache = {"k": (values.float() * 0).to(E4M3), "v": values, "block_table": ints([2, 0])[None]}
    return call | cache | {"q": rows([0] * drafts, 6)} | options


@each_spec(MTP)
@pytest.mark.parametrize("max_seqlen_k", [20, 1 << 20])
def test_drafts_are_the_last_keys_of_their_pages(kernel, max_seqlen_k):
    call = paged(3, max_seqlen_k=max_seqlen_k)
    with poisoned_allocations():
        assert kernel(**call) is call["out"]
    assert_levels(call["out"], [1, (18 + 32) / 19, (18 + 64) / 20])


@each_spec(MTP)
def test_the_fp8_cache_is_widened_and_q_is_not_rounded(kernel):
    q, k = rows([0], 6), rows([0] * 16, 2)
    q[..., 0], q[..., 1], k[0, :, 1], k[1, :, 0] = 1.0625, 1, 32, 32
    cache = {"k": k.to(E4M3)[None], "v": rows([0, 4] * 8, 2, dtype=E4M3)[None], "block_table": ints([0])[None]}
    call = paged(1, q=q, **cache, seqused_k=ints([2]), softmax_scale=1.0)
    call["k_descale"][0] = 0.5
    assert_levels(kernel(**call), [SIGMOID_1])


@each_spec(MTP)
def test_padding_requests_get_zeros(kernel):
    out = kernel(**case(MTP, requests=[(20, 2), (0, 4)]))
    assert out[:2].isfinite().all()
    assert_levels(out[2:], [0] * 4)


def quarter_turn(**parameters):
    """One request with two keys, at a position where every cosine is 0 and every sine 1."""
    call = case(ROPE, lengths=[2], **parameters)
    cos, sin = call["cos_sin_cache"][int(call["positions"])].chunk(2)
    cos[:], sin[:] = 0, 1
    return call, *call["kv_indices"][:2].tolist()


@each_spec(ROPE)
@pytest.mark.parametrize(("neox", "want"), [(True, [-3, -4, 1, 2, 5, 6]), (False, [-2, 1, -4, 3, 5, 6])])
def test_the_newest_keys_tail_is_rotated_and_its_end_passes_through(kernel, neox, want):
    call, _, newest = quarter_turn(rotary_dim=4, is_neox_style=neox)
    call["k_buffer"][newest, 0, 64:] = torch.arange(1, 33)
    kernel(**call)
    assert call["k_pe_tokens"][0, 0].tolist() == [*want, *range(7, 33)]


@each_spec(ROPE)
@pytest.mark.parametrize(("use_rope", "lead"), [(True, 1), (False, 3)])
def test_only_the_query_and_the_last_listed_key_turn(kernel, use_rope, lead):
    call, older, newest = quarter_turn(use_rope=use_rope, sm_scale=1.0)
    call["q"].zero_()[..., 64] = 1
    call["k_buffer"][[older, newest]] = rows([0, 1], dim=96)
    # The query (1, 0) becomes (0, 1) and the newest key (3, 5) becomes (-5, 3). The older key stays (0, 2).
    call["k_buffer"][[older, newest], 0, 64:66] = ints([[0, 2], [3, 5]], BF16)
    kernel(**call)
    assert_levels(call["o"], [1 / (1 + math.exp(-lead))])
    assert call["k_pe_tokens"].isnan().all() != use_rope


@each_spec(ROPE)
def test_each_kv_head_serves_its_own_group(kernel):
    call = case(ROPE, "odd_sizes")
    call["v_buffer"][:, 0], call["v_buffer"][:, 1] = 1, 2
    kernel(**call)
    assert_levels(call["o"], [[1] * 9 + [2] * 9] * 2)


def suffixes(lses, lengths, levels):
    """Every query lists the values 1 and 7, as far as its length goes. `levels` are those of the prefix."""
    return case(SUFFIX, lengths=lengths) | {
        "q": rows([0] * len(lses), 4),
        "k_cache": rows([math.nan, 0, 0], 2),
        "v_cache": rows([math.nan, 7, 1], 2),
        "suffix_page_table": ints([[2, 1, -1]] * len(lses)),
        "prefix": rows(levels, 4),
        "prefix_lse": ints([lses] * 4, torch.float32),
    }


@each_spec(SUFFIX)
def test_the_prefix_weighs_as_much_as_its_natural_log_lse(kernel):
    call = suffixes([math.log(3), math.log(2), 1e4, -1e4, -1e4], [1, 2, 2, 2, 0], [5, 0, 9, 9, 9])
    assert kernel(**call) is call["prefix"]
    assert_levels(call["prefix"], [4, 2, 9, 4, 9])


@each_spec(SUFFIX)
@pytest.mark.parametrize("lse", [-math.inf, math.inf])
def test_an_empty_prefix_is_ignored_and_two_empty_sides_give_zero(kernel, lse):
    assert_levels(kernel(**suffixes([lse] * 2, [2, 0], [math.nan] * 2)), [4, 0])


@each_spec(SUFFIX)
def test_no_suffix_keeps_the_rows_bits(kernel):
    call = case(SUFFIX, lengths=[0] * 3)
    before = call["prefix"].clone()
    assert torch.equal(kernel(**call | {"k_cache": nan(0, 2, 64), "v_cache": nan(0, 2, 64)}), before)


@each_spec(SUFFIX)
def test_a_table_without_columns_changes_nothing(kernel):
    call = suffixes([-math.inf], [0], [3]) | {"suffix_page_table": ints([[]])}
    assert_levels(kernel(**call), [3])


@each_spec(QSA)
def test_a_packed_request_sees_its_own_range_from_its_own_row(kernel):
    call = case(QSA, lengths=[2, 0, 3], q_rows=[1, 2, 0]) | {"cu_seqlens_k": ints([1, 3, 3, 6])}
    values = rows([math.nan, 1, 3, 4, 5, 9, math.nan, math.nan], dim=256)
    assert_levels(kernel(**call | {"q": rows([0] * 3, 12, 256), "k": values * 0, "v": values}), [6, 2, 0])
