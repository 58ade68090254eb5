"""The recipes of the layers that attend to all keys, or to a window of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from kernelcat.layers.attention.latent import LatentAttention
from kernelcat.layers.attention.parts import QKNorm
from kernelcat.layers.attention.standard import Attention
from kernelcat.layers.models.family import Recipe, Site
from kernelcat.layers.models.rope import rope_parameters, yarn_on_scores

Trait = Callable[[Site], dict[str, Any]]
"""Some of a layer's arguments."""


def attention(*traits: Trait, module_name: str = "self_attn") -> Recipe:
    """`Attention` with the config's sizes and window, and these traits. A later one overrides an earlier one."""
    return Recipe(Attention, combined(heads, window, *traits), module_name)


def latent(*traits: Trait) -> Recipe:
    """`LatentAttention` with the config's sizes, and these traits."""
    return Recipe(LatentAttention, combined(latent_sizes, window, *traits))


def combined(*traits: Trait) -> Trait:
    return lambda site: {name: value for trait in traits for name, value in trait(site).items()}


def fixed(**arguments: Any) -> Trait:
    return lambda site: arguments


def heads(site: Site) -> dict[str, Any]:
    config = site.config
    sizes = {"hidden_size": config.hidden_size, "num_heads": config.num_attention_heads}
    return sizes | {"num_kv_heads": config.num_key_value_heads, "head_dim": getattr(config, "head_dim", None)}


def window(site: Site) -> dict[str, Any]:
    config, slides = site.config, site.model.family.slides
    keys = getattr(config, "sliding_window", None)
    marked, is_listed = site.kind == "sliding_attention", bool(getattr(config, "layer_types", None))
    if slides == "none" and (marked or (keys and getattr(config, "use_sliding_window", True))):
        key = "layer_types" if marked else "sliding_window"
        raise ValueError(f"config: {key} asks for a window, which {config.model_type} lacks; use Attention itself")
    if slides == "all" and keys and is_listed and not marked:
        raise ValueError(f"config: layer_types has full layers, but {config.model_type}'s sliding_window is for all")
    if marked and not keys:
        raise ValueError(f"config: layer_types has sliding layers, but sliding_window is {keys}")
    return {"window_left": keys - 1} if keys and (marked or slides == "all") else {}


