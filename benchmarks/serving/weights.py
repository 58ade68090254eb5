"""Random weights under which attention matters.

The engines' own dummy weights are within 1e-3 of zero. Every key then gets the same weight, and any attention, right
or wrong, gives the same logits. These give scores a standard deviation of about 2, so a few keys take most of a row.
"""

from __future__ import annotations

import json
import math
import zlib
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.serving.models import Config, Model

Shapes = dict[str, tuple[int, ...]]

_QUERY_KEY_GAIN = 1.4
_OUTPUT_GAIN = 2.0  # an average of many values is small, beside the rest of the residual stream
_NO_SINK = -1000.0


def write_model(model: Model, folder: Path, tiny: bool = False) -> Path:
    """Write a folder that either engine, or transformers, loads. A tensor's values depend on its name and shape."""
    config = model.config(tiny)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    if not model.weights:
        return folder
    dtype = getattr(torch, config["torch_dtype"])
    tensors = {name: _values(name, shape, config).to(dtype) for name, shape in _shapes(config).items()}
    for layer in range(config["num_hidden_layers"]):
        attention = f"model.layers.{layer}.self_attn"
        if not model.sinks:
            tensors[f"{attention}.sinks"].fill_(_NO_SINK)
        if model.kv_scales:
            tensors[f"{attention}.k_scale"], tensors[f"{attention}.v_scale"] = map(torch.tensor, model.kv_scales)
    tensors |= {name: rates + math.log(model.decay) for name, rates in tensors.items() if name.endswith("A_log")}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def randomise(module: torch.nn.Module) -> None:
    """Refill an engine's loaded Llama in place, on its device: for a model that is too large to write out."""
    for name, weight in module.named_parameters():
        if weight.dim() == 2 or "norm" in name:
            weight.data.copy_(_values(name, tuple(weight.shape), {"model_type": "llama"}, weight.device))


def _values(name: str, shape: tuple[int, ...], config: Config, device: torch.device | str = "cpu") -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    normal = torch.randn(shape, generator=generator, device=device)
    gemma = config["model_type"] == "gemma3_text"
    # YaRN already makes scores about twice as large.
    gain = 1.0 if "rope_scaling" in config else _QUERY_KEY_GAIN

    if "norm" in name and not name.endswith("bias"):
        # The last norm's random signs keep a model with tied embeddings from repeating its input token.
        scale = normal if name == "model.norm.weight" else 1 + 0.1 * normal
        scale = scale * gain if name.endswith(("q_norm.weight", "k_norm.weight")) else scale
        adds_one = gemma or (config["model_type"] == "qwen3_next" and "linear_attn" not in name)
        return scale - 1 if adds_one else scale
    if name.endswith("A_log"):
        return torch.linspace(-6, -1, shape[0])  # the heads remember from a few tokens to hundreds
    if "conv1d" in name:
        return normal * shape[2] ** -0.5
    if name.endswith("sinks"):
        return 4 + 2 * normal  # near the log-sum-exp of a window's scores
    if name.endswith("bias"):
        return 0.1 * normal
    if "embed" in name and not gemma:  # Gemma multiplies its embeddings by the root of their size
        return normal
    if "o_proj" in name:
        gain = _OUTPUT_GAIN
    elif not any(part in name for part in ("q_proj", "k_proj", "qkv_proj")):
        gain = 1.0
    return normal * (gain * shape[1] ** -0.5)  # axis 1 is the input's, for a stack of experts too


