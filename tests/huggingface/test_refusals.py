"""What cannot be honoured raises."""

import copy

import pytest
import torch

from kernelcat.layers.huggingface.forward import attention_forward
from tests.huggingface.models import PADDINGS, TOKENS, assert_close, generated, tiny
from tests.support import DEVICE, needs_transformers_5_27, python


def test_gradients():
    with torch.enable_grad():
        with pytest.raises(NotImplementedError, match=r"no gradients.*torch\.no_grad"):
            tiny("llama")(TOKENS)
        frozen = copy.deepcopy(tiny("gpt_oss")).requires_grad_(False)
        assert_close(frozen(TOKENS).logits, tiny("gpt_oss", "eager")(TOKENS).logits)
        frozen.model.layers[1].self_attn.sinks.requires_grad_()
        with pytest.raises(NotImplementedError, match="no gradients"):
            frozen(TOKENS)


@pytest.mark.parametrize("family", ["falcon", "nemotron", "stablelm"])
def test_offsets_that_a_model_would_drop(family):
    if family == "falcon":
        needs_transformers_5_27("gives Falcon no attention function")
    offsets = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 8, 13]))
    for model in (tiny(family), tiny(family).base_model):
        with pytest.raises(NotImplementedError, match=r"does not hand cu_seq_lens_q on.*use_cache=False"):
            model(TOKENS[:1], **offsets)
    assert_close(tiny(family)(TOKENS[:1]).logits, tiny(family, "eager")(TOKENS[:1], **offsets).logits)


def test_dropout():
    with pytest.raises(NotImplementedError, match=r"dropout=0\.1.*model\.eval"):
        copy.deepcopy(tiny("bert")).train()(TOKENS)


@pytest.mark.parametrize("keyword", ["output_attentions", "head_mask", "block_indices"])
def test_keywords(keyword):
    with pytest.raises(NotImplementedError, match=keyword):
        tiny("llama")(TOKENS, **{keyword: True})
    assert_close(tiny("llama")(TOKENS, **{keyword: None}).logits, tiny("llama")(TOKENS).logits)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"attention_mask": torch.ones(1, 1, 6, 6).long()}, TypeError, "boolean or an additive"),
        ({"attention_mask": torch.ones(1, 1, 6, 7).bool()}, ValueError, r"\[1, 1, 6, 7\] does not fit"),
        ({"position_bias": torch.ones(1, 2, 7, 6)}, ValueError, "does not fit"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 6])}, ValueError, "both or neither"),
        ({"cu_seq_lens_k": torch.tensor([0, 2, 6])}, ValueError, "both or neither"),
        ({"is_causal": False, "sliding_window": 3}, NotImplementedError, "sliding_window=3"),
        (
            dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 6])) | {"position_bias": torch.ones(6)},
            NotImplementedError,
            "packed sequences",
        ),
    ],
)
def test_calls_with_no_clear_meaning(arguments, error, message):
    with pytest.raises(error, match=message):
        attention_forward(torch.nn.Module(), *torch.randn(3, 1, 2, 6, 16, device=DEVICE), **arguments)


def test_chunks_of_packed_sequences_beside_padding():
    offsets = torch.tensor([0, 8, 13], dtype=torch.int32)
    with pytest.raises(NotImplementedError, match="into chunks"):
        tiny("llama4_text")(TOKENS[:1], PADDINGS["left"][2:], cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)


def test_only_registering_needs_transformers():
    code = "import sys; sys.modules['transformers'] = None; import kernelcat.layers as l; l.register_transformers()"
    assert "register_transformers needs transformers" in python("-c", code).stderr


def test_inputs_for_other_parts_pass():
    extras = {"token_type_ids": TOKENS * 0, "image_sizes": [(2, 2)], "output_attentions": False}
    assert_close(tiny("llama")(TOKENS, **extras).logits, tiny("llama", "eager")(TOKENS, **extras).logits)


@pytest.mark.parametrize("family", ["gpt_oss", "t5", "bart"])
def test_generate_cannot_return_attention_weights(family):
    with pytest.raises(NotImplementedError, match="output_attentions"):
        generated(tiny(family), PADDINGS["left"], output_attentions=True)


def test_a_config_cannot_ask_for_attention_weights():
    model = copy.deepcopy(tiny("llama", "eager"))
    model.config.output_attentions = True
    model.set_attn_implementation("kernelcat")
    with pytest.raises(NotImplementedError, match="output_attentions"):
        model(TOKENS)
    assert_close(model(TOKENS, output_attentions=False).logits, tiny("llama")(TOKENS).logits)
