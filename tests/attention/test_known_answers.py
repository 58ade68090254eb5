"""Answers worked out from the formulas. They pin the references, and hold every kernel to the same values."""

import math

import numpy
import pytest
import torch

from kernelcat.ops import relative_bias
from kernelcat.verification.verify import lse_slack
from tests.attention.calls import assert_levels, decode_call, extend_call, nan, rows
from tests.support import DEVICE, each_spec, ints

E4M3 = torch.float8_e4m3fn
SIGMOID_1 = 1 / (1 + math.exp(-1))
each_decode, each_extend = each_spec("decode_attention_fwd"), each_spec("extend_attention_fwd")


def lse_of(call):
    return call["attn_lse"].logsumexp(-1)


def keys_scoring(scores):
    """With a query of ones and the scale 1/64, a key at level `s` scores `s`."""
    return {"q": rows([1]), "k_buffer": rows(scores), "sm_scale": 1 / 64}


@each_decode
def test_decode_gives_a_natural_log_lse(kernel):
    kernel(**(call := decode_call([1, 5, 5, 5], [1, 3])))
    assert_levels(call["o"], [1, 5])
    assert_levels(lse_of(call), [0, math.log(3)])


@each_spec("merge_state_triton")
def test_merge_takes_natural_logs_and_ignores_empty_sides(kernel):
    def lses(*values):
        return torch.tensor(values, device=DEVICE)[:, None]

    inf = math.inf
    out, lse = kernel(
        rows([1, 0, math.nan, math.nan, 2]),
        lses(0, -inf, -inf, inf, 1e4),
        rows([5, 0, 7, 7, 9]),
        lses(math.log(3), -inf, 0.5, 0.5, -1e4),
    )
    assert_levels(out, [4, 0, 7, 7, 2])
    assert_levels(lse, [math.log(4), -inf, 0.5, 0.5, 1e4])


@each_decode
@pytest.mark.parametrize("splits", [1, 8])
def test_a_sink_counts_once_and_stays_out_of_decodes_lse(kernel, splits):
    values = [1, 2, 3] + [2] * 1000
    sinks = torch.zeros(1, device=DEVICE)
    kernel(**(call := decode_call(values, [3, 0], sinks=sinks, max_kv_splits=splits)))
    assert_levels(call["o"], [1.5, 0])
    assert_levels(lse_of(call), [math.log(3), -math.inf])
    # Long enough to be split between programs; the sink weighs as much as all the keys.
    kernel(**(call := decode_call(values, sinks=sinks + math.log(1003), max_kv_splits=splits)))
    assert_levels(call["o"], [1])


@each_extend
def test_a_sink_joins_extends_lse(kernel):
    kernel(**(call := extend_call([1, 2], [3], sinks=torch.zeros(1, device=DEVICE))))
    assert_levels(call["o_extend"], [1.5])
    assert_levels(call["lse_extend"], [math.log(4)])


@each_extend
@pytest.mark.parametrize("sink", [None, 0.75, 200.0])
def test_a_query_without_keys_gives_zero(kernel, sink):
    sinks = None if sink is None else torch.full((1,), sink, device=DEVICE)
    kernel(**(call := extend_call([], [3], skip_extend=True, sinks=sinks)))
    assert_levels(call["o_extend"], [0])
    assert_levels(call["lse_extend"], [-math.inf if sink is None else sink])


@each_extend
@pytest.mark.parametrize(("window", "want"), [(2, [3, 4]), (1, [3.5, 4.5]), (0, [2, 2.5]), (-1, [2, 2.5])])
def test_causality_anchors_bottom_right_and_a_window_shows_one_more_key(kernel, window, want):
    kernel(**(call := extend_call([0, 1, 2, 3], [4, 5], sliding_window_size=window)))
    assert_levels(call["o_extend"], want)


@each_extend
def test_numpy_scalars_mean_what_python_ones_do(kernel):
    for skip, want in ((numpy.False_, [2, 2.5]), (numpy.True_, [4, 4.5])):
        kernel(**(call := extend_call([0, 1, 2, 3], [4, 5], sliding_window_size=numpy.uint32(8), skip_prefix=skip)))
        assert_levels(call["o_extend"], want)


