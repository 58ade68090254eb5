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


def latent_sizes(site: Site) -> dict[str, Any]:
    config = site.config
    sizes = ("hidden_size", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    own = {"num_heads": config.num_attention_heads, "bias": config.attention_bias}
    return {name: getattr(config, name) for name in sizes} | own


def latent_rope(site: Site) -> dict[str, Any]:
    """RoPE, and the part of YaRN that MLA puts on the scores."""
    parameters = rope_parameters(site.model.whole, site.kind)
    return {"rope": site.rope(), "q_scaling": yarn_on_scores(parameters, site.config) ** -2}
