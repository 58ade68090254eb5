"""The attention layers that a transformers config describes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from kernelcat import get_kernel
from kernelcat.layers.attention.latent import LatentAttention
from kernelcat.layers.attention.parts import QKNorm, Rope
from kernelcat.layers.attention.standard import Attention

_build_table = get_kernel("attention.build_rope_table")

_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class _Family:
    """What a model's code fixes and its config does not say.

    Attributes:
        arguments: those of `Attention` that are the family's own, from a config.
        slides: whether `sliding_window` holds for "all" layers, for those that `layer_types` "marks", or for "none".
        mrope: the default sections of multimodal RoPE, and whether they are interleaved.
        heeds: the keys of `_FOREIGN` that `arguments` applies.
    """

    arguments: Callable[[Any], dict[str, Any]]
    slides: str = "none"
    mrope: tuple[tuple[int, int, int], bool] | None = None
    heeds: tuple[str, ...] = ()


# Keys that change attention in some model. Only some families apply them, so in the others they must be off.
_FOREIGN = (
    *("attn_logit_softcapping", "query_pre_attn_scalar", "attention_multiplier", "attention_value_scale", "clip_qkv"),
    *("attention_chunk_size", "dual_chunk_attention_config", "interleaved_sliding_window", "sparse_attention_config"),
    *("index_topk", "attn_temperature_tuning", "use_logn_attn", "use_qk_norm", "qk_norm", "qk_layernorm"),
    *("attn_output_gate", "num_kv_shared_layers", "per_layer_config", "layer_rope_theta", "no_rope_layers"),
    *("no_rope_layer_interval", "no_rope_layer_indices", "use_rope_layers", "rope_interleave", "rope_interleaved"),
    "rotary_value",
)
_NORMED = ("use_qk_norm", "qk_norm")
_GATED, _GEMMA = (*_NORMED, "attn_output_gate"), ("query_pre_attn_scalar", "attn_logit_softcapping")


def _llama(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "out_bias": config.attention_bias}


def _qwen2(config: Any) -> dict[str, Any]:
    return {"qkv_bias": True}


def _qwen3(config: Any) -> dict[str, Any]:
    return _llama(config) | {"qk_norm": QKNorm(config.rms_norm_eps)}


def _gated(config: Any) -> dict[str, Any]:
    return _llama(config) | {"qk_norm": QKNorm(config.rms_norm_eps, offset=1.0), "output_gate": True}


def _gemma(config: Any) -> dict[str, Any]:
    q_scaling = math.sqrt(config.query_pre_attn_scalar / config.head_dim)
    return _llama(config) | {"q_scaling": q_scaling, "logit_cap": config.attn_logit_softcapping or 0.0}


def _gemma3(config: Any) -> dict[str, Any]:
    return _gemma(config) | {"qk_norm": QKNorm(config.rms_norm_eps, offset=1.0)}


def _deepseek(config: Any) -> dict[str, Any]:
    sizes = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    return {name: getattr(config, name) for name in sizes} | {"bias": config.attention_bias}


_FAMILIES = {
    "llama": _Family(_llama),
    **dict.fromkeys(("mistral", "ministral3", "mixtral", "phi3"), _Family(lambda config: {}, "all")),
    "qwen2": _Family(_qwen2, "marks"),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), _Family(_qwen2, "marks", ((16, 24, 24), False))),
    "qwen3": _Family(_qwen3, "marks", heeds=_NORMED),
    "qwen3_moe": _Family(_qwen3, "all", heeds=_NORMED),
    "qwen3_vl_text": _Family(_qwen3, mrope=((24, 20, 20), True), heeds=_NORMED),
    "qwen3_next": _Family(_gated, heeds=_GATED),
    "qwen3_5_text": _Family(_gated, mrope=((11, 11, 10), True), heeds=_GATED),
    "gpt_oss": _Family(lambda config: _llama(config) | {"sinks": True}, "marks"),
    "gemma2": _Family(_gemma, "marks", heeds=_GEMMA),
    "gemma3_text": _Family(_gemma3, "marks", heeds=("query_pre_attn_scalar", *_NORMED)),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "mistral4"), _Family(_deepseek, heeds=("rope_interleave",))),
}


def _refuse_foreign_keys(whole: Any, family: _Family) -> None:
    config = whole.get_text_config()
    saved, outer = config.to_dict(), whole.to_dict()
    for key in _FOREIGN:
        if outer.get(key) and outer[key] != saved.get(key):
            raise ValueError(f"config: {key} stands beside text_config, where nothing reads it; put it in there")
        if saved.get(key) and key not in family.heeds:
            raise ValueError(f"config: {key} is set, but {config.model_type} has no such thing; use Attention itself")
        if saved.get(key) is False and key in family.heeds and key in _GATED:
            raise ValueError(f"config: {key} is false, but {config.model_type} always has it; use Attention itself")


def _window(config: Any, family: _Family, kind: str) -> int | None:
    """How many keys a layer of this kind sees, or None for all."""
    if kind not in ("full_attention", "sliding_attention"):
        raise ValueError(f"config: layer_types has {kind!r}, which {config.model_type} lacks; use Attention itself")
    window = getattr(config, "sliding_window", None)
    marked, is_listed = kind == "sliding_attention", bool(getattr(config, "layer_types", None))
    if family.slides == "none" and (marked or (window and getattr(config, "use_sliding_window", True))):
        key = "layer_types" if marked else "sliding_window"
        raise ValueError(f"config: {key} asks for a window, which {config.model_type} lacks; use Attention itself")
    if family.slides == "all" and window and is_listed and not marked:
        raise ValueError(f"config: layer_types has full layers, but {config.model_type}'s sliding_window is for all")
    if marked and not window:
        raise ValueError(f"config: layer_types has sliding layers, but sliding_window is {window}")
    return window if marked or family.slides == "all" else None


def _rope_parameters(whole: Any, layer_type: str | None) -> dict[str, Any]:
    """The language model's, with the overrides that users put beside a multimodal config's `text_config`."""
    own = whole.get_text_config().rope_parameters
    outer = {key: value for key, value in (getattr(whole, "rope_parameters", None) or {}).items() if value is not None}
    return own.get(layer_type, own) | outer


def _yarn_on_scores(rope: Mapping[str, Any], config: Any) -> float:
    """MLA puts YaRN's factor for all features, squared, on the scores. The table holds the rest."""
    if not (weight := rope.get("mscale_all_dim")):
        return 1.0
    factor = rope.get("factor") or config.max_position_embeddings / rope[_ORIGINAL]
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _llama_4_scaling(rope: Mapping[str, Any], whole: Any) -> tuple[float, int] | None:
    """transformers has it among the RoPE parameters, and Mistral's own configs have it apart."""
    inside = None
    if beta := rope.get("llama_4_scaling_beta"):
        if not rope.get(_ORIGINAL):
            raise ValueError(f"config: llama_4_scaling_beta needs {_ORIGINAL} beside it")
        inside = beta, rope[_ORIGINAL]
    outer, own = (getattr(part, "llama_4_scaling", None) for part in (whole, whole.get_text_config()))
    if outer and own and outer != own:
        raise ValueError(f"config: llama_4_scaling = {outer} conflicts with text_config.llama_4_scaling = {own}")
    if not (apart := own or outer):
        return inside
    if set(apart) != {"beta", _ORIGINAL}:
        raise ValueError(f"config: llama_4_scaling: expected the keys beta and {_ORIGINAL}, got {apart}")
    if inside not in (None, scaling := (apart["beta"], apart[_ORIGINAL])):
        raise ValueError(f"config: llama_4_scaling = {apart} conflicts with llama_4_scaling_beta = {inside}")
    return scaling


