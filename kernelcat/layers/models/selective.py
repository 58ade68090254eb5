"""The recipes of MiniMax-M3's block selection and of DeepSeek-V4's compressed layers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kernelcat.layers.models import dense
from kernelcat.layers.models.family import INDEXED, Family, Recipe, Site
from kernelcat.layers.models.keys import NORMED
from kernelcat.layers.sparse.compressed import CompressedAttention
from kernelcat.layers.sparse.indexed_blocks import BlockIndexedAttention

_SLIDING, _SPARSE, _HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
# The entries of MiniMax-M3's `sparse_attention_config` that transformers drops, and the value that each then has.
_M3_FIXED = {"sparse_init_block": 0, "sparse_score_type": "max", "use_sparse_attention": True}


def check_sparse_attention_config(saved: Mapping[str, Any]) -> None:
    """Check a `config.json` before transformers reads it."""
    given = (saved.get("text_config") or saved).get("sparse_attention_config") or {}
    for key, value in _M3_FIXED.items():
        if given.get(key, value) != value:
            raise ValueError(f"config: sparse_attention_config: {key} is {given[key]!r}, but can only be {value!r}")
    layers = zip(given.get("sparse_attention_freq", ()), given.get("sparse_disable_index_value", ()), strict=False)
    if any(is_sparse and not disabled for is_sparse, disabled in layers):
        raise ValueError("config: sparse_attention_config: expected sparse_disable_index_value in every sparse layer")


def _blocks(site: Site) -> dict[str, Any]:
    config = site.config
    if config.index_n_heads != config.num_key_value_heads:
        raise ValueError(f"config: index_n_heads: expected one for each KV head, got {config.index_n_heads}")
    sizes = {"index_dim": config.index_head_dim, "block_size": config.index_block_size}
    return sizes | {"top_blocks": config.index_topk_blocks, "local_blocks": config.index_local_blocks}


def _compressed(site: Site) -> dict[str, Any]:
    config = site.config
    sizes = ("hidden_size", "head_dim", "q_lora_rank", "o_groups", "o_lora_rank")
    arguments = {name: getattr(config, name) for name in sizes} | {"num_heads": config.num_attention_heads}
    arguments |= {"window": config.sliding_window, "norm_eps": config.rms_norm_eps}
    arguments["rope"] = site.rope("main" if site.kind == _SLIDING else "compress")
    if site.kind != _SLIDING:
        arguments["group_size"] = config.compress_rates[site.kind]
    if site.kind == _SPARSE:
        arguments |= {"index_heads": config.index_n_heads, "index_dim": config.index_head_dim}
        arguments["index_top_k"] = config.index_topk
    return arguments


_M3_TRAITS = dense.partial_rope, dense.gemma_qk_norm

MINIMAX_M3 = Family(
    "MiniMax-M3",
    {
        "full_attention": dense.attention(*_M3_TRAITS),
        INDEXED: Recipe(BlockIndexedAttention, dense.combined(dense.heads, dense.window, *_M3_TRAITS, _blocks)),
    },
    heeds=NORMED,
    implied=lambda config: {
        "qk_norm_type": "per_head",
        "use_gemma_norm": True,
        "attention_output_gate": False,
        "attention_bias": False,
    },
)

DEEPSEEK_V4 = Family(
    "DeepSeek-V4",
    dict.fromkeys((_SLIDING, _SPARSE, _HEAVY), Recipe(CompressedAttention, _compressed)),
    is_neox=False,
    heeds=("index_topk",),
    implied=lambda config: {"num_key_value_heads": 1, "attention_bias": False},
)
