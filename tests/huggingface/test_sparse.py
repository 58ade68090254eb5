"""Models whose indexers choose the keys."""

import pytest
import torch

from kernelcat import get_kernel
from kernelcat.layers.huggingface import selections
from kernelcat.layers.huggingface.forward import attention_forward
from tests.huggingface.models import PADDINGS, TOKENS, assert_close, assert_like_eager, generated, tiny
from tests.support import DEVICE, needs_transformers_5_27

SPARSE = ["deepseek_v32", "minimax_m3_vl_text"]


@pytest.mark.parametrize("padding", ["left", "holes"])
@pytest.mark.parametrize("family", SPARSE)
def test_a_prompt_needs_no_dense_call(family, padding, calls):
    needs_transformers_5_27("builds dense masks")
    mask = PADDINGS[padding]
    assert_like_eager(family, lambda model: model(TOKENS, attention_mask=mask).logits[mask.bool()])
    assert calls == []


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", SPARSE)
def test_generate(family, cache):
    if family == "minimax_m3_vl_text":
        needs_transformers_5_27("chooses blocks of padding")
    assert_like_eager(family, lambda model: generated(model, PADDINGS["left"], 3, cache_implementation=cache))


def test_blocks_that_come_without_their_padding_are_refused():
    layer, (q, k, v) = tiny("minimax_m3_vl_text").model.layers[0].self_attn, torch.randn(3, 1, 2, 4, 16, device=DEVICE)
    with pytest.raises(NotImplementedError, match=r"only in transformers 5\.27"):
        attention_forward(layer, q, k, v, None, block_indices=torch.zeros(1, 2, 4, 1, dtype=torch.long, device=DEVICE))


def test_a_long_prompt_of_expanded_latents_keeps_the_dense_mask(calls, monkeypatch):
    needs_transformers_5_27("builds dense masks")
    monkeypatch.setattr(selections, "_NEGLIGIBLE_READS", 0)
    assert_like_eager("deepseek_v32", lambda model: generated(model, PADDINGS["none"], 2))
    assert [qkv[0].shape[1] for qkv, _ in calls] == [13, 13]


@pytest.mark.parametrize("masked", [None, "boolean", "additive"])
def test_indices_are_a_set_within_the_mask(masked, calls, monkeypatch):
    monkeypatch.setattr(selections, "_sparse_attention", get_kernel("attention.sparse_attention", "triton"))
    torch.manual_seed(0)
    q, (k, v) = torch.randn(2, 4, 2, 16, device=DEVICE), torch.randn(2, 2, 2, 7, 16, device=DEVICE)
    indices = torch.randint(-2, 9, (2, 2, 2, 8), device=DEVICE).index_fill(3, torch.tensor([0], device=DEVICE), 0)
    bias = torch.randn(2, 1, 2, 7, device=DEVICE)
    causal = torch.ones(2, 7, dtype=torch.bool, device=DEVICE).tril(5)
    mask = {None: None, "boolean": (bias > 0) | ~causal.roll(1, 1).all(0), "additive": bias}[masked]
    ours, _ = attention_forward(torch.nn.Module(), q, k, v, mask, indices=indices, is_causal=True)

    seen = (indices[..., None] == torch.arange(7, device=DEVICE)).any(3).repeat_interleave(2, 1)
    whole = bias.masked_fill(~seen, -torch.inf) if masked == "additive" else seen & (causal if mask is None else mask)
    want = torch.nn.functional.scaled_dot_product_attention(q, k, v, whole, enable_gqa=True)
    assert_close(ours, want.transpose(1, 2))
    assert len(calls) == (masked == "additive")
