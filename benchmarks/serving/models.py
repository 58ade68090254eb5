"""Small models with the attention shapes of real ones, as Hugging Face configs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

Config = dict[str, Any]


@dataclass(frozen=True)
class Model:
    """A shape, and how this model departs from it.

    Attributes:
        shape: "llama", "gpt-oss", "gemma3", "deepseek-v3", "deepseek-v3.2", "qwen3-next" or "llama-3-8b".
        changes: entries that replace those of the config.
        sinks: if false, the checkpoint's sinks are too low to take any weight.
        decay: a factor on the rates at which recurrent layers forget.
        kv_scales: the checkpoint's `k_scale` and `v_scale`, for an fp8 cache.
        weights: whether a checkpoint is written. If not, the driver loads dummy weights and calls `weights.randomise`.
    """

    shape: str
    changes: Mapping[str, Any] = field(default_factory=dict)
    sinks: bool = True
    kv_scales: tuple[float, float] | None = None
    weights: bool = True
    decay: float = 1.0

    def changed(self, **changes: Any) -> Model:
        return replace(self, changes={**self.changes, **changes})

    def config(self, tiny: bool = False) -> Config:
        """The model's config.json. The tiny form keeps the kind of attention, at a size for a CPU."""
        return _base(tiny) | _SHAPES[self.shape](tiny) | dict(self.changes)


def _base(tiny: bool) -> Config:
    return {
        "num_hidden_layers": 2 if tiny else 4,
        "hidden_size": 128 if tiny else 1024,
        "intermediate_size": 128 if tiny else 1024,
        "vocab_size": 256 if tiny else 4096,
        "max_position_embeddings": 16384,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
        "torch_dtype": "float16" if tiny else "bfloat16",  # Triton's interpreter has no bfloat16
    }


def _heads(queries: int, keys: int, size: int) -> Config:
    return {"num_attention_heads": queries, "num_key_value_heads": keys, "head_dim": size}


def _alternating(tiny: bool) -> list[str]:
    return ["sliding_attention", "full_attention"] * (1 if tiny else 2)


def _llama(tiny: bool) -> Config:
    heads = _heads(4, 2, 64) if tiny else _heads(32, 8, 128)
    return {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "rope_theta": 500000.0, **heads}


def _llama_3_8b(tiny: bool) -> Config:
    sizes = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
    return _llama(tiny) | ({} if tiny else sizes)


def _gpt_oss(tiny: bool) -> Config:
    yarn = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
    return {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        **(_heads(4, 2, 64) if tiny else _heads(64, 8, 64)),
        "attention_bias": True,
        "layer_types": _alternating(tiny),
        "sliding_window": 16 if tiny else 128,
        "max_position_embeddings": 131072,
        "rope_theta": 150000.0,
        "rope_scaling": yarn | {"beta_fast": 32.0, "beta_slow": 1.0},
        # Every token takes every expert. A router's choice could flip on a rounding error, and drown the comparison.
        "num_local_experts": 4,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
    }


def _gemma3(tiny: bool) -> Config:
    return {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        **(_heads(4, 2, 64) if tiny else _heads(8, 4, 256)),
        "query_pre_attn_scalar": 64 if tiny else 256,
        "layer_types": _alternating(tiny),
        "sliding_window": 16 if tiny else 1024,
        "rope_theta": 1000000.0,
        "rope_local_base_freq": 10000.0,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
    }


def _deepseek_v3(tiny: bool) -> Config:
    heads = 4 if tiny else 128
    yarn = {"type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
    return {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "num_hidden_layers": 2,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "q_lora_rank": 64 if tiny else 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "max_position_embeddings": 163840,
        "rope_theta": 10000.0,
        "rope_scaling": yarn | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
        # All layers are dense, so the experts' entries are only there to be read.
        "first_k_dense_replace": 64,
        "moe_layer_freq": 1,
        "moe_intermediate_size": 128,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "num_nextn_predict_layers": 0,
    }


def _deepseek_v32(tiny: bool) -> Config:
    indexer = {"index_n_heads": 16 if tiny else 64, "index_head_dim": 128, "index_topk": 16 if tiny else 2048}
    return _deepseek_v3(tiny) | {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32", **indexer}


def _qwen3_next(tiny: bool) -> Config:
    layers = 3 if tiny else 4
    return {
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "num_hidden_layers": layers,
        "full_attention_interval": layers,
        **(_heads(2, 2, 64) if tiny else _heads(16, 2, 256)),
        "rope_theta": 10000000.0,
        "partial_rotary_factor": 0.25,
        "linear_num_key_heads": 2 if tiny else 16,
        "linear_num_value_heads": 6 if tiny else 32,
        "linear_key_head_dim": 32 if tiny else 128,
        "linear_value_head_dim": 32 if tiny else 128,
        "linear_conv_kernel_dim": 4,
        # Every token takes every expert, as in gpt-oss above.
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64 if tiny else 512,
        "shared_expert_intermediate_size": 64 if tiny else 512,
    }


_SHAPES: dict[str, Callable[[bool], Config]] = {
    "llama": _llama,
    "llama-3-8b": _llama_3_8b,
    "gpt-oss": _gpt_oss,
    "gemma3": _gemma3,
    "deepseek-v3": _deepseek_v3,
    "deepseek-v3.2": _deepseek_v32,
    "qwen3-next": _qwen3_next,
}

LLAMA, GPT_OSS, GEMMA3, DEEPSEEK_V3 = Model("llama"), Model("gpt-oss"), Model("gemma3"), Model("deepseek-v3")
DEEPSEEK_V32, QWEN3_NEXT = Model("deepseek-v3.2"), Model("qwen3-next")
LLAMA_3_8B = Model("llama-3-8b", weights=False)

# For each shape, a model that only attends differently: in its positions, sinks, window, choice of keys or memory.
CONTROLS = {
    "llama": LLAMA.changed(rope_theta=10000.0),
    "gpt-oss": replace(GPT_OSS, sinks=False),
    "gemma3": GEMMA3.changed(sliding_window=512),
    "deepseek-v3": DEEPSEEK_V3.changed(rope_theta=500000.0),
    "deepseek-v3.2": DEEPSEEK_V32.changed(index_topk=1024),
    "qwen3-next": replace(QWEN3_NEXT, decay=4.0),
}
