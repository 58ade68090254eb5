"""Finding the language model in a config, and what its model type adds to the values that were saved.

`model_defaults.json` has, for each model type of transformers, the values that its config class assumes:
- sizes, under their usual keys;
- `base` and `share`, for a missing `rope_theta` and `partial_rotary_factor`, perhaps by type of layer;
- `rope_parameters`, for a config that has none;
- `axial`, for a vision encoder;
- `text`, for a multimodal model: the type of its language model.
`python -m tests.rope.transformers_models` writes that file.
"""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelcat.ops.common.checks import fail
from kernelcat.ops.rope.config_keys import (
    BLOCKS,
    BY_LAYER,
    ORIGINAL_LENGTH,
    SPELLINGS,
    agreed,
    conflict,
    is_about_rope,
    positive,
    refuse_misspellings,
    refuse_unknown_keys,
)

_LANGUAGE_MODELS = ("llm_config", "language_config", "thinker_config", "vlm_config", "decoder", "decoder_config")
# The RoPE keys beside these models' `text_config` are those of their audio or image adapter.
_OWN_OUTER_ROPE = ("musicflamingo", "molmo3")
# Beside `text_config` these are about the language model too. Other sizes there may be those of another part.
_NEVER_NULL = (*SPELLINGS["rope_theta"], *SPELLINGS["partial_rotary_factor"], ORIGINAL_LENGTH)
_OVERRIDES = (
    *(*_NEVER_NULL, *SPELLINGS["local_rope_theta"], *SPELLINGS["rotary_dim"], *BY_LAYER),
    *("qk_rope_head_dim", "head_dim", "max_position_embeddings", "max_trained_positions", "llama_4_scaling"),
)
# Keys that these models' configs carry, and that neither transformers nor vLLM reads.
_UNREAD = {"minimax_m3_vl_text": "rotary_dim", "nomic_bert": "rotary_scaling_factor"}
# These classes save their own default for `rope_theta` beside this entry of `rope_parameters`, which outranks it.
_SAVE_DEFAULT_BASE = {"bailing_hybrid": "rope_theta", "cohere2_moe": "rope_theta", "deepseek_v4": "main"}

_NO_TABLE = {
    **dict.fromkeys(("nemotron_h", "nemotron_h_puzzle", "jamba"), "has no RoPE, whatever keys its config has"),
    **dict.fromkeys(
        ("dinov3_vit", "eomt_dinov3", "sapiens2", "esmfold2", "vjepa2"),
        "rotates by coordinates in space, not by the rows of a table",
    ),
}
_MISTRAL_YARN = {"factor": "factor", ORIGINAL_LENGTH: ORIGINAL_LENGTH, "beta": "beta_fast", "alpha": "beta_slow"}


@dataclass(frozen=True)
class Model:
    """A language model's config.

    Attributes:
        name: its model type, or "" if it has none.
        values: what was saved, nulls included.
        defaults: what its class assumes.
        blocks: its dicts of RoPE parameters, by where they stand. Those that users add to override others come last.
    """

    name: str
    values: dict[str, Any]
    defaults: Mapping[str, Any]
    blocks: dict[str, Mapping[str, Any]]


@functools.cache
def _model_defaults() -> dict[str, dict[str, Any]]:
    return json.loads(Path(__file__).with_name("model_defaults.json").read_bytes())


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    for key, value in pairs:
        if value is not values[key] and value != values[key]:
            raise conflict(key, value, f"a later {key}", values[key])
    return values


def _read_file(path: str | os.PathLike[str]) -> Any:
    try:
        return json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
    except (OSError, UnicodeError, json.JSONDecodeError) as error:
        raise ValueError(f"config: cannot read {os.fspath(path)!r} as JSON: {error}") from None


def _as_dict(name: str, config: Any) -> dict[str, Any]:
    if isinstance(config, Mapping):
        return dict(config)
    if not hasattr(config, "__dict__"):
        fail(name, "a dict or a config object", type(config).__name__)
    return dict(config.to_dict() if hasattr(config, "to_dict") else vars(config))


def _mentions_rope(values: Any) -> bool:
    return isinstance(values, Mapping) and any(is_about_rope(k) or _mentions_rope(v) for k, v in values.items())


def _inner_key(values: Mapping[str, Any]) -> str | None:
    """The key of the part that holds the language model, or None if `values` are the model's own."""
    if values.get("text_config") is not None:
        return "text_config"
    if (name := str(values.get("model_type"))) in _model_defaults() or name in _NO_TABLE:
        return None
    if any(key in values for key in (*SPELLINGS["num_attention_heads"], "head_dim")):
        return None
    parts = [key for key, part in values.items() if str(key).endswith("_config") and _mentions_rope(part)]
    parts = [key for key in _LANGUAGE_MODELS if values.get(key)][:1] or parts
    if len(parts) > 1:
        raise ValueError(f"config: {' and '.join(parts)} each have RoPE; pass one of them")
    return parts[0] if parts else None


