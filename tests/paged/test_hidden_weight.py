"""Keys whose weight is 0 or nearly so: hidden ones must count for nothing, and many faint ones for what they are."""

import math

import pytest
import torch

from tests.paged.calls import call_for, each_spec_of_both
from tests.support import DEVICE, case, each_spec, ints


def operands(keys, queries, dtype=torch.bfloat16):
    """q = k = 0, so a query's result is the mean of the values that it sees. Value j is j."""
    q, k = (torch.zeros(rows, 1, 64, device=DEVICE, dtype=dtype) for rows in (queries, keys))
    return q, k, torch.arange(keys, device=DEVICE).to(dtype)[:, None, None].repeat(1, 1, 64)


HIDING_KEY_2 = {
    "custom_mask": lambda: {"custom_mask": (torch.arange(6, device=DEVICE) != 2).expand(1, 1, 6, 6)},
    "tree_mask": lambda: {"tree_mask": ints([[0b111011]] * 6)},
}


@each_spec_of_both
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("mask", HIDING_KEY_2)
def test_a_key_that_the_mask_hides_may_hold_anything(kernel, mask, poison):
    q, k, v = operands(6, 6)
    k[2], v[2] = poison, poison
    out = kernel(**call_for(kernel.spec, q, k, v, [(6, 6)]), causal=False, **HIDING_KEY_2[mask]())
    assert torch.allclose(out.float(), torch.tensor(13 / 5, device=DEVICE), rtol=1e-2)


@each_spec_of_both
def test_a_nan_reaches_just_the_queries_that_the_mask_shows_it_to(kernel):
    q, k, v = operands(6, 2)
    v[2] = math.nan
    mask = torch.tensor([[1, 1, 0, 1, 1, 1], [1, 1, 1, 1, 1, 1]], dtype=torch.bool, device=DEVICE)[None, None]
    out = kernel(**call_for(kernel.spec, q, k, v, [(6, 2)]), causal=False, custom_mask=mask)
    assert out.isnan().flatten(1).float().mean(1).tolist() == [0, 1]


@each_spec("extend_attention_fwd")
def test_a_new_token_that_the_mask_of_extend_hides_may_hold_nan(kernel):
    call = case("extend_attention_fwd", requests=[(0, 6)], heads=1, kv_heads=1, mask=True, spare_rows=0)
    call["q_extend"], call["k_extend"], call["v_extend"] = operands(6, 6)
    call["v_extend"][2] = math.nan
    call["custom_mask"] = (torch.arange(6, device=DEVICE) != 2).repeat(6)
    kernel(**call)
    assert torch.allclose(call["o_extend"].float(), torch.tensor(13 / 5, device=DEVICE), rtol=1e-2)


@each_spec_of_both
@pytest.mark.parametrize(("dtype", "lead"), [(torch.float8_e4m3fn, 13.0), (torch.float16, 18.0)])
def test_many_faint_keys_keep_their_weight(kernel, dtype, lead):
    """Key 0 is `lead` nats ahead and has the value 0. In the dtype of the values, the others' weights round to 0."""
    keys, batch = (131072, 4) if DEVICE == "cuda" else (2048, 1)
    q, k = torch.zeros(batch, 1, 64, device=DEVICE), torch.zeros(keys, 1, 64, device=DEVICE)
    v = torch.full_like(k, 256.0)
    q[:, 0, 0], k[0, 0, 0], v[0] = 1, lead, 0
    call = call_for(kernel.spec, q.to(dtype), k.to(dtype), v.to(dtype), [(keys, batch)])
    out = kernel(**call, causal=False, sm_scale=1.0)
    share = (keys - 1) / (keys - 1 + math.exp(lead))
    assert torch.allclose(out.float(), torch.tensor(256 * share, device=DEVICE), rtol=1e-2, atol=0)
