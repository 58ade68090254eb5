"""A hook picks the keys, or replaces the attention step."""

import pytest
import torch

from tests.layers.serving import DEVICE, assert_same, formula, latent, prompts, serve, standard


def listed(call):
    """Key 0, the token's own, the one before, and the one after, among fillers."""
    own = call.step.positions
    return call.run_on(torch.stack([own + 1, own, -torch.ones_like(own), torch.where(own > 1, 0, -5), own - 1], 1))


def picked(p, j):
    return (j == 0) | (j == p) | (j == p - 1)


def test_a_list_of_keys_for_each_token():
    layer, weights = standard(hook=listed)
    want = formula(weights, prompts(), bias=picked)
    assert_same(serve(layer, prompts(), padding=2), want)
    starts = torch.tensor([0, 14, 22, 25], device=DEVICE)
    assert_same(layer(torch.cat(prompts()), cu_seqlens=starts, max_seqlen=14), want)


@pytest.mark.parametrize("cache", [{}, {"dtype": torch.uint8, "k_scale": 0.5}], ids=["plain", "nvfp4"])
def test_a_list_of_latent_rows_equals_the_same_window(cache):
    want = serve(latent(window_left=1, sink_tokens=1)[0], prompts(), cache=cache)
    assert_same(serve(latent(hook=listed)[0], prompts(), cache=cache), want)


def test_a_hook_adds_options():
    layer, weights = standard(hook=lambda call: call.run(block_sparse=(2, 1, 3, 0)))
    want = formula(weights, prompts(), bias=lambda p, j: (j <= p) & ((j // 2 == p // 2) | (j // 2 % 3 == 2)))
    assert_same(serve(layer, prompts()), want)


def test_a_hook_replaces_the_step_and_still_gets_the_gate():
    def own_values(call):
        return call.v.flatten(0, 1)[call.step.slots].repeat_interleave(4, 1)

    layer, weights = standard(hook=own_values, output_gate=True)
    assert_same(serve(layer, prompts()), formula(weights, prompts(), bias=lambda p, j: j == p, gate=True))


@pytest.mark.parametrize(
    ("arguments", "cache", "message"),
    [
        ({"hook": listed, "window_left": 3}, {}, "window_left: cannot be honoured on a list"),
        ({"hook": listed}, {"kv_layout": "HND"}, "an NHD cache"),
        ({"hook": lambda call: call.run_on(call.step.positions)}, {}, "keys: expected integers"),
        ({"hook": lambda call: None}, {}, "hook: expected it to return a tensor"),
        ({"hook": lambda call: call.run().transpose(1, 2)}, {}, "hook: expected it to return an output of"),
    ],
)
def test_what_a_hook_cannot_have_is_refused(arguments, cache, message):
    with pytest.raises((ValueError, TypeError), match=message):
        serve(standard(**arguments)[0], prompts(), cache=cache)
