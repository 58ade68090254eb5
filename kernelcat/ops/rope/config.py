"""Reading the RoPE settings of a Hugging Face config, in the spellings of transformers 4 and 5.

Whatever might change the table and is not understood is an error: a table that is nearly right goes unnoticed.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kernelcat.ops.checks import fail

# For each type, the parameters that it needs and those that it may have.
_PARAMETERS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "dynamic": (("factor",), ()),
    "yarn": ((), ("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), ()),
    "longrope": (("short_factor", "long_factor"), ("factor", "attention_factor")),
}
_OLD_TYPES = {"su": "longrope", "mrope": "default"}
_SHARED = ("rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
# These say how a model uses its table, not what the table holds.
_USAGE = (
    *("mrope_section", "mrope_interleaved", "interleaved", "rope_interleave", "rope_interleaved"),
    "rotary",
    *("no_rope_layers", "no_rope_layer_interval", "llama_4_scaling_beta", "max_position_embeddings"),
)

_SPELLINGS = {
    "rope_theta": ("rope_theta", "rotary_emb_base", "global_rope_theta"),
    "local_rope_theta": ("rope_local_base_freq", "local_rope_theta"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
    "head_dim": ("qk_rope_head_dim", "head_dim", "attention_head_dim", "kv_channels"),
    "hidden_size": ("hidden_size", "n_embd", "d_model"),
    "num_attention_heads": ("num_attention_heads", "n_head", "n_heads"),
    "max_position_embeddings": ("max_position_embeddings", "n_positions", "max_seq_len"),
}
_TOP_LEVEL = {"rope_parameters", "rope_scaling", "rotary_dim", *_USAGE}.union(*_SPELLINGS.values())

# A saved config may leave a value to its model's class. The base is 10000 for these, which predate the key:
_USUAL_BASE = (None, "llama", "mistral", "falcon", "gptj", "codegen", "gpt_neox", "phi", "phi3", "stablelm", "gemma")
# and these turn only a part of each head, so they must say which:
_PARTIAL = (
    *("gpt_neox", "phi", "persimmon", "stablelm", "nemotron", "recurrent_gemma", "moonshine", "qwen3_next"),
    *("qwen3_5_text", "qwen3_5_moe_text", "glm", "glm4", "glm4_moe", "glm4v_moe_text"),
)


@dataclass(frozen=True)
class RopeSettings:
    """One table's settings. `parameters` are those of its `kind`. A length may be None if `kind` has no use for it."""

    kind: str
    base: float
    dim: int
    max_length: Any
    original_length: Any
    parameters: Mapping[str, Any]


def _saved_form(config: Any) -> dict[str, Any]:
    """The language model's values, without those that are None."""
    if not isinstance(config, Mapping):
        if not hasattr(config, "__dict__"):
            fail("config", "a dict or a config object", type(config).__name__)
        config = config.to_dict() if hasattr(config, "to_dict") else vars(config)
    values = {key: value for key, value in config.items() if value is not None}
    return _saved_form(values["text_config"]) if "text_config" in values else values


def _find(values: Mapping[str, Any], name: str) -> Any:
    return next((values[key] for key in _SPELLINGS[name] if key in values), None)


def _positive(name: str, value: Any, *, whole: bool = False) -> Any:
    is_number = isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 < value < math.inf:
        fail(f"config: {name}", f"a positive {'integer' if whole else 'number'}", repr(value))
    return value


