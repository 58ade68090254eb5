"""The keys by which configs describe RoPE, in all their spellings, and the checks on any one of them."""

from __future__ import annotations

import difflib
import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

from kernelcat.ops.common.checks import fail

SPELLINGS = {
    "rope_theta": ("rope_theta", "rotary_emb_base", "rotary_embedding_base", "global_rope_theta"),
    "local_rope_theta": ("rope_local_base_freq", "local_rope_theta", "rope_local_theta", "swa_rope_theta"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct", "rotary_emb_fraction"),
    "rotary_dim": ("rotary_dim", "rotary_emb_dim", "attn_rotary_emb", "rope_head_dim", "qk_rope_dim"),
    "hidden_size": ("hidden_size", "n_embd", "d_model", "dim"),
    "num_attention_heads": ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_num_attention_heads"),
    # These two are in order of rank, since a config may have several with different meanings.
    "head_dim": ("head_dim", "attention_head_dim", "kv_channels"),
    "max_position_embeddings": (
        *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length"),
        "max_source_positions",
    ),
}
ORIGINAL_LENGTH = "original_max_position_embeddings"
BLOCKS = ("rope_parameters", "rope_scaling")

# Keys that give some layers another table than the rest.
BY_LAYER = (
    *("per_layer_config", "layer_rope_theta", "partial_rotary_factors", "rope_scaling_layers", "yarn_only_types"),
    *("global_head_dim", "swa_head_dim", "swa_qk_rope_head_dim", "swa_rope_parameters", "compress_rope_theta"),
)
# These say how a model uses its table, not what the table holds.
USAGE = (
    *("mrope_section", "mrope_interleaved", "xdrope_section", "interleaved", "rope_interleave", "rope_interleaved"),
    *("indexer_rope_interleave", "rotary_emb_interleaved", "original_rope", "rotary_value", "llama_4_scaling_beta"),
    *("no_rope_layers", "no_rope_layer_interval", "no_rope_layer_indices", "use_rope_layers"),
    "rope_use_fp32_in_outer_product",
)
SWITCHES = ("rotary", "use_rope", "use_mem_rope", "use_rotary_embedding")

_KNOWN = {
    *(*BLOCKS, *BY_LAYER, *USAGE, *SWITCHES, ORIGINAL_LENGTH, "qk_rope_head_dim", "max_trained_positions"),
    *("model_type", "text_config", "layer_types", "llama_4_scaling"),
}.union(*SPELLINGS.values())
# Where one of these is missing, a default takes its place, so a slip of the hand would go unnoticed.
_DEFAULTED = (
    *(*BLOCKS, ORIGINAL_LENGTH, "rope_theta", "partial_rotary_factor", "head_dim", "hidden_size"),
    *("num_attention_heads", "max_position_embeddings", "text_config", "model_type"),
)
# The start of a key that is about another part of the model.
_OTHER_PARTS = ("vision_", "audio_", "memory_attention_")


def _letters(key: str) -> str:
    return re.sub("[^a-z0-9]", "", key.lower())


_BY_LETTERS = {_letters(key): key for key in _KNOWN}


def is_about_rope(key: object) -> bool:
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+", str(key).replace("RoPE", "Rope"))
    return not {"rope", "rotary", "theta"}.isdisjoint(word.lower() for word in words)


def _one_slip_apart(name: str, other: str) -> bool:
    """Whether a letter is missing, added, wrong or swapped with its neighbour."""
    if abs(len(name) - len(other)) > 1 or len(set(name) ^ set(other)) > 2:
        return False
    shared = sum(match.size for match in difflib.SequenceMatcher(None, name, other).get_matching_blocks())
    return shared >= max(len(name), len(other)) - 1


def refuse_misspellings(values: Mapping[str, Any]) -> None:
    missing = [_letters(key) for key in _DEFAULTED if values.get(key) is None]
    for key in map(str, values):
        if key in _KNOWN:
            continue
        meant = _BY_LETTERS.get(_letters(key))
        close = [_letters(key)] if meant and (is_about_rope(meant) or meant not in values) else []
        # `v_head_dim` is no slip for `head_dim`.
        if not close and not any(key.endswith(f"_{name}") for name in _DEFAULTED):
            close = [name for name in missing if _one_slip_apart(name, _letters(key))]
        if close:
            raise ValueError(f"config: unknown key {key!r}; did you mean {_BY_LETTERS[close[0]]!r}?")


def refuse_unknown_keys(values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        unknown = is_about_rope(key) and key not in _KNOWN and not str(key).startswith(_OTHER_PARTS)
        if unknown and value is not None and value is not False:
            raise ValueError(f"config: unknown RoPE key {key!r}; remove it if it has no effect on the table")


def spelt(values: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The entries of `values` under any spelling of `name`."""
    return {key: values[key] for key in SPELLINGS[name] if key in values}


def conflict(first: str, value: object, second: str, other: object) -> ValueError:
    return ValueError(f"config: {first} = {value!r} conflicts with {second} = {other!r}; keep one of them")


def agreed(stated: Mapping[str, Any], default: Any = None) -> Any:
    """The one value that all these keys state, or `default` if there are no keys. A null is not a value."""
    given = [(key, value) for key, value in stated.items() if value is not None]
    if stated and not given:
        fail(f"config: {next(iter(stated))}", "a value", "null")
    for key, value in given[1:]:
        if value != given[0][1]:
            raise conflict(*given[0], key, value)
    return given[0][1] if given else default


def positive(name: str, value: Any, *, whole: bool = False) -> Any:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 < value < math.inf or (whole and value % 1):
        fail(f"config: {name}", f"a positive {'integer' if whole else 'number'}", repr(value))
    return int(value) if whole else value