def _without_query_scaling(saved: Any) -> Any:
    """The layer applies it, so the table's builder has nothing to warn of."""
    if not isinstance(saved, Mapping):
        return saved
    dropped = ("llama_4_scaling", "llama_4_scaling_beta")
    return {key: _without_query_scaling(value) for key, value in saved.items() if key not in dropped}


def _rope(whole: Any, family: _Family, layer_type: str | None, length: int | None, device: Any) -> Rope:
    table = _build_table(_without_query_scaling(whole.to_dict()), length=length, layer_type=layer_type, device=device)
    config, rope = whole.get_text_config(), _rope_parameters(whole, layer_type)
    section, interleaved = family.mrope or (None, False)
    for key in ("mrope_interleaved", "interleaved"):
        if family.mrope and rope.get(key) not in (None, interleaved):
            raise ValueError(f"config: {key} is {rope[key]}, which {config.model_type} does not offer")
    if family.mrope is None:
        interleaved = bool(rope.get("mrope_interleaved"))
    return Rope(
        table,
        is_neox=not (family.arguments is _deepseek and getattr(config, "rope_interleave", True)),
        mrope_section=rope.get("mrope_section", section),
        mrope_interleaved=interleaved,
        llama_4_scaling=_llama_4_scaling(rope, whole),
    )


def attention_layers(
    config: Any, indices: Iterable[int] | None = None, *, length: int | None = None, **arguments: Any
) -> dict[int, Attention | LatentAttention]:
    """The attention layers of a transformers 5 config object, by index, without weights. They share RoPE tables.

    A model type that is not known here is an error, since a config does not say all that its model does. So is a key
    that asks for something which the model type's layers lack.

    Args:
        indices: the layers to build, by default all. Those with linear attention are left out.
        length: the positions that RoPE covers, as in `attention.build_rope_table`.
        arguments: further ones for each layer, such as `parallel`, `device` and `dtype`.
    """
    if not hasattr(config, "get_text_config"):
        raise TypeError(f"config: expected a transformers config object, got {type(config).__name__}")
    whole, config = config, config.get_text_config()
    if (family := _FAMILIES.get(config.model_type)) is None:
        raise ValueError(f"config: unknown model_type {config.model_type!r}; the known ones are {', '.join(_FAMILIES)}")
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        raise ValueError("config: expected a causal model; build a bidirectional one's layers with Attention")
    _refuse_foreign_keys(whole, family)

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
            ropes[table] = _rope(whole, family, table, length, arguments.get("device"))
        own: dict[str, Any] = family.arguments(config) | {"rope": ropes[table]}
        if window := _window(config, family, kind):
            own["window_left"] = window - 1
        sizes = config.hidden_size, config.num_attention_heads
        if family.arguments is _deepseek:
            own["q_scaling"] = _yarn_on_scores(_rope_parameters(whole, table), config) ** -2
            layers[index] = LatentAttention(*sizes, **own | arguments)
        else:
            head_dim = getattr(config, "head_dim", None)
            layers[index] = Attention(*sizes, config.num_key_value_heads, head_dim, **own | arguments)
    return layers