def _blocks(values: Mapping[str, Any], path: str) -> dict[str, Mapping[str, Any]]:
    for key in (*BLOCKS, "yarn", "swa_rope_parameters"):
        if not isinstance(values.get(key), (Mapping, type(None))):
            fail(f"config: {path}{key}", "a dict", repr(values[key]))
    blocks = {path + key: values[key] for key in BLOCKS if values.get(key)}
    if yarn := values.get("yarn"):  # as in Mistral's params.json
        renamed = {_MISTRAL_YARN.get(key, key): value for key, value in yarn.items() if key != "apply_scale"}
        gain = {} if yarn.get("apply_scale", True) else {"attention_factor": 1.0}
        blocks[path + "yarn"] = {"rope_type": "yarn", **renamed, **gain}
    return blocks


def _settle_oddities(name: str, values: dict[str, Any], defaults: Mapping[str, Any], blocks: Mapping[str, Any]) -> None:
    """Put what single model types say in their own way into the usual keys."""
    values.pop(_UNREAD.get(name, ""), None)
    outranked = name in _SAVE_DEFAULT_BASE and any(_SAVE_DEFAULT_BASE[name] in block for block in blocks.values())
    if outranked and values.get("rope_theta") == defaults["base"]:
        del values["rope_theta"]
    if values.get("use_mla") is False or values.get("qk_rope_head_dim") == values.get("qk_nope_head_dim") == 0:
        # DeepSeek's small models have plain heads, and keep MLA's keys.
        values.pop("qk_rope_head_dim", None)
        values["use_mla"] = False
    if name == "cohere2_moe" and values.get("rope_scaling"):
        raise ValueError("config: cohere2_moe's class drops rope_scaling; put the scaling in rope_parameters")
    if name == "chatglm":
        base = 10000 * positive("rope_ratio", values.pop("rope_ratio", 1))
        values["rope_theta"] = agreed({"10000 * rope_ratio": base, "rope_theta": values.get("rope_theta")})
        values.setdefault("partial_rotary_factor", 0.5)
    if name == "dbrx" and (base := _as_dict("config: attn_config", values.get("attn_config") or {}).get("rope_theta")):
        values["rope_theta"] = agreed({"attn_config.rope_theta": base, "rope_theta": values.get("rope_theta")})
    if name == "zamba2" and values.get("use_long_context"):
        values["max_position_embeddings"] = 16384


def _refuse_models_without_rope(name: str, values: Mapping[str, Any]) -> None:
    if name in _NO_TABLE:
        raise ValueError(f"config: the model_type {name!r} {_NO_TABLE[name]}")
    for key in ("alibi", "mla_use_nope"):
        if values.get(key):
            raise ValueError(f"config: {key} is set, so the model has no RoPE")
    if name == "kimi_linear" and values.get("mla_use_nope") is None:
        raise ValueError("config: the model_type 'kimi_linear' has no RoPE, unless mla_use_nope is false")
    if values.get("qk_rope_head_dim") == 0:
        raise ValueError("config: qk_rope_head_dim is 0, so the model has no RoPE")


def read_model(config: Any) -> Model:
    values = _as_dict("config", _read_file(config) if isinstance(config, (str, os.PathLike)) else config)
    known, name, path = _model_defaults(), "", ""
    blocks: dict[str, Mapping[str, Any]] = {}
    while True:
        refuse_misspellings(values)
        name = str(values.get("model_type") or known.get(name, {}).get("text", name))
        if name not in known and (meant := name.strip().lower()) in known:
            raise ValueError(f"config: unknown model_type {name!r}; did you mean {meant!r}?")
        if (key := _inner_key(values)) is None:
            break
        outer, values = values, _as_dict(f"config: {key}", values[key])
        if name not in _OWN_OUTER_ROPE:
            # Users put their overrides at the top level, also where the model's own keys are further down.
            blocks = _blocks(outer, path) | blocks
            refuse_unknown_keys(outer)
            for shared in _OVERRIDES:
                if outer.get(shared) is not None or (shared in outer and shared in _NEVER_NULL):
                    stated = {path + shared: outer[shared], f"{path}{key}.{shared}": values.get(shared)}
                    values[shared] = agreed(stated) if any(stated.values()) else outer[shared]
        path += f"{key}."

    name = known.get(name, {}).get("text", name)  # Older multimodal configs are flat.
    # A dict without a model type is taken to be the original RoPE.
    defaults, blocks = known.get(name, {}) if name else {"base": 10000.0}, _blocks(values, path) | blocks
    _settle_oddities(name, values, defaults, blocks)
    _refuse_models_without_rope(name, values)
    refuse_unknown_keys(values)
    return Model(name, values, defaults, blocks)