@each_extend
def test_a_scale_too_small_for_float32_gives_equal_weights(kernel):
    kernel(**(call := extend_call([0, 1, 2, 3], [4, 5], sm_scale=1e-46)))
    assert_levels(call["o_extend"], [2, 2.5])


@each_decode
def test_an_infinite_sink_takes_all_the_weight(kernel):
    kernel(**(call := decode_call([1, 2, 3], sinks=torch.full((1,), math.inf, device=DEVICE))))
    assert_levels(call["o"], [0])


@each_extend
def test_keys_outside_the_window_are_never_read(kernel):
    kernel(**(call := extend_call([math.nan] * 200 + [1, 2], [6], sliding_window_size=2)))
    assert_levels(call["o_extend"], [3])


@each_extend
def test_a_mask_alone_decides_even_far_above_the_diagonal(kernel):
    count = 140
    mask = torch.eye(count, dtype=torch.bool, device=DEVICE).flip(1).flatten()
    kernel(**(call := extend_call([], range(count), custom_mask=mask, mask_indptr=ints([0, count**2]))))
    assert_levels(call["o_extend"], range(count - 1, -1, -1))


@each_extend
@pytest.mark.parametrize(("open_prefix", "want"), [(True, [3, 14 / 3]), (False, [3, 8])])
def test_mask_columns_are_shifted_by_the_window_offset(kernel, open_prefix, want):
    # One column for an unlisted key, two for the prefix, two for the new tokens.
    mask = ints([1, 0, 1, 0, 0, 1, 0, 0, 0, 1], torch.uint8)
    options = {"sliding_window_size": 9, "window_kv_offsets": ints([1]), "skip_prefix_custom_mask": open_prefix}
    kernel(**(call := extend_call([3, 3], [50, 8], custom_mask=mask, mask_indptr=ints([0, 10]), **options)))
    assert_levels(call["o_extend"], want)


@each_extend
@pytest.mark.parametrize(("skip", "want", "counts"), [("skip_prefix", [8, 9], [1, 2]), ("skip_extend", [2, 2], [3, 3])])
def test_skipping_hides_one_side(kernel, skip, want, counts):
    kernel(**(call := extend_call([1, 2, 3], [8, 10], **{skip: True})))
    assert_levels(call["o_extend"], want)
    assert_levels(call["lse_extend"], [math.log(count) for count in counts])


@each_decode
@pytest.mark.parametrize(("cap", "top"), [(1.0, 100), (1e4, 1)])
def test_the_logit_cap_is_applied_and_a_large_one_costs_no_precision(kernel, cap, top):
    kernel(**(call := decode_call([0, 1], **keys_scoring([0, top]), logit_cap=cap)))
    assert_levels(call["o"], [SIGMOID_1])
    assert_levels(lse_of(call), [math.log(1 + math.e)], lse_slack(kernel.spec, call))


@each_decode
@pytest.mark.parametrize(("length", "score"), [(2, 2), (4, 1), (100, 1)])
def test_the_temperature_starts_past_its_length(kernel, length, score):
    """The query is at position 4, and ln 4 / ln 2 is 2."""
    kernel(**(call := decode_call([0, 0, 0, 0, 1], **keys_scoring([0, 0, 0, 0, 1]), xai_temperature_len=length)))
    assert_levels(call["o"], [math.exp(score) / (4 + math.exp(score))])


@each_extend
def test_the_relative_bias_goes_by_distance(kernel):
    aux = torch.tensor([[[0, math.log(2)]], [[math.log(5), 0]]], device=DEVICE)
    kernel(**(call := extend_call([4], [8, 16], score_mod=relative_bias, aux_tensors=[aux])))
    assert_levels(call["o_extend"], [(2 * 4 + 8) / 3, (4 + 8 + 5 * 16) / 7])


@each_decode
def test_hugely_negative_scores_are_not_taken_for_hidden_ones(kernel):
    kernel(**(call := decode_call([1, 3], q=rows([64]), k_buffer=rows([-64, -64]))))
    assert_levels(call["o"], [2])


