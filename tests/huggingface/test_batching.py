"""Continuous batching."""

import dataclasses
from unittest.mock import Mock

import pytest
import torch
import transformers

from kernelcat.layers import register_transformers
from tests.huggingface.models import TOKENS, tiny

pytest.importorskip("psutil")
pytestmark = pytest.mark.filterwarnings("ignore:The `paged:FutureWarning")
PROMPTS = [TOKENS[0].tolist(), TOKENS[1, :2].tolist(), TOKENS[2, :9].tolist(), TOKENS[0, :11].tolist()]


def batched(model, **options):
    fields = {field.name for field in dataclasses.fields(transformers.ContinuousBatchingConfig)}
    options["page_size" if "page_size" in fields else "block_size"] = 4
    # A step of 8 tokens mixes decoding with parts of prompts.
    batching = transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=8, **options)
    generation = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)
    results = model.generate_batch(PROMPTS, generation, continuous_batching_config=batching, progress_bar=False)
    return {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}


def one_by_one(family):
    model = tiny(family, "eager")
    rows = [model.generate(torch.tensor([prompt], device=model.device), max_new_tokens=6)[0] for prompt in PROMPTS]
    return {tuple(row[:-6].tolist()): row[-6:].tolist() for row in rows}


@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "gemma2", "gpt_oss"])
def test_the_tokens_match_eager_attention(family):
    assert batched(tiny(family, "paged|kernelcat")) == one_by_one(family)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_under_cuda_graphs(family):
    assert batched(tiny(family, "paged|kernelcat"), use_cuda_graph=True) == one_by_one(family)


def test_a_model_that_computes_with_its_mask_is_refused():
    """Doge gets no mask to start from, so its own would let a prompt's tokens see later ones."""
    offsets = torch.tensor([0, 13], dtype=torch.int32)
    step = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "read_index": [], "write_index": []}
    with pytest.raises(NotImplementedError, match="own mask in continuous batching"):
        tiny("doge")(TOKENS[:1], **step)
    assert not any(batched(tiny("doge")).values())


def test_the_plain_name_serves_too_and_is_never_replaced():
    model = tiny("llama")
    assert batched(model) == one_by_one("llama")
    assert model.config._attn_implementation == "kernelcat"


def test_other_implementations_are_still_switched_and_the_gate_is_wrapped_once():
    from transformers.generation.continuous_batching import ContinuousBatchingManager

    register_transformers()
    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn
    assert not hasattr(switch.__wrapped__, "__wrapped__")
    model = Mock(config=Mock(_attn_implementation="eager"), _supports_flash_attn=False)
    switch(Mock(), model)
    model.set_attn_implementation.assert_called_once_with("paged|eager")
