"""The recipes of the layers in which an indexer chooses the keys."""

from __future__ import annotations

from typing import Any

from kernelcat.layers.models import dense
from kernelcat.layers.models.dense import Trait, combined, fixed
from kernelcat.layers.models.family import INDEXED, Recipe, Site
from kernelcat.layers.sparse.indexed_latent import IndexedLatentAttention
from kernelcat.layers.sparse.indexed_standard import IndexedAttention
from kernelcat.layers.sparse.indexer import Indexer


def _latent(*traits: Trait) -> Recipe:
    return Recipe(IndexedLatentAttention, combined(dense.latent_sizes, dense.window, *traits))


def _indexer(config: Any, **form: Any) -> Indexer:
    return Indexer(config.index_n_heads, config.index_head_dim, config.index_topk, **form)


def _shared(site: Site) -> dict[str, Any]:
    """A "shared" layer takes the selection of the last "full" one before it."""
    kinds = site.model.family.kinds(site.config)
    if len(types := site.config.indexer_types) < site.config.num_hidden_layers or set(types) - {"full", "shared"}:
        raise ValueError(f"config: indexer_types: expected 'full' or 'shared' for each layer, got {types}")
    layers = [index for index in range(site.config.num_hidden_layers) if kinds[index] == INDEXED]
    if types[site.index] == "full":
        following = [index for index in layers if index > site.index]
        return {"handover": site.handover(site.index)} if following and types[following[0]] == "shared" else {}
    if not (sources := [index for index in layers if index < site.index and types[index] == "full"]):
        raise ValueError(f"config: indexer_types: layer {site.index} is shared, but no indexer comes before it")
    return {"indexer": None, "handover": site.handover(sources[-1])}


def _glm5_next(site: Site) -> dict[str, Any]:
    config = site.config
    indexer = _indexer(config, group_size=config.index_kpool, with_tail=config.index_kpool_always_select_tail)
    return {"indexer": indexer, "rope": None, "norm_eps": config.rms_norm_eps}


def _qwen4(site: Site) -> dict[str, Any]:
    config = site.config
    sizes = config.indexer_n_heads, config.indexer_head_dim, config.indexer_budget
    if None in sizes:
        raise ValueError("config: expected the indexer's sizes: indexer_n_heads, indexer_head_dim and indexer_budget")
    return {"indexer": Indexer(*sizes, group_size=config.indexer_compress_ratio)}


DEEPSEEK_V32 = _latent(dense.latent_rope, lambda site: {"indexer": _indexer(site.config)})
GLM5 = _latent(dense.latent_rope, lambda site: {"indexer": _indexer(site.config, is_neox=False)}, _shared)
GLM5_NEXT = _latent(_glm5_next, _shared)
_QWEN4_TRAITS = dense.partial_rope, dense.biases, dense.gemma_qk_norm, fixed(output_gate=True), _qwen4
QWEN4 = Recipe(IndexedAttention, combined(dense.heads, dense.window, *_QWEN4_TRAITS))


def deepseek_v32_implied(config: Any) -> dict[str, Any]:
    sharing = {"index_topk_freq": 1, "index_topk_pattern": None, "indexer_types": ["full"] * config.num_hidden_layers}
    return {"rope_interleave": True, "indexer_rope_interleave": False, "index_kpool": 1, **sharing}


def glm5_implied(config: Any) -> dict[str, Any]:
    return {"rope_interleave": True, "indexer_rope_interleave": True, "index_kpool": 1}
