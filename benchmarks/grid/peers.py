"""The kernels that servers run on Hopper. Each plans once for a step, outside the timing, as an engine has it do."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.grid.calls import Call
from benchmarks.grid.cells import LATENT_DIM, LATENT_V_DIM, Cell, Paged, Sparse, Vision
from benchmarks.peers.base import NotApplicable, require
from benchmarks.peers.flashinfer import reporting_unbuilt_modules, workspace

# Runs a step for one layer's call.
Attend = Callable[[Call], Tensor]

# vLLM fixes FlashAttention 3's splits at this number in a CUDA graph, and captures steps of up to so many tokens.
_GRAPH_SPLITS, _GRAPH_TOKENS = 32, 512


def _flash_attention(cell: Cell, call: Call, splits: int) -> Attend:
    from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func, get_scheduler_metadata

    layer = cell.layer
    if isinstance(layer, Vision) and not splits:
        sizes = (call["max_seqlen_q"], call["cu_seqlens_q"]) * 2
        return lambda own: flash_attn_varlen_func(own["q"], own["k"], own["v"], *sizes, fa_version=3)
    if not isinstance(layer, Paged):
        raise NotApplicable
    q, longest = call["q"], max(map(sum, cell.requests))
    require(not layer.fp8_cache if layer.is_mla else layer.dim <= 256 and layer.fp8_cache == layer.fp8_queries)
    require(not splits or len(q) <= _GRAPH_TOKENS)
    step = {
        "max_seqlen_q": call["max_seqlen_q"],
        "max_seqlen_k": longest,
        "cu_seqlens_q": call["cu_seqlens_q"],
        "causal": True,
        "window_size": (layer.window_left, 0 if layer.window_left >= 0 else -1),
        "num_splits": splits,
    }
    plan = get_scheduler_metadata(
        batch_size=len(cell.requests),
        num_heads_q=layer.heads,
        num_heads_kv=layer.kv_heads,
        headdim=LATENT_DIM - LATENT_V_DIM if layer.is_mla else layer.dim,
        headdim_v=call["v_cache"].shape[-1],
        cache_seqlens=call["seq_lens"],
        qkv_dtype=q.dtype,
        page_size=layer.page_size,
        **step,
    )
    run = functools.partial(
        flash_attn_varlen_func,
        seqused_k=call["seq_lens"],
        block_table=call["block_tables"],
        softmax_scale=layer.dim**-0.5,
        s_aux=call["sinks"],
        scheduler_metadata=plan,
        fa_version=3,
        **step,
    )
    if layer.is_mla:
        latent, rotary = q[..., :LATENT_V_DIM], q[..., LATENT_V_DIM:]
        return lambda own: run(rotary, own["k_cache"][..., LATENT_V_DIM:], own["v_cache"], q_v=latent)
    return lambda own: run(q, own["k_cache"], own["v_cache"])


def _flash_mla(cell: Cell, call: Call) -> Attend:
    from vllm.third_party.flashmla import flash_mla_interface as mla

    layer = cell.layer
    if isinstance(layer, Sparse):
        joined = torch.cat([call["q_nope"], call["q_rope"]], -1)
        return lambda own: mla.flash_mla_sparse_fwd(joined, own["kv"], call["indices"], call["sm_scale"])[0]
    if not isinstance(layer, Paged):
        raise NotApplicable
    require(layer.is_mla, layer.fp8_cache == layer.fp8_queries, len({new for _, new in cell.requests}) == 1)
    q = call["q"].unflatten(0, (len(cell.requests), -1))
    tables, lengths, scale = call["block_tables"], call["seq_lens"], layer.dim**-0.5
    if layer.fp8_cache:
        importlib.import_module("vllm._flashmla_extension_C")
        ops, no_scale = torch.ops._flashmla_extension_C, torch.ones(1, device=q.device)
        rest = *ops.get_mla_decoding_metadata_dense_fp8(lengths, q.shape[1] * layer.heads, 1), no_scale, no_scale
        return lambda own: ops.fwd_kvcache_mla_fp8(
            q, own["k_cache"], LATENT_V_DIM, lengths, tables, scale, True, *rest
        )[0]
    plan, _ = mla.get_mla_metadata()  # its first call fills this in
    return lambda own: mla.flash_mla_with_kvcache(
        q, own["k_cache"], tables, lengths, LATENT_V_DIM, plan, softmax_scale=scale, causal=True
    )[0]


def _flashinfer(cell: Cell, call: Call) -> Attend:
    import flashinfer

    if not isinstance(layer := cell.layer, Paged):
        raise NotApplicable
    require(layer.dim in (64, 128, 256), not layer.sinks, not layer.fp8_queries)
    q, tables, lengths = call["q"], call["block_tables"], call["seq_lens"]
    pages = -(-lengths // layer.page_size)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(q.device), backend="fa2")
    with reporting_unbuilt_modules():
        wrapper.plan(
            call["cu_seqlens_q"],
            torch.cat([pages.new_zeros(1), pages.cumsum(0).int()]),
            tables[torch.arange(tables.shape[1], device=q.device) < pages[:, None]],
            (lengths - 1) % layer.page_size + 1,
            *(layer.heads, layer.kv_heads, layer.dim, layer.page_size),
            causal=True,
            window_left=layer.window_left,
            q_data_type=q.dtype,
            kv_data_type=call["k_cache"].dtype,
        )
    return lambda own: wrapper.run(q, (own["k_cache"], own["v_cache"]))


class Peer(NamedTuple):
    """`prepare` takes any layer's call, and raises `NotApplicable` if the peer has no kernel for the cell."""

    name: str
    variant: str
    package: str
    prepare: Callable[[Cell, Call], Attend]


PEERS = (
    Peer("FlashAttention 3", "", "vllm", functools.partial(_flash_attention, splits=0)),
    Peer("FlashAttention 3", "fixed splits", "vllm", functools.partial(_flash_attention, splits=_GRAPH_SPLITS)),
    Peer("FlashMLA", "", "vllm", _flash_mla),
    Peer("FlashInfer", "", "flashinfer", _flashinfer),
)


def peers_for(stand_in: bool) -> list[Peer]:
    """Only FlashInfer's fa2 keeps to the matrix instructions of older cards, so a stand-in has no other peer."""
    return [peer for peer in PEERS if not stand_in or peer.prepare is _flashinfer]


def installed_peers(stand_in: bool) -> list[Peer]:
    return [peer for peer in peers_for(stand_in) if importlib.util.find_spec(peer.package)]
