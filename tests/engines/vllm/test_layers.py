"""Each option of a layer, and each form of its cache, against attention that is written out in full."""

import pytest
import torch

LAYOUTS = "LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"
# The second request's first image began in an earlier step, and its last is longer than the window.
SPANS = {1: [(28, 33), (36, 48)], 2: [(2, 6), (7, 7), (10, 22)]}
CASES = {
    **{f"{layout}-{size}": {"layout": layout, "block_size": size} for layout in LAYOUTS for size in (1, 16, 24)},
    "window-sinks-cap": {"window": 8, "sinks": True, "cap": 3.0},
    "sinks-after-a-merge": {"sinks": True, "merged": True},
    "local-chunks": {"chunk": 16},
    "alibi": {"alibi": True},
    "narrower-values": {"value_size": 32},
    "fp8-scales-by-head": {"cache": "fp8"},
    "e5m2": {"cache": "fp8_e5m2", "layout": "BHLNC"},
    "shared-fp8-cache": {"cache": "fp8", "shared": True},
    "fp8-output": {"output": "fp8"},
    "nvfp4-output": {"output": "nvfp4"},
    "not-causal": {"causal": False, "alibi": True},
    "two-sided-window": {"causal": False, "window": 8},
    "causal-by-request": {"causal": [True, False, True]},
    "causal-by-request-in-a-window": {"causal": [False, True, False], "window": 8},
    "images": {"spans": SPANS},
    "images-beyond-the-window": {"spans": SPANS, "window": 8},
    "images-within-the-window": {"spans": SPANS, "window": 8, "clamped": True},
    "images-in-other-layers": {"spans": SPANS, "window": 8, "layer_has_spans": False},
    "images-and-causal-by-request": {"spans": SPANS, "window": 8, "causal": [True, False, True]},
}
# Half a step of the format, at the top of its range. NVFP4's block scales are rounded too.
ROUNDING = {"fp8-output": 1 / 16, "nvfp4-output": 1 / 6 * (1 + 1 / 16)}


@pytest.fixture(scope="module")
def errors(in_vllm):
    return in_vllm.call("tests.engines.vllm.layers:errors", CASES)


@pytest.mark.parametrize("case", CASES)
def test_a_layer_attends_as_its_options_say(errors, case):
    assert errors[case] <= ROUNDING.get(case, 1e-5)


def test_vllms_batch_invariant_mode_gives_a_request_the_same_bits_in_any_schedule(in_vllm):
    invariant = {"VLLM_BATCH_INVARIANT": "1"}
    alone, cut, expected, specs = in_vllm.call("tests.engines.vllm.layers:in_two_schedules", environment=invariant)
    assert specs == {"triton/unsplit"}
    assert torch.equal(alone, cut)
    torch.testing.assert_close(alone, expected, atol=1e-4, rtol=0)


def test_a_row_that_one_rank_spoils_stays_nan_after_the_merge(in_vllm):
    spoiled, sound = in_vllm.call("tests.engines.vllm.layers:merged_with_a_spoiled_row")
    assert spoiled.isnan() and sound == 2
