"""The layers with an indexer, against transformers' own modules."""

import pytest
import torch
from transformers import AutoConfig

from kernelcat.layers import KVCache, PagedBatch, attention_layers
from tests.layers.oracle import SMALL, check_mixers, loaded, observe, random_model
from tests.layers.serving import DEVICE, ON, assert_same
from tests.layers.test_mamba2 import RankOfTwo
from tests.support import needs_transformers_5_27

E4M3 = torch.float8_e4m3fn
# With fewer index heads, the ReLU would often leave ties, which transformers breaks in no stated way.
LATENT = {
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 16,
    "v_head_dim": 12,
    "index_n_heads": 16,
    "index_head_dim": 32,
    "index_topk": 6,
    "first_k_dense_replace": 9,
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
QWEN4 = {
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "hc_lowrank": 4,
    "indexer_n_heads": 16,
    "indexer_head_dim": 24,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
    "num_hidden_layers": 1,
    "layer_types": ["indexed_attention"],
    "rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
GLM5_NEXT = {
    **LATENT,
    "qk_rope_head_dim": 0,
    "index_kpool": 2,
    "num_hidden_layers": 2,
    "mlp_layer_types": ["dense"] * 2,
    "layer_types": ["indexed_attention"] * 2,
    "indexer_types": ["full", "shared"],
    "rms_norm_eps": 1e-2,
}
MODELS = {
    "deepseek_v32": {**LATENT, "max_position_embeddings": 64, "rope_parameters": {**YARN, "mscale_all_dim": 1.0}},
    "glm_moe_dsa": {**LATENT, "num_hidden_layers": 4, "index_topk_pattern": "FFSS", "attention_bias": True},
    "glm5_next_text": GLM5_NEXT,
    "qwen4_text": QWEN4,
    "qwen4_moe_text": QWEN4 | EXPERTS,
    "qwen4_exp_text": QWEN4 | EXPERTS | {"indexer_kv_heads": 1},
}


@pytest.fixture(autouse=True)
def in_float32(monkeypatch):
    """Rounding to 16 bits would change which of two close keys is chosen."""
    monkeypatch.setitem(ON, "dtype", torch.float32)


def config_of(model_type, **changes):
    if model_type.startswith(("qwen4", "glm5_next")):
        needs_transformers_5_27("has at most a draft of this model")
    return AutoConfig.for_model(model_type, **SMALL | MODELS[model_type] | changes)


def one_request(layer, page_size=4, **form):
    table = torch.arange(32, dtype=torch.int32, device=DEVICE)[None]
    return PagedBatch(table, page_size, 1, 32), layer.new_cache(32 // page_size, page_size, **form)


@pytest.mark.long
@pytest.mark.parametrize("model_type", MODELS)
def test_every_mixer_matches_transformers(model_type):
    check_mixers(config_of(model_type))


@pytest.mark.parametrize("model_type", ["deepseek_v32", "qwen4_text"])
def test_the_shares_of_two_ranks_add_up(model_type):
    inputs, outputs = observe(model := random_model(config_of(model_type)), [19])
    assert_same(sum(loaded(model, parallel=RankOfTwo(rank))[0](inputs[0][0]) for rank in range(2)), outputs[0][0])


def test_glm5_next_may_drop_the_unfinished_group():
    config = config_of("glm5_next_text", index_kpool_always_select_tail=False)
    layer = loaded(model := random_model(config))[0]
    inputs, outputs = observe(model, [20])
    # The first token sees no key. Our attention gives it 0, and transformers the mean of all values.
    assert_same(layer(inputs[0][0])[1:], outputs[0][0][1:])


def test_qwen4_turns_a_group_by_its_first_tokens_multimodal_positions():
    layer = loaded(model := random_model(config_of("qwen4_text")))[0]
    positions = torch.randint(50, (3, 22), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    inputs, outputs = observe(model, [22], [positions])
    batch, cache = one_request(layer, kv_layout="HND")
    for start, end in ((0, 9), (9, 22)):
        step = batch.extend([0], [start], [end - start])
        out = layer(inputs[0][0][start:end], step, cache, positions=positions[:, start:end])
        assert_same(out, outputs[0][0][start:end])


@pytest.mark.parametrize("form", [{"dtype": E4M3}, {"dtype": E4M3, "fp8_rows": True, "index_dtype": torch.uint8}])
def test_quantised_caches_stay_close_and_an_accepted_branch_is_moved(form, monkeypatch):
    monkeypatch.setitem(ON, "dtype", torch.bfloat16)
    config = config_of("deepseek_v32", kv_lora_rank=512, qk_rope_head_dim=64, index_head_dim=128)
    layer = loaded(random_model(config))[0]
    hidden = torch.randn(20, 32, generator=torch.Generator().manual_seed(0)).to(**ON)
    (batch, cache), (_, straight) = one_request(layer, **form), one_request(layer, **form)
    # The first six tokens attend to all before them, so only rounding tells the caches apart.
    first, exact = layer(hidden[:6], batch.extend([0], [0], [6]), cache), layer(hidden[:6])
    assert 0 < (first - exact).float().norm() < 0.1 * exact.float().norm()
    tree = batch.verify([0], [6], 4, [-1, 0, 0, 2])
    layer(hidden[[6, 19, 7, 8]], tree, cache)
    layer.commit(tree.accept([[0, 2, 3]]), cache)
    for start, end in ((0, 6), (6, 9)):
        layer(hidden[start:end], batch.extend([0], [start], [end - start]), straight)
    step = batch.extend([0], [9], [10])
    assert_same(layer(hidden[9:19], step, cache), layer(hidden[9:19], step, straight))


def test_what_cannot_be_honoured_is_refused():
    layer = attention_layers(config := config_of("qwen4_text"), **ON)[0]
    hidden, (batch, cache) = torch.zeros(3, 32, **ON), one_request(layer)
    refused = {
        "IndexedCache": lambda: layer(hidden, batch.extend([0], [0], [3]), KVCache(cache.k, cache.v)),
        "window_left": lambda: layer(hidden, window_left=1),
        "sinks": lambda: attention_layers(config, sinks=True),
        "hook": lambda: attention_layers(config, hook=print),
        "page_size": lambda: layer.new_cache(2, 6),
        "dtype": lambda: layer.new_cache(2, 4, torch.uint8),
        "indices: expected layer 1": lambda: attention_layers(config_of("glm_moe_dsa"), [3]),
        "indexer_rope_interleave": lambda: attention_layers(config_of("deepseek_v32", indexer_rope_interleave=True)),
    }
    for words, call in refused.items():
        with pytest.raises((ValueError, TypeError), match=words):
            call()
