"""Mamba-2 under extreme decays, and it and the ops around it at the sizes of real models."""

import pytest
import torch

from tests.far_memory import wait_for_memory
from tests.linear.test_serving import Allocations, launcher, plan  # noqa: F401
from tests.recurrent.test_batches import assert_matches
from tests.support import case


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_slow_decays_stay_precise_behind_tokens_that_wipe_the_state(dtype):
    def make():
        call = case("mamba2", "dt_bias", new=(60,), saves=(50,), dtype=dtype)
        call["A_log"].fill_(4.0)
        call["dt"].fill_(-5.0)[:30] = 3000.0
        call["x"][:30] /= 1e5
        return call

    assert_matches("mamba2", make)


def test_a_decay_rate_beyond_fp32_forgets_each_earlier_token():
    def make():
        call = case("mamba2", "dt_bias", new=(60,), saves=(50,), dtype=torch.bfloat16)
        call["A_log"].fill_(100.0)
        return call

    assert_matches("mamba2", make)


@pytest.mark.parametrize("state_dim", [32, 256])
def test_outputs_stay_precise_where_b_and_c_nearly_cancel(state_dim):
    """Only the first token adds to the state, and the two halves of its product with each C are nearly opposite."""

    def make():
        call = case("mamba2", "dt_bias", new=(12,), fresh=(0,), saves=(1,), dtype=torch.bfloat16, state_dim=state_dim)
        half = state_dim // 2
        call["B"][..., half:] = -1.01 * call["B"][..., :half]
        call["C"][..., half:] = call["C"][..., :half]
        call["x"][1:] = 0
        call["D"].zero_()
        return call

    assert_matches("mamba2", make)


def test_the_scratch_does_not_grow_with_a_prompt(plan):  # noqa: F811
    def scratch(tokens):
        call = case("mamba2", "nemotron_nano_prefill", "meta", heads=2, groups=1, new=(tokens,), out=True)
        with Allocations() as allocations:
            plan("mamba2", call)
        return allocations.total

    assert 0 < scratch(81920) <= scratch(8192)


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize(
    ("op", "name", "sizes"),
    [
        ("mamba2", "nemotron_super_mixed", {}),
        # One program on each SM, with the deeper pipeline.
        ("mamba2", "nemotron_super_prefill", {"new": (1500,)}),
        # In segments.
        ("mamba2", "nemotron_nano_prefill", {"new": (1, 2000, 100), "saves": (0, 777, 64)}),
        ("mamba2", "nemotron_h_56b_prefill", {"new": (300, 1)}),
        ("mamba2", "nemotron_super_decode_bf16_state", {"new": (1,) * 15 + (100,)}),
        ("mamba2", "nemotron_super_verify", {"new": (4,) * 4, "parents": (-1, 0, 0, 1)}),
        ("causal_conv1d", "nemotron_mixed", {}),
        ("causal_conv1d", "qwen3_next_verify", {}),
        ("gated_rms_norm", "nemotron_prefill", {"shape": (500, 8, 1024)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_sizes_of_real_models(op, name, sizes):
    wait_for_memory()
    assert_matches(op, lambda: case(op, name, **sizes))
