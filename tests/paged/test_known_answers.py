"""The ways in which attention kernels go wrong, each with an answer worked out by hand, on every spec of both ops."""

import math

import pytest
import torch

from kernelcat import KernelBackend
from kernelcat.ops.paged.quantised import encode
from tests.attention.calls import assert_levels, nan, offsets, rows
from tests.paged.calls import call_for, each_spec_of_both, paged_call
from tests.support import DEVICE, capture, each_spec, ints

DIM, HEADS = 128, 4
E4M3 = torch.float8_e4m3fn


def queries(levels):
    return rows(levels, HEADS, DIM)


def keys(levels, dtype=torch.bfloat16):
    return rows(levels, 1, DIM, dtype)


def call_of(kernel, values, requests=None, q=None, k=None, dtype=torch.bfloat16):
    """With q and K left at 0 all scores tie, so a query's output is the mean of the `values` that it sees."""
    requests = requests or [(len(values), 1)]
    q = queries([0] * sum(new for _, new in requests)) if q is None else q
    k = keys([0] * len(values), dtype) if k is None else k
    return call_for(kernel.spec, q, k, keys(values, dtype), requests)


def per_head(value):
    return torch.full((HEADS,), value, device=DEVICE)


def assert_lse(kernel, lse, levels):
    assert lse.dtype == torch.float32
    assert_levels(lse, levels, 2**-8 * (kernel.spec.backend is KernelBackend.CUDA))


@each_spec_of_both
def test_a_query_without_keys_gets_zero_and_an_lse_of_minus_infinity(kernel):
    out, lse = kernel(**call_of(kernel, [5, 5, 5], [(0, 1), (3, 1)]), return_lse=True)
    assert_levels(out, [0, 5])
    assert_lse(kernel, lse, [-math.inf, math.log(3)])


@each_spec_of_both
def test_so_does_a_query_before_the_first_key(kernel):
    out, lse = kernel(**call_of(kernel, [1, 3], [(2, 4)]), return_lse=True)
    assert_levels(out, [0, 0, 1, 2])
    assert_lse(kernel, lse, [-math.inf, -math.inf, 0, math.log(2)])


@each_spec_of_both
@pytest.mark.parametrize("option", ["custom_mask", "relative_bias"])
def test_so_does_a_query_whose_keys_are_all_hidden(kernel, option):
    seen = torch.tensor([[[[False] * 3, [True, False, True]]]], device=DEVICE)
    table = seen if option == "custom_mask" else seen.float().log()
    out, lse = kernel(**call_of(kernel, [1, 9, 3], [(3, 2)]), return_lse=True, **{option: table})
    assert_levels(out, [0, 2])
    assert_lse(kernel, lse, [-math.inf, math.log(2)])


@each_spec_of_both
@pytest.mark.parametrize("repeats", [1, 400])
def test_a_sink_counts_once_however_the_keys_are_split(kernel, repeats):
    assert_levels(kernel(**call_of(kernel, [1, 2, 3] * repeats), sinks=per_head(math.log(repeats))), [1.5])


@each_spec_of_both
def test_a_sink_joins_the_lse_and_the_running_maximum(kernel):
    call = call_of(kernel, [1, 2, 3], [(3, 1), (0, 1)])
    assert_lse(kernel, kernel(**call, sinks=per_head(0.0), return_lse=True)[1], [math.log(4), 0])
    out, lse = kernel(**call, sinks=per_head(500.0), return_lse=True)
    assert_levels(out, [0, 0])
    assert_lse(kernel, lse, [500, 500])


@each_spec_of_both
@pytest.mark.parametrize("new", [1, 2])
@pytest.mark.parametrize(("window", "want"), [(-1, [2, 2.5]), (2, [3, 4]), (0, [4, 5]), (2**31 - 1, [2, 2.5])])
def test_a_window_of_w_shows_w_earlier_keys_and_is_anchored_bottom_right(kernel, new, window, want):
    assert_levels(kernel(**call_of(kernel, range(6), [(6, new)]), window_left=window), want[-new:])


@each_spec_of_both
def test_a_draft_tree_is_windowed_by_depth(kernel):
    """The root has two children, and the second has a child."""
    tree = {"position_offsets": ints([0, 1, 1, 2]), "tree_mask": ints([[0b1], [0b11], [0b101], [0b1101]])}
    assert_levels(kernel(**call_of(kernel, [0, 3, 6, 9, 12, 18], [(6, 4)]), window_left=2, **tree), [3, 6, 7, 12])


@each_spec_of_both
def test_the_logit_cap_applies(kernel):
    call = call_of(kernel, [0, 1], q=queries([1]), k=keys([0, 100]))
    assert_levels(kernel(**call, sm_scale=1 / DIM, logit_cap=1.0), [0.7311])


@each_spec_of_both
@pytest.mark.parametrize(("sm_scale", "want"), [(0.0, 0.5), (-1 / DIM, 0.2689), (1 / DIM, 0.7311)])
def test_any_scale_is_taken_at_its_word(kernel, sm_scale, want):
    assert_levels(kernel(**call_of(kernel, [0, 1], q=queries([1]), k=keys([0, 1])), sm_scale=sm_scale), [want])


