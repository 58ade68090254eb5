"""The RoPE that a config describes, and what it does to the queries and the scores."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any

from kernelcat import get_kernel
from kernelcat.layers.attention.parts import Rope

_build_table = get_kernel("attention.build_rope_table")

_ORIGINAL = "original_max_position_embeddings"
BLOCKS = ("rope_parameters", "rope_scaling")


def rope_parameters(whole: Any, saved: Mapping[str, Any], layer_type: str | None) -> dict[str, Any]:
    """The language model's, with those that users add beside them or beside a multimodal config's `text_config`.

    The table's builder refuses any that conflict.
    """
    own = whole.get_text_config().rope_parameters
    blocks = [part.get(name) or {} for name in BLOCKS for part in (saved.get("text_config") or {}, saved)]
    added = {key: value for block in blocks for key, value in block.items() if value is not None}
    return own.get(layer_type, own) | added


def yarn_on_scores(rope: Mapping[str, Any], config: Any) -> float:
    """MLA puts YaRN's factor for all features, squared, on the scores. The table holds the rest."""
    if not (weight := rope.get("mscale_all_dim")):
        return 1.0
    factor = rope.get("factor") or (longest := config.max_position_embeddings) / rope.get(_ORIGINAL, longest)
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


def build_rope(
    whole: Any,
    saved: Mapping[str, Any],
    layer_type: str | None,
    is_neox: bool,
    mrope: tuple[tuple[int, int, int], bool] | None,
    length: int | None,
    device: Any,
) -> Rope:
    """`mrope` is the family's default sections of multimodal RoPE, and whether they are interleaved."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*llama_4_scaling")  # The layer applies it.
        table = _build_table(saved, length=length, layer_type=layer_type, device=device)
    config, rope = whole.get_text_config(), rope_parameters(whole, saved, layer_type)
    section, interleaved = mrope or (None, False)
    for key in ("mrope_interleaved", "interleaved"):
        if mrope and rope.get(key) not in (None, interleaved):
            raise ValueError(f"config: {key} is {rope[key]}, which {config.model_type} does not offer")
    if mrope is None:
        interleaved = bool(rope.get("mrope_interleaved"))
    return Rope(
        table,
        is_neox=is_neox,
        mrope_section=rope.get("mrope_section", section),
        mrope_interleaved=interleaved,
        llama_4_scaling=_llama_4_scaling(rope, whole),
    )
