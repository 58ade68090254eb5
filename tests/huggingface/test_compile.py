"""Models under `torch.compile`."""

import pytest
import torch
import transformers
from torch._dynamo.utils import counters

from kernelcat.layers.huggingface.forward import attention_forward
from kernelcat.layers.huggingface.masks import make_mask
from tests.huggingface.models import PADDINGS, TOKENS, assert_close, generated, tiny
from tests.huggingface.test_bounds import functions
from tests.support import DEVICE

# Generating code for the CPU takes minutes.
BACKEND = "inductor" if DEVICE == "cuda" else "eager"
pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def exactly_one_graph():
    torch.compiler.reset()
    counters.clear()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield
    assert counters["stats"]["calls_captured"]


@pytest.fixture
def no_dense_mask(monkeypatch):
    monkeypatch.delattr("kernelcat.layers.huggingface.masks.sdpa_mask")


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


def test_one_graph_serves_a_two_sided_window(no_dense_mask):
    compiled = whole(tiny("modernbert"))
    for padding, batch, length in [("left", 3, 13), ("right", 2, 11), ("holes", 3, 7)]:
        tokens, mask = TOKENS[:batch, :length].clone(), PADDINGS[padding][:batch, :length].clone()
        ours, eager = (model(tokens, mask)[0] for model in (compiled, tiny("modernbert", "eager")))
        assert_close(ours[mask.bool()], eager[mask.bool()])


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("family", ["gemma3", "paligemma2"])
def test_one_graph_serves_every_placing_of_images(family, padded, no_dense_mask):
    compiled = whole(tiny(family))
    for rows in (["0011110001100", "1111111100000", "0000000000000"], ["101100111", "000011110"]):
        kinds = torch.tensor([[int(kind) for kind in row] for row in rows], device=DEVICE)
        batch, length = kinds.shape
        tokens, mask = TOKENS[:batch, :length].clone(), PADDINGS["holes" if padded else "none"][:batch, :length].clone()
        inputs = {"token_type_ids": kinds, "attention_mask": mask if padded else None, "use_cache": False}
        ours, eager = (model(tokens, **inputs).logits for model in (compiled, tiny(family, "eager")))
        assert_close(ours[mask.bool()], eager[mask.bool()])


@pytest.mark.parametrize("name", ["two chunks", "everything", "prefix", "unknown"])
def test_a_function_from_outside_transformers_is_traced(name):
    def attend(q, labels):
        function = functions(2, labels).get(name, lambda b, h, q, k: torch.le(k, q + 1))
        return attention_forward(
            module, q, q, q, make_mask(3, 13, 13, mask_function=function, use_vmap=True, device=DEVICE)
        )

    module, inputs = torch.nn.Module(), (torch.randn(3, 2, 13, 16, device=DEVICE), TOKENS % 3 - 1)
    assert_close(torch.compile(attend, fullgraph=True, backend=BACKEND)(*inputs)[0], attend(*inputs)[0])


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


def test_one_graph_serves_compressed_keys(no_dense_mask):
    compiled = whole(tiny("deepseek_v4"))
    for padding, batch, length in [("left", 3, 13), ("holes", 2, 11)]:
        tokens, mask = TOKENS[:batch, :length].clone(), PADDINGS[padding][:batch, :length].clone()
        ours, eager = (
            model(tokens, mask, use_cache=False).logits for model in (compiled, tiny("deepseek_v4", "eager"))
        )
        assert_close(ours, eager)


def test_a_mask_of_fixed_size_fits_keys_of_symbolic_size():
    def attend(q):
        window, bias = torch.ones(1, 1, 6, 4, device=DEVICE).tril(), torch.zeros(1, 1, 6, 2, device=DEVICE)
        return attention_forward(module, q, q, q, bias, window_mask=window)[0]

    module, q = torch.nn.Module(), torch.randn(1, 2, 6, 16, device=DEVICE)
    assert_close(whole(attend)(q), attend(q))
