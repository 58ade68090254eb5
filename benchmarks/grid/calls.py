"""A cell as calls of one of our ops, one for each of several layers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from benchmarks.grid.cells import CONTEXT, LATENT_DIM, LATENT_V_DIM, TOP_K, Cell, Paged, Sparse, Vision

Call = dict[str, Any]

PAGED, SPARSE, PLAIN = "attention.paged_attention", "attention.triton_sparse_mla_fwd", "attention.attention"
# Layers are added until a pass over them reads several times the L2 cache, or they fill too much memory.
_BYTES_READ, _BYTES_HELD, _MOST_LAYERS = 2e8, 3e9, 16
# A sparse step's tokens come from a few long requests, and its lists of keys repeat after a while.
_SPARSE_REQUESTS, _SPARSE_LISTS = 4, 64


def op_of(cell: Cell) -> str:
    return {Paged: PAGED, Sparse: SPARSE, Vision: PLAIN}[type(cell.layer)]


def layers_to_time(cell: Cell) -> int:
    """A server reads each layer's cache once in a step, and so never finds it in L2."""
    if not isinstance(layer := cell.layer, Paged):
        return 2
    reach = layer.window_left if layer.window_left >= 0 else CONTEXT
    read = sum(min(cached, reach) + new for cached, new in cell.requests) * layer.token_bytes
    held = sum(map(sum, cell.requests)) * layer.token_bytes
    return max(2, min(_MOST_LAYERS, int(_BYTES_READ / read), int(_BYTES_HELD / held)))


def _random(*shape: int, fp8: bool = False) -> Tensor:
    values = torch.randn(shape, dtype=torch.bfloat16)
    return values.to(torch.float8_e4m3fn) if fp8 else values


def _integers(values: Iterable[Any]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32)


def _offsets(lengths: Iterable[int]) -> Tensor:
    return _integers(itertools.accumulate(lengths, initial=0))


def _binary_trees(sizes: Iterable[int]) -> Call:
    """Token `t` is a child of token `(t - 1) // 2`, and sees itself and its ancestors."""
    masks = []
    for size in sizes:
        tree = [1]
        for token in range(1, size):
            tree.append(tree[(token - 1) // 2] | 1 << token)
        masks += tree
    depths = (mask.bit_count() - 1 for mask in masks)
    return {"tree_mask": _integers([mask] for mask in masks), "position_offsets": _integers(depths)}


def _paged(cell: Cell, layer: Paged, layers: int) -> list[Call]:
    new, lengths = [new for _, new in cell.requests], [sum(request) for request in cell.requests]
    pages = [-(-length // layer.page_size) for length in lengths]
    used = torch.arange(CONTEXT // layer.page_size) < _integers(pages)[:, None]
    tables = torch.zeros_like(used, dtype=torch.int32).masked_scatter_(used, torch.randperm(sum(pages)).int())
    shared = {
        "q": _random(sum(new), layer.heads, layer.dim, fp8=layer.fp8_queries),
        "block_tables": tables,
        "cu_seqlens_q": _offsets(new),
        "seq_lens": _integers(lengths),
        "max_seqlen_q": max(new),
        "window_left": layer.window_left,
        "sinks": _random(layer.heads) if layer.sinks else None,
    } | (_binary_trees(new) if cell.tree else {})
    shape = layers, sum(pages), layer.page_size, layer.kv_heads, layer.dim
    keys = _random(*shape, fp8=layer.fp8_cache)
    values = keys[..., :LATENT_V_DIM] if layer.is_mla else _random(*shape, fp8=layer.fp8_cache)
    return [shared | {"k_cache": k, "v_cache": v} for k, v in zip(keys, values, strict=True)]


def _sparse(cell: Cell, layer: Sparse, layers: int) -> list[Call]:
    tokens = len(cell.requests)
    starts = torch.arange(_SPARSE_LISTS) % _SPARSE_REQUESTS * CONTEXT
    lists = torch.rand(_SPARSE_LISTS, CONTEXT).argsort()[:, :TOP_K] + starts[:, None]
    q = _random(tokens, layer.heads, LATENT_DIM)
    shared = {
        "q_nope": q[..., :LATENT_V_DIM],
        "q_rope": q[..., LATENT_V_DIM:],
        "indices": lists[torch.arange(tokens) % _SPARSE_LISTS, None].int(),
        "sm_scale": LATENT_DIM**-0.5,
    }
    return [shared | {"kv": kv} for kv in _random(layers, _SPARSE_REQUESTS * CONTEXT, 1, LATENT_DIM)]


def _vision(cell: Cell, layer: Vision, layers: int) -> list[Call]:
    patches = [new for _, new in cell.requests]
    offsets = _offsets(patches)
    shared = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": max(patches), "causal": False}
    return [shared | {"q": q, "k": k, "v": v} for q, k, v in _random(layers, 3, sum(patches), layer.heads, layer.dim)]


def calls_of(cell: Cell, layers: int, device: str) -> list[Call]:
    """The calls differ only in their layer's keys and values. Pages are shuffled."""
    torch.manual_seed(0)
    with torch.device(device):
        match cell.layer:
            case Paged():
                return _paged(cell, cell.layer, layers)
            case Sparse():
                return _sparse(cell, cell.layer, layers)
            case Vision():
                return _vision(cell, cell.layer, layers)


def longest_request(call: Call) -> tuple[Call, slice]:
    """A paged call cut down to its longest request, and that request's rows of the output."""
    request = int(call["seq_lens"].argmax())
    bounds = call["cu_seqlens_q"][request : request + 2]
    rows = slice(*bounds.tolist())
    by_request = {name: call[name][request : request + 1] for name in ("block_tables", "seq_lens")}
    by_token = {name: call[name][rows] for name in ("q", "tree_mask", "position_offsets") if name in call}
    return call | by_request | by_token | {"cu_seqlens_q": bounds - bounds[0]}, rows