@each_decode
def test_unlisted_slots_may_hold_nan(kernel):
    k, v, slots = nan(12, 1, 64), nan(12, 1, 64), [5, 9, 2]
    k[slots], v[slots] = 0, rows([1, 2, 6])
    kernel(**(call := decode_call(v, [3], k_buffer=k, kv_indices=ints(slots))))
    assert_levels(call["o"], [3])


@each_decode
def test_padding_requests_are_written_as_zeros(kernel):
    kernel(**(call := decode_call([1, 2, 6, 4, 8], [3, 2, 0, 0])))
    assert_levels(call["o"], [3, 6, 0, 0])


@each_extend
def test_scales_apply_to_cached_values_only(kernel):
    kernel(**(call := extend_call([4], [3], kv_dtype=E4M3, dim=128, v_scale=0.25)))
    assert_levels(call["o_extend"], [2])


@each_decode
@pytest.mark.parametrize("size", [1.0, 2.0**40, 2.0**-40])
def test_queries_keep_their_precision_and_range_on_an_fp8_cache(kernel, size):
    q, k = rows([0], dim=128), rows([0, 0], dim=128)
    q[0, 0, 0], q[0, 0, 1], k[0, 0, 1], k[1, 0, 0] = 1.0625 * size, size, 16, 16
    kernel(**(call := decode_call(rows([0, 1], dim=128, dtype=E4M3), q=q, k_buffer=k.to(E4M3), sm_scale=1 / size)))
    assert_levels(call["o"], [SIGMOID_1])


@each_decode
@pytest.mark.parametrize(("dim", "v_dim"), [(96, 96), (80, 80), (192, 128), (576, 512), (512, 512)])
def test_each_head_reads_its_own_group(kernel, dim, v_dim):
    v = rows(range(4), dim=v_dim).transpose(0, 1).repeat(3, 1, 1)
    kernel(**(call := decode_call(v, q=rows([0], 28, dim))))
    assert_levels(call["o"], [[head // 7 for head in range(28)]])


@each_extend
@pytest.mark.parametrize("pool_dtype", [torch.bfloat16, E4M3])
def test_mla_prefill_without_a_prefix_leaves_the_latent_pool_unread(kernel, pool_dtype):
    pool, zeros = nan(8, 1, 576).to(pool_dtype), rows([0, 0, 0], 2, 192)
    expanded = {"q_extend": zeros, "k_extend": zeros, "v_extend": rows([2, 4, 9], 2, 128), "o_extend": nan(3, 2, 128)}
    call = extend_call([], [0, 0, 0], **expanded, k_buffer=pool, v_buffer=pool[..., :512], lse_extend=None)
    kernel(**call)
    assert_levels(call["o_extend"], [2, 3, 5])


@each_decode
def test_decode_uses_the_first_heads_of_scratch_that_has_more(kernel):
    scratch = {"attn_logits": nan(2, 3, 1, 64, dtype=torch.float32), "attn_lse": nan(2, 3, 1, dtype=torch.float32)}
    kernel(**(call := decode_call([1, 5, 5, 5], [1, 3], **scratch)))
    assert_levels(call["o"], [1, 5])
    assert_levels(call["attn_lse"][:, 0], [0, math.log(3)])
    assert call["attn_lse"][:, 1:].isnan().all()


@each_decode
def test_fp16_queries_keep_their_precision_and_a_bf16_cache_its_range(kernel):
    # The query has too many bits for bf16, and the first key and value are too large for fp16. The first key scores
    # 1 + 2^-10, and the second 0.
    q, out = rows([(1 + 2**-10) / 1024], dtype=torch.float16), nan(1, 1, 64, dtype=torch.float32)
    kernel(**(call := decode_call([2**17, 2**17], q=q, k_buffer=rows([2**17, 0]), o=out, sm_scale=2**-13)))
    assert_levels(lse_of(call), [math.log(1 + math.exp(1 + 2**-10))])
    assert_levels(out / 2**17, [1], slack=2**-9)  # the softmax weights are rounded to bf16


@each_extend
def test_fp16_tokens_extend_a_bf16_cache(kernel):
    call = extend_call([1, 3], [8, 4])
    call |= {name: call[name].half() for name in ("q_extend", "k_extend", "v_extend", "o_extend")}
    kernel(**call)
    assert_levels(call["o_extend"], [4, 4])
