"""MiniMax-M3's and DeepSeek-V4's mixers against transformers."""

import pytest
import torch

from kernelcat.layers import PagedBatch, attention_layers
from tests.layers.oracle import SMALL, check_mixers, loaded, observe, random_model
from tests.layers.serving import DEVICE, ON

transformers = pytest.importorskip("transformers")

KINDS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
M3 = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "num_hidden_layers": 2}
M3 |= {"index_n_heads": 2, "index_head_dim": 16, "index_block_size": 3, "index_topk_blocks": 3}
M3 |= {"layer_types": ["full_attention", "minimax_m3_sparse"], "mlp_layer_types": ["dense"] * 2, **SMALL}
M3 |= {"dense_intermediate_size": 16, "partial_rotary_factor": 0.5, "rotary_dim": 8, "max_position_embeddings": 64}


def minimax_m3(**changes):
    return transformers.MiniMaxM3VLTextConfig(**M3 | changes)


def deepseek_v4(kinds=KINDS, head_dim=32, **changes):
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 8}
    sizes |= {"index_n_heads": 16, "index_head_dim": 16, "index_topk": 2, "sliding_window": 5, "qk_rope_head_dim": 8}
    sizes |= {"moe_intermediate_size": 8, "n_routed_experts": 2, "num_experts_per_tok": 1, "hc_mult": 2}
    layers = {"num_hidden_layers": len(kinds), "layer_types": kinds, "mlp_layer_types": ["moe"] * len(kinds)}
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    rope = {"rope_parameters": yarn, "max_position_embeddings": 64, "rope_theta": 50.0, "compress_rope_theta": 900.0}
    rates = dict(zip(KINDS[1:], (4, 8), strict=True))
    return transformers.DeepseekV4Config(
        **sizes | layers | rope | changes, head_dim=head_dim, compress_rates=rates, vocab_size=32
    )


# In 16 bits two close scores may change places, so there the budget covers all that a query could choose.
EXACT = ON["dtype"] == torch.float32


@pytest.mark.parametrize("local_blocks", [pytest.param(0, marks=pytest.mark.long), 1])
def test_minimax_m3(local_blocks):
    config = minimax_m3(index_local_blocks=local_blocks, index_topk_blocks=3 if EXACT else 8)
    check_mixers(config, cache={"kv_layout": "HND"} if local_blocks else None)


@pytest.mark.parametrize("page_size", [pytest.param(2, marks=pytest.mark.long), 8])
def test_deepseek_v4(page_size):
    check_mixers(deepseek_v4(index_topk=2 if EXACT else 6), page_size=page_size)


@pytest.mark.long
def test_deepseek_v4_on_fp8_rows():
    """e4m3 rounds a feature by about 3% on average."""
    model = random_model(deepseek_v4(head_dim=512, index_topk=6))
    inputs, outputs = observe(model, [20])
    batch = PagedBatch(torch.arange(24, device=DEVICE)[None], 8, 1, 24)
    for index, layer in loaded(model, dtype=torch.bfloat16).items():
        cache, hidden = layer.new_cache(3, 8, torch.float8_e4m3fn), inputs[index][0].bfloat16()
        assert cache.tokens.shape == (3, 8, 1, 584)
        parts = [layer(hidden[a:b], batch.extend([0], [a], [b - a]), cache) for a, b in [(0, 11), (11, 19), (19, 20)]]
        errors = (torch.cat(parts) - outputs[index][0]).norm(dim=1) / outputs[index][0].norm(dim=1).mean()
        assert errors.max() < 0.08


def test_a_cyclic_cache_is_refused_before_anything_is_written():
    layer = attention_layers(deepseek_v4(), [1], **ON)[1]
    cache = layer.new_cache(2, 4, state_slots=4)
    pools = [pool.zero_() for pool in vars(cache).values() if isinstance(pool, torch.Tensor)]
    step = PagedBatch(torch.arange(8, device=DEVICE)[None], 4, 1, 8, cache_capacity=8).extend([0], [2], [3])
    with pytest.raises(ValueError, match="cyclic"):
        layer(torch.ones(3, 32, **ON), step, cache)
    assert not any(pool.any() for pool in pools)


@pytest.mark.parametrize(
    ("key", "value"), [("sparse_init_block", 1), ("sparse_score_type", "lse"), ("sparse_disable_index_value", [0, 0])]
)
def test_minimax_m3s_settings_that_transformers_drops_are_refused(key, value):
    saved = M3 | {"model_type": "minimax_m3", "sparse_attention_config": {"sparse_attention_freq": [0, 1], key: value}}
    with pytest.raises(ValueError, match=key):
        attention_layers(saved)