def _by_layer_type(values: Mapping[str, Any], block: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The parameters of each layer type, or None if all layers share `block`."""
    if any(isinstance(item, Mapping) for item in block.values()):
        return block
    model, local_base = str(values.get("model_type")), _find(values, "local_rope_theta")
    if local_base is not None or model.startswith("gemma3"):
        scaling = block if "local_rope_theta" in values else {}
        base = _positive("rope_local_base_freq", local_base)
        return {"full_attention": block, "sliding_attention": {**scaling, "rope_theta": base}}
    return {"full_attention": block, "sliding_attention": {}} if model == "olmo3" and block else None


def _block(values: Mapping[str, Any], layer_type: str | None) -> dict[str, Any]:
    """The dict of RoPE parameters for this type of layer."""
    block = values.get("rope_scaling") or values.get("rope_parameters") or {}
    if not isinstance(block, Mapping):
        fail("config: rope_scaling or rope_parameters", "a dict", repr(block))
    if (nested := _by_layer_type(values, block)) is not None:
        known = [name for name, item in nested.items() if isinstance(item, Mapping)]
        if layer_type not in known:
            fail("layer_type", f"{' or '.join(map(repr, known))}, whose tables differ in this config", repr(layer_type))
        block = nested[str(layer_type)]
    elif layer_type is not None and layer_type not in values.get("layer_types", [layer_type]):
        fail("layer_type", f"one of the config's layer_types {sorted(set(values['layer_types']))}", repr(layer_type))
    return {key: value for key, value in block.items() if value is not None}


def _rotary_dim(values: Mapping[str, Any], block: Mapping[str, Any]) -> int:
    share = block.get("partial_rotary_factor", _find(values, "partial_rotary_factor"))
    if "qk_rope_head_dim" in values:
        dim = values["qk_rope_head_dim"]
    elif "rotary_dim" in values and share is None:
        dim = values["rotary_dim"]
    else:
        if (head_dim := _find(values, "head_dim")) is None:
            hidden, heads = (
                _positive(f"head_dim or {name}", _find(values, name), whole=True)
                for name in ("hidden_size", "num_attention_heads")
            )
            head_dim = hidden // heads
        if share is None and values.get("model_type") not in _PARTIAL:
            share = 1.0
        if _positive("partial_rotary_factor", share) > 1:
            fail("config: partial_rotary_factor", "at most 1", share)
        dim = int(_positive("head_dim", head_dim, whole=True) * share)
    if _positive("the number of rotated features", dim, whole=True) % 2:
        fail("config: head_dim", "an even number of rotated features", dim)
    return int(dim)


def _check_parameter(name: str, value: Any, dim: int) -> None:
    if name in ("short_factor", "long_factor"):
        if not isinstance(value, (list, tuple)) or len(value) != dim // 2:
            fail(f"config: {name}", f"a list of {dim // 2} numbers", repr(value))
        for item in value:
            _positive(name, item)
    elif name == "truncate":
        if not isinstance(value, bool):
            fail("config: truncate", "True or False", repr(value))
    elif not (name.startswith("mscale") and value == 0):
        _positive(name, value)


def _refuse_unknown_keys(values: Mapping[str, Any]) -> None:
    # DeepSeek-V4 still saves the old key next to the parameters that have replaced it.
    known = _TOP_LEVEL | {"compress_rope_theta"} if "compress" in values.get("rope_parameters", ()) else _TOP_LEVEL
    for key, value in values.items():
        if {"rope", "rotary"} & set(str(key).split("_")) and key not in known and value is not False:
            raise ValueError(f"config: unknown RoPE key {key!r}; remove it if it has no effect on the table")
    for overrides in dict(values.get("per_layer_config", {})).values():
        for key in _TOP_LEVEL.intersection(overrides):
            raise ValueError(f"config: per_layer_config changes {key!r}; pass the config of one layer")


def read_settings(config: Any, layer_type: str | None) -> RopeSettings:
    values = _saved_form(config)
    _refuse_unknown_keys(values)
    block = _block(values, layer_type)
    spelled = str(block.get("rope_type", block.get("type", "default")))
    kind = _OLD_TYPES.get(spelled, spelled)
    if kind == "yarn" and values.get("model_type") == "phi3":
        kind = "longrope"  # its name in Phi-3's first release
    if kind not in _PARAMETERS:
        raise ValueError(f"config: unknown rope_type {spelled!r}; the known ones are {', '.join(_PARAMETERS)}")
    needed, optional = _PARAMETERS[kind]
    for key in block:
        if key not in (*needed, *optional, *_SHARED, *_USAGE):
            raise ValueError(f"config: unknown key {key!r} for rope_type {spelled!r}")

    dim = _rotary_dim(values, block)
    parameters: dict[str, Any] = {key: block.get(key) for key in (*needed, *optional) if key in needed or key in block}
    for name, value in parameters.items():
        _check_parameter(name, value, dim)
    if kind == "llama3" and parameters["high_freq_factor"] < parameters["low_freq_factor"]:
        fail("config: high_freq_factor", "at least low_freq_factor", parameters["high_freq_factor"])
    if kind == "dynamic" and dim == 2:
        fail("config: head_dim", "more than 2 rotated features for rope_type 'dynamic'", dim)

    base = block.get("rope_theta", _find(values, "rope_theta"))
    if base is None and values.get("model_type") in _USUAL_BASE:
        base = 10000.0
    if _positive("rope_theta", base) <= 1:
        fail("config: rope_theta", "a number above 1", base)
    longest, key = _find(values, "max_position_embeddings"), "original_max_position_embeddings"
    # As in transformers, a value at the top level, where Phi-3 keeps it, outranks one among the parameters.
    original = values.get(key, block.get(key, longest))
    if longest is not None or kind == "dynamic" or (kind in ("yarn", "longrope") and "factor" not in parameters):
        _positive("max_position_embeddings", longest, whole=True)
    if kind in ("yarn", "llama3", "longrope"):
        _positive(key, original)
    return RopeSettings(kind, base, dim, longest, original, parameters)
