"""Models under `torch.compile`."""

import pytest
import torch
import transformers
from torch._dynamo.utils import counters

from tests.huggingface.models import PADDINGS, TOKENS, assert_close, generated, tiny
from tests.support import DEVICE

# Generating code for the CPU takes minutes.
BACKEND = "inductor" if DEVICE == "cuda" else "eager"


@pytest.fixture(autouse=True)
def exactly_one_graph():
    torch.compiler.reset()
    counters.clear()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield
    assert counters["stats"]["calls_captured"]


def whole(model):
    return torch.compile(model, fullgraph=True, dynamic=True, backend=BACKEND)


def test_one_graph_serves_every_length_and_padding():
    compiled = whole(tiny("gemma2"))
    for padding, batch, length in [("left", 3, 13), ("right", 2, 11), ("holes", 3, 7), ("none", 2, 3)]:
        tokens, mask = TOKENS[:batch, :length].clone(), PADDINGS[padding][:batch, :length].clone()
        ours, eager = (model(tokens, mask, use_cache=False).logits for model in (compiled, tiny("gemma2", "eager")))
        assert_close(ours[mask.bool()], eager[mask.bool()])


def test_one_graph_serves_every_packing():
    compiled = whole(tiny("mistral"))
    for length, period in [(13, 13), (11, 7), (9, 2)]:
        inputs = {"input_ids": TOKENS[:, :length].clone(), "use_cache": False}
        inputs["position_ids"] = torch.arange(length, device=DEVICE)[None] % period
        assert_close(compiled(**inputs).logits, tiny("mistral", "eager")(**inputs).logits)


def test_one_graph_decodes_on_a_growing_cache():
    def run(prefill, decode):
        cache, mask = transformers.DynamicCache(config=prefill.config), PADDINGS["left"]
        prefill(TOKENS[:, :8], mask[:, :8], None, cache)
        steps = [(TOKENS[:, end - 1 : end].clone(), mask[:, :end].clone()) for end in range(9, 14)]
        return torch.cat([decode(*step, None, cache).logits for step in steps])

    model, eager = tiny("llama"), tiny("llama", "eager")
    assert_close(run(model, whole(model)), run(eager, eager))


def test_generate_compiles_its_steps_on_a_static_cache_once():
    config = transformers.CompileConfig(
        fullgraph=True, **{} if DEVICE == "cuda" else {"backend": BACKEND, "mode": None}
    )
    config._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": config, "disable_compile": False}
    ours = generated(tiny("llama"), PADDINGS["left"], 5, **options)
    assert_close(ours, generated(tiny("llama", "eager"), PADDINGS["left"], 5))