def rope(site: Site) -> dict[str, Any]:
    """For a model that always turns whole heads. transformers ignores a key that says otherwise, and vLLM does not."""
    config, turned = site.config, site.rope().table.shape[-1]
    if turned != (dim := heads(site)["head_dim"] or config.hidden_size // config.num_attention_heads):
        asked = f"partial_rotary_factor or a like key has RoPE turn {turned} features"
        raise ValueError(f"config: {asked}, but {config.model_type} turns all {dim}; use Attention itself")
    return partial_rope(site)


def partial_rope(site: Site) -> dict[str, Any]:
    """For a model whose config says how much of each head is turned."""
    return {"rope": site.rope()}


def biases(site: Site) -> dict[str, Any]:
    return {"qkv_bias": site.config.attention_bias, "out_bias": site.config.attention_bias}


def qk_norm(site: Site) -> dict[str, Any]:
    return {"qk_norm": QKNorm(site.config.rms_norm_eps)}


def gemma_qk_norm(site: Site) -> dict[str, Any]:
    return {"qk_norm": QKNorm(site.config.rms_norm_eps, offset=1.0)}


def gemma_scores(site: Site) -> dict[str, Any]:
    config = site.config
    q_scaling = math.sqrt(config.query_pre_attn_scalar / config.head_dim)
    return {"q_scaling": q_scaling, "logit_cap": config.attn_logit_softcapping or 0.0}


def qkv_biases(site: Site) -> dict[str, Any]:
    return {"qkv_bias": site.config.attention_bias}


def optional_qk_norm(site: Site) -> dict[str, Any]:
    return qk_norm(site) if site.config.use_qk_norm else {}


def qk_norm_across_heads(site: Site) -> dict[str, Any]:
    return {"qk_norm": QKNorm(site.config.rms_norm_eps, across_heads=True)}


def gemma4(site: Site) -> dict[str, Any]:
    """The last layers may attend to the keys and values of the last earlier one of their kind."""
    config = site.config
    own = {"qk_norm": QKNorm(config.rms_norm_eps, values=True), "q_scaling": config.head_dim**-0.5}
    own["k_eq_v"] = config.attention_k_eq_v and site.kind != "sliding_attention"
    alike = [index for index, kind in enumerate(config.layer_types) if kind == site.kind]
    computing = [index for index in alike if index < config.num_hidden_layers - config.num_kv_shared_layers]
    if not computing:
        raise ValueError("config: num_kv_shared_layers leaves no layer that computes keys and values")
    if computing == alike or site.index < computing[-1]:
        return own
    return own | {"kv_to" if site.index == computing[-1] else "kv_from": site.handover(computing[-1])}


def llama4(site: Site) -> dict[str, Any]:
    """A layer has RoPE and perhaps a QK norm, or else neither and perhaps a query temperature."""
    config = site.config
    own: dict[str, Any] = {}
    if site.kind == "chunked_attention":
        if not config.attention_chunk_size:
            raise ValueError("config: layer_types has chunked layers, but there is no attention_chunk_size")
        own["chunk_size"] = config.attention_chunk_size
    if not config.no_rope_layers[site.index]:  # Despite its name, the list has a 1 for each layer with RoPE.
        temperature = (config.attn_scale, config.floor_scale) if config.attn_temperature_tuning else None
        return own | {"query_temperature": temperature}
    if config.use_qk_norm:
        # The model's norm follows RoPE and ours precedes it, which is the same unless RoPE changes a head's length.
        parameters = rope_parameters(site.model.whole, site.model.saved, None)
        if (kind := parameters.get("type") or parameters.get("rope_type")) in ("yarn", "longrope"):
            raise ValueError(f"config: use_qk_norm cannot be combined with the attention factor of {kind} RoPE")
        own["qk_norm"] = QKNorm(config.rms_norm_eps, weighted=False)
    return own | rope(site)


def mimo(site: Site) -> dict[str, Any]:
    config, slides = site.config, site.kind == "sliding_attention"
    scale = 1.0 if config.attention_value_scale is None else config.attention_value_scale
    sizes = {"num_kv_heads": config.num_key_value_heads * (2 if slides else 1), "v_head_dim": config.v_head_dim}
    return sizes | {"sinks": slides, "value_scale": scale}


def mimo_implied(config: Any) -> dict[str, Any]:
    alike = {f"swa_{key}": getattr(config, key) for key in ("num_attention_heads", "head_dim", "v_head_dim")}
    return alike | {
        "swa_num_key_value_heads": 2 * config.num_key_value_heads,
        "hybrid_layer_pattern": [int(kind == "sliding_attention") for kind in config.layer_types],
        "attention_chunk_size": getattr(config, "sliding_window_size", None),
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
    }


def step3(site: Site) -> dict[str, Any]:
    config = site.config
    if config.gating not in (True, "per-head"):
        raise ValueError(f"config: gating is {config.gating!r}, but {config.model_type} has a gate for each head")
    return {"output_gate": "head", "q_scaling": math.sqrt(config.query_pre_attn_scalar / config.head_dim)}


def latent_gate(site: Site) -> dict[str, Any]:
    return {"output_gate": bool(getattr(site.config, "mla_use_output_gate", False))}


def latent_sizes(site: Site) -> dict[str, Any]:
    config = site.config
    sizes = ("hidden_size", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    own = {"num_heads": config.num_attention_heads, "bias": config.attention_bias}
    return {name: getattr(config, name) for name in sizes} | own


def latent_rope(site: Site) -> dict[str, Any]:
    """RoPE, and the part of YaRN that MLA puts on the scores."""
    parameters = rope_parameters(site.model.whole, site.model.saved, site.kind)
    return {"rope": site.rope(), "q_scaling": yarn_on_scores(parameters, site.config) ** -2}
