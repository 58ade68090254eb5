"""`window_right` and `key_bounds`, on every spec of both ops, with answers worked out by hand."""

import math

import pytest
import torch

from tests.attention.calls import assert_levels
from tests.paged.calls import call_for, each_spec_of_both, paged_call
from tests.paged.test_known_answers import assert_lse, call_of, keys, queries
from tests.support import DEVICE, capture, each_spec, ints


@each_spec_of_both
@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({"window_right": 0}, [1, 1.5, 2, 2.5]),
        ({"window_right": 1}, [1.5, 2, 2.5, 2.5]),
        ({"window_right": 1, "window_left": 1}, [2, 3, 4, 4.5]),
        ({"window_right": 2**31 - 1}, [2.5] * 4),
        ({"window_right": 2**30 - 1}, [2.5] * 4),
        ({"window_right": 2, "causal": True}, [1, 1.5, 2, 2.5]),
    ],
)
def test_a_right_window_of_w_shows_w_later_keys_and_only_narrows(kernel, options, want):
    assert_levels(kernel(**call_of(kernel, range(6), [(6, 4)]), **{"causal": False} | options), want)


@each_spec_of_both
def test_a_right_window_reaches_the_first_key_from_before_it(kernel):
    assert_levels(kernel(**call_of(kernel, [1, 3], [(2, 4)]), causal=False, window_right=1), [0, 1, 2, 2])


@each_spec_of_both
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_bounds_hold_their_start_and_not_their_end(kernel, dtype):
    most = torch.iinfo(dtype).max
    bounds = ints([(1, 3), (4, 4), (5, 2), (-most, 2), (3, most), (0, 1)], dtype)
    call = call_of(kernel, [*range(6), 9], [(6, 5), (1, 1)])
    out, lse = kernel(**call, causal=False, key_bounds=bounds, return_lse=True)
    assert_levels(out, [1.5, 0, 0, 0.5, 4, 9])
    assert_lse(kernel, lse, [math.log(2), -math.inf, -math.inf, math.log(2), math.log(3), 0])


@each_spec_of_both
def test_bounds_only_narrow(kernel):
    call = call_of(kernel, range(6), [(6, 3)])
    assert_levels(kernel(**call, window_left=2, key_bounds=ints([(0, 6), (3, 6), (0, 5)])), [2, 3.5, 3.5])


@each_spec_of_both
def test_bounds_give_an_image_span_within_causal_text(kernel):
    bounds = ints([(0, 1), (0, 4), (0, 4), (0, 4), (0, 5)])
    assert_levels(kernel(**call_of(kernel, range(5), [(5, 5)]), causal=False, key_bounds=bounds), [0, 1.5, 1.5, 1.5, 2])


@each_spec_of_both
@pytest.mark.parametrize("new", [1, 3, 200])
def test_keys_outside_all_bounds_may_hold_nan(kernel, new):
    levels = [math.nan] * 133 + [2] * 270 + [math.nan] * 150
    call = call_for(kernel.spec, queries([0] * new), keys(levels), keys(levels), [(len(levels), new)])
    if "block_tables" in call:
        call["block_tables"][0, :8], call["block_tables"][0, 26:] = -1, 2**30
    bounds = ints([(133 + i, 403 - i % 7) for i in range(new)])
    assert_levels(kernel(**call, causal=False, key_bounds=bounds), [2] * new)


@each_spec_of_both
def test_keys_between_the_bounds_may_hold_nan(kernel):
    levels = [2] * 133 + [math.nan] * 270 + [4] * 150
    call = call_for(kernel.spec, queries([0] * 200), keys(levels), keys(levels), [(len(levels), 200)])
    bounds = ints([(403, 553) if i % 3 else (0, 133) for i in range(200)])
    assert_levels(kernel(**call, causal=False, key_bounds=bounds), [4 if i % 3 else 2 for i in range(200)])


@each_spec_of_both
def test_alibi_penalises_distance_on_both_sides(kernel):
    slopes = torch.ones(4, device=DEVICE)
    assert_levels(kernel(**call_of(kernel, range(9), [(9, 9)]), causal=False, alibi_slopes=slopes)[4:5], [4])


@pytest.mark.gpu
@each_spec("paged_attention")
def test_a_graph_follows_new_bounds(kernel):
    if not kernel.spec.graph_safe:
        pytest.skip("cannot be captured")
    bounds = ints([(0, 300)] * 150)
    call = paged_call(queries([0] * 150), keys([0] * 300), keys([1] * 150 + [3] * 150), [(300, 150)])
    graph, out = capture(kernel, **call, causal=False, key_bounds=bounds)
    bounds[:70, 0], bounds[100:, 1] = 150, 150
    graph.replay()
    assert_levels(out, [3] * 70 + [2] * 30 + [1] * 50)