def _shapes(config: Config) -> Shapes:
    hidden, vocabulary, kind = config["hidden_size"], config["vocab_size"], config["model_type"]
    norms = ["input_layernorm", "post_attention_layernorm"]
    if kind == "gemma3_text":
        norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    attention = _latent_attention(config) if "kv_lora_rank" in config else _grouped_attention(config)
    mlp = {"gpt_oss": _experts, "qwen3_next": _experts_and_a_shared_one}.get(kind, _dense_mlp)(config)
    layer: Shapes = {f"{norm}.weight": (hidden,) for norm in norms}
    layer |= {f"mlp.{name}": shape for name, shape in mlp.items()}

    shapes: Shapes = {"model.embed_tokens.weight": (vocabulary, hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (vocabulary, hidden)
    for index in range(config["num_hidden_layers"]):
        recurrent = (index + 1) % config.get("full_attention_interval", 1)
        module, mixer = ("linear_attn", _gated_delta_net(config)) if recurrent else ("self_attn", attention)
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
        shapes |= {f"model.layers.{index}.{module}.{name}": shape for name, shape in mixer.items()}
    return shapes


def _grouped_attention(config: Config) -> Shapes:
    hidden, size = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    matrices = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    shapes: Shapes = {f"{name}_proj.weight": shape for name, shape in matrices.items()}
    if config.get("attention_bias"):
        shapes |= {f"{name}_proj.bias": shape[:1] for name, shape in matrices.items()}
    if config["model_type"] == "gpt_oss":
        shapes["sinks"] = (config["num_attention_heads"],)
    if config["model_type"] in ("gemma3_text", "qwen3_next"):
        shapes |= {"q_norm.weight": (size,), "k_norm.weight": (size,)}
    if config["model_type"] == "qwen3_next":
        shapes["q_proj.weight"] = (2 * queries, hidden)  # with the output's gate
    return shapes


def _gated_delta_net(config: Config) -> Shapes:
    hidden, heads, size = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
    return {
        "in_proj_qkvz.weight": (channels + heads * size, hidden),
        "in_proj_ba.weight": (2 * heads, hidden),
        "conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"]),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "norm.weight": (size,),
        "out_proj.weight": (hidden, heads * size),
    }


def _latent_attention(config: Config) -> Shapes:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    query_rank, latent = config["q_lora_rank"], config["kv_lora_rank"]
    plain, rotated, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    shapes: Shapes = {
        "q_a_proj.weight": (query_rank, hidden),
        "q_a_layernorm.weight": (query_rank,),
        "q_b_proj.weight": (heads * (plain + rotated), query_rank),
        "kv_a_proj_with_mqa.weight": (latent + rotated, hidden),
        "kv_a_layernorm.weight": (latent,),
        "kv_b_proj.weight": (heads * (plain + value), latent),
        "o_proj.weight": (hidden, heads * value),
    }
    return shapes | _indexer(config) if "index_topk" in config else shapes


def _indexer(config: Config) -> Shapes:
    hidden, heads, size = config["hidden_size"], config["index_n_heads"], config["index_head_dim"]
    return {
        "indexer.wq_b.weight": (heads * size, config["q_lora_rank"]),
        "indexer.wk.weight": (size, hidden),
        "indexer.k_norm.weight": (size,),
        "indexer.k_norm.bias": (size,),
        "indexer.weights_proj.weight": (heads, hidden),
    }


def _dense_mlp(config: Config) -> Shapes:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    return {"gate_proj.weight": (inner, hidden), "up_proj.weight": (inner, hidden), "down_proj.weight": (hidden, inner)}


def _experts(config: Config) -> Shapes:
    hidden, inner, experts = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    return {
        "router.weight": (experts, hidden),
        "router.bias": (experts,),
        "experts.gate_up_proj": (experts, hidden, 2 * inner),
        "experts.gate_up_proj_bias": (experts, 2 * inner),
        "experts.down_proj": (experts, inner, hidden),
        "experts.down_proj_bias": (experts, hidden),
    }


def _experts_and_a_shared_one(config: Config) -> Shapes:
    hidden, experts = config["hidden_size"], config["num_experts"]
    sizes = {f"experts.{index}": config["moe_intermediate_size"] for index in range(experts)}
    sizes["shared_expert"] = config["shared_expert_intermediate_size"]
    shapes: Shapes = {"gate.weight": (experts, hidden), "shared_expert_gate.weight": (1, hidden)}
    for expert, inner in sizes.items():
        shapes |= {f"{expert}.{name}": x for name, x in _dense_mlp(config | {"intermediate_size": inner}).items()}
    return shapes