@each_spec_of_both
def test_hugely_negative_scores_still_beat_the_mask(kernel):
    assert_levels(kernel(**call_of(kernel, [1, 3], q=queries([64]), k=keys([-64, -64]))), [2])


@each_spec_of_both
def test_nan_in_unused_slots_stays_there(kernel):
    assert_levels(kernel(**call_of(kernel, [1, 2, 6] + [4] * 17, [(3, 1), (17, 1)])), [3, 4])


@each_spec("paged_attention")
def test_pages_that_have_left_the_window_may_be_freed(kernel):
    call = paged_call(queries([0]), keys([0] * 200), keys([math.nan] * 176 + [2] * 24), [(200, 1)])
    call["block_tables"][0, :10] = ints([-1, 2**30] * 5)
    assert_levels(kernel(**call, window_left=20), [2])


@each_spec_of_both
def test_the_padding_rows_of_a_graph_are_written_as_zeros(kernel):
    q, out = queries([0, 0, 0, 0, math.nan]), nan(5, HEADS, DIM)
    assert kernel(**call_of(kernel, [1, 2, 3, 4, 6], [(3, 1), (2, 1), (0, 1), (0, 1)], q), out=out) is out
    assert_levels(out, [2, 5, 0, 0, 0])


@each_spec_of_both
@pytest.mark.parametrize("spare", [0, 2])
def test_a_step_without_tokens_gives_only_padding(kernel, spare):
    out = kernel(**call_of(kernel, [1, 2], [(2, 0)], queries([math.nan] * spare)))
    assert torch.equal(out, queries([0] * spare))


@each_spec_of_both
def test_cache_scales_apply_to_their_own_part(kernel):
    call = call_of(kernel, [0, 4], q=queries([1]), k=keys([0, 2], E4M3), dtype=E4M3)
    assert_levels(kernel(**call, sm_scale=1 / DIM, k_scale=0.5, v_scale=torch.tensor(0.25, device=DEVICE)), [0.7311])


@each_spec_of_both
def test_an_fp8_cache_is_widened_and_the_queries_keep_their_precision(kernel):
    q, k = queries([0]), keys([0, 0])
    q[..., 0], q[..., 1], k[0, :, 1], k[1, :, 0] = 1.0625, 1, 16, 16
    assert_levels(kernel(**call_of(kernel, [0, 1], q=q, k=k.to(E4M3), dtype=E4M3), sm_scale=1.0), [0.7311])


@each_spec_of_both
def test_metadata_that_changes_in_place_is_read_afresh(kernel):
    call = call_of(kernel, [1, 2, 3, 4, 5, 9], [(3, 1), (3, 1)])
    assert_levels(kernel(**call), [2, 6])
    if "seq_lens" in call:
        call["seq_lens"].copy_(ints([1, 2]))
        call["block_tables"].copy_(call["block_tables"].flip(0))
    else:
        call["cu_seqlens_k"].copy_(offsets([2, 3]))
    assert_levels(kernel(**call), [4, 1.5] if "seq_lens" in call else [1.5, 4])


@pytest.mark.gpu
@each_spec("paged_attention")
def test_a_captured_decode_follows_new_lengths_and_owners(kernel):
    if not kernel.spec.graph_safe:
        pytest.skip("declines under capture, which the generated suite checks")
    call = call_of(kernel, [1] * 300 + [3] * 300 + [7], [(600, 1), (1, 1)])
    graph, out = capture(kernel, **call)
    for lengths, new, want in (([600, 1], [1, 1], [2, 7]), ([400, 0], [1, 1], [1.5, 0]), ([5, 1], [0, 1], [7, 0])):
        call["seq_lens"].copy_(ints(lengths))
        call["cu_seqlens_q"].copy_(offsets(new))
        graph.replay()
        assert_levels(out, want)


@each_spec_of_both
@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2, torch.uint8])
def test_a_quantised_output_saturates_and_rounds_to_nearest_even(kernel, dtype):
    """With one key the output is its value exactly, and the values here include ties and overflows."""
    v = (torch.arange(DIM, device=DEVICE) % 16 - 9.0) * 2.0 ** (torch.arange(DIM, device=DEVICE) // 16 * 3 - 9)
    v = v.to(torch.bfloat16)[None, None]
    want, want_scales = encode(v.expand(1, HEADS, DIM), dtype, 0.25)
    scales = {} if want_scales is None else {"out_block_scales": torch.empty_like(want_scales)}
    out = kernel(
        **call_for(kernel.spec, queries([0]), keys([0]), v, [(1, 1)]), out_dtype=dtype, out_scale=0.25, **scales
    )
    assert torch.equal(out.view(torch.uint8), want.view(torch.uint8))
    assert all(torch.equal(got.float(), want_scales.float()) for got in scales.values())
