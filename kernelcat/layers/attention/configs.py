"""The attention layers that a transformers config describes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from kernelcat import get_kernel
from kernelcat.layers.attention.latent import LatentAttention
from kernelcat.layers.attention.parts import QKNorm, Rope
from kernelcat.layers.attention.standard import Attention

_build_table = get_kernel("attention.build_rope_table")


@dataclass(frozen=True)
class _Family:
    """What a model's code fixes and its config does not say.

    Attributes:
        arguments: those of `Attention` that are the family's own, from a config.
        slides: whether `sliding_window` holds for "all" layers, for those that `layer_types` "marks", or for "none".
        mrope: the default sections of multimodal RoPE, and whether they are interleaved.
    """

    arguments: Callable[[Any], dict[str, Any]]
    slides: str = "none"
    mrope: tuple[tuple[int, int, int], bool] | None = None


def _llama(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "out_bias": config.attention_bias}


def _qwen2(config: Any) -> dict[str, Any]:
    return {"qkv_bias": True}


def _qwen3(config: Any) -> dict[str, Any]:
    return _llama(config) | {"qk_norm": QKNorm(config.rms_norm_eps)}


def _gated(config: Any) -> dict[str, Any]:
    return _llama(config) | {"qk_norm": QKNorm(config.rms_norm_eps, offset=1.0), "output_gate": True}


def _gemma(config: Any) -> dict[str, Any]:
    return _llama(config) | {"q_scaling": math.sqrt(config.query_pre_attn_scalar / config.head_dim)}


def _deepseek(config: Any) -> dict[str, Any]:
    """YaRN's factor for all features, squared, goes on the scores. The table holds the rest."""
    rope, sizes = config.rope_parameters, ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim")
    share = 0 if rope.get("rope_type", "default") == "default" else rope.get("mscale_all_dim") or 0
    factor = 1 + 0.1 * share * math.log(max(rope["factor"], 1)) if share else 1
    arguments = {name: getattr(config, name) for name in (*sizes, "v_head_dim")}
    return arguments | {"bias": config.attention_bias, "q_scaling": factor**-2}


_FAMILIES = {
    "llama": _Family(_llama),
    **dict.fromkeys(("mistral", "mixtral", "phi3"), _Family(lambda config: {}, "all")),
    "qwen2": _Family(_qwen2, "marks"),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), _Family(_qwen2, "marks", ((16, 24, 24), False))),
    "qwen3": _Family(_qwen3, "marks"),
    "qwen3_moe": _Family(_qwen3, "all"),
    "qwen3_vl_text": _Family(_qwen3, mrope=((24, 20, 20), True)),
    "qwen3_next": _Family(_gated),
    "qwen3_5_text": _Family(_gated, mrope=((11, 11, 10), True)),
    "gpt_oss": _Family(lambda config: _llama(config) | {"sinks": True}, "marks"),
    "gemma2": _Family(lambda config: _gemma(config) | {"logit_cap": config.attn_logit_softcapping or 0.0}, "marks"),
    "gemma3_text": _Family(lambda config: _gemma(config) | {"qk_norm": QKNorm(config.rms_norm_eps, 1.0)}, "marks"),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), _Family(_deepseek)),
}


def _rope(config: Any, family: _Family, layer_type: str | None, length: int | None, device: Any) -> Rope:
    table = _build_table(config, length=length, layer_type=layer_type, device=device)
    if family.mrope is None:
        return Rope(table, is_neox=not (family.arguments is _deepseek and getattr(config, "rope_interleave", True)))
    section = config.rope_parameters.get("mrope_section", family.mrope[0])
    return Rope(table, mrope_section=section, mrope_interleaved=family.mrope[1])


def attention_layers(
    config: Any, indices: Iterable[int] | None = None, *, length: int | None = None, **arguments: Any
) -> dict[int, Attention | LatentAttention]:
    """The attention layers of a transformers 5 config object, by index, without weights. They share RoPE tables.

    A model type that is not known here is an error, since a config does not say all that its model does.

    Args:
        indices: the layers to build, by default all. Those with linear attention are left out.
        length: the positions that RoPE covers, as in `attention.build_rope_table`.
        arguments: further ones for each layer, such as `parallel`, `device` and `dtype`.
    """
    if not hasattr(config, "get_text_config"):
        raise TypeError(f"config: expected a transformers config object, got {type(config).__name__}")
    config = config.get_text_config()
    if (family := _FAMILIES.get(config.model_type)) is None:
        raise ValueError(f"config: unknown model_type {config.model_type!r}; the known ones are {', '.join(_FAMILIES)}")
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        raise ValueError("config: expected a causal model; build a bidirectional one's layers with Attention")

    count = config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * count
    ropes: dict[str | None, Rope] = {}
    layers: dict[int, Attention | LatentAttention] = {}
    for index in range(count) if indices is None else indices:
        if not 0 <= index < count:
            raise ValueError(f"indices: expected layers from 0 to {count - 1}, got {index}")
        if (kind := kinds[index]) == "linear_attention":
            continue
        if (table := kind if kind in config.rope_parameters else None) not in ropes:
            ropes[table] = _rope(config, family, table, length, arguments.get("device"))
        own: dict[str, Any] = family.arguments(config) | {"rope": ropes[table]}
        if (
            family.slides == "all" or (family.slides == "marks" and kind == "sliding_attention")
        ) and config.sliding_window:
            own["window_left"] = config.sliding_window - 1
        sizes = config.hidden_size, config.num_attention_heads
        if family.arguments is _deepseek:
            layers[index] = LatentAttention(*sizes, **own | arguments)
        else:
            head_dim = getattr(config, "head_dim", None)
            layers[index] = Attention(*sizes, config.num_key_value_heads, head_dim, **own | arguments)
    return layers
