"""FlashMLA's and vLLM's kernels for the work of `sparse_attention`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from benchmarks.peers import kernel_files
from benchmarks.peers.base import Prepared, require
from kernelcat.registry.op import Arguments

# FlashMLA's decode takes 64 or 128 heads, so vLLM pads fewer.
_DECODE_HEADS = 64


def owners(a: Arguments) -> tuple[Tensor, Tensor]:
    """Each row's request, and its position there."""
    request = torch.repeat_interleave(a.cu_seqlens_q.diff().long())
    row = torch.arange(len(request), device=request.device)
    return request, row + (a.seq_lens - a.cu_seqlens_q[1:])[request]


def flash_mla(a: Arguments) -> Prepared:
    """It takes slots. Looking them up and padding the heads are not timed, though an engine does both in each layer."""
    kernel_files.load_library("_flashmla_C")
    interface = kernel_files.module("vllm.third_party.flashmla.flash_mla_interface")
    (_, heads, dim), page, positions = a.q.shape, a.k_cache.shape[1], a.indices.clamp_min(0)
    pages = a.block_tables[owners(a)[0][:, None], positions // page]
    slots = torch.where(a.indices < 0, -1, pages * page + positions % page)[:, None]
    if a.v_cache is not None:
        rows = a.k_cache.flatten(0, 1)
        return Prepared(lambda: interface.flash_mla_sparse_fwd(a.q, rows, slots, dim**-0.5)[0])
    require(a.k_cache.shape[3] != 528 or torch.cuda.get_device_capability()[0] > 9)
    q, plan = torch.nn.functional.pad(a.q, (0, 0, 0, -heads % _DECODE_HEADS))[:, None], interface.get_mla_metadata()[0]
    cache = a.k_cache
    if cache.shape[3] == 584:  # whose pages it wants at multiples of 576 bytes
        size = cache[0].numel()
        cache = torch.nn.functional.pad(cache.flatten(1), (0, -size % 576))[:, :size].view(cache.shape)

    def run() -> Tensor:
        out, _ = interface.flash_mla_with_kvcache(q, cache, None, None, 512, plan, is_fp8_kvcache=True, indices=slots)
        return out[:, 0, :heads]

    return Prepared(run)


def minimax_m3(a: Arguments) -> Prepared:
    """Its pages are one block each, with the keys and values of a head side by side."""
    kernels = kernel_files.module("vllm.models.minimax_m3.common.ops.sparse_attn")
    require(a.k_cache.shape[1] == a.block_size == 128)
    cache, lists = torch.cat([a.k_cache, a.v_cache], 3).transpose(1, 2), a.indices.transpose(0, 1).contiguous()
    out, cached = torch.empty_like(a.q), a.seq_lens - a.cu_seqlens_q.diff()
    first, last = (a.q, cache, lists, a.block_tables), (a.k_cache.shape[2], a.q.shape[2] ** -0.5, out)

    def run() -> Any:
        if a.max_seqlen_q == 1:
            return kernels.minimax_m3_sparse_attn_decode(*first, a.seq_lens, *last, 1)
        return kernels.minimax_m3_sparse_attn(*first, a.cu_seqlens_q, a.seq_lens, cached, a.max_seqlen_q, *last)

    return Prepared(run, plain=lambda _: out)


def qwen4(a: Arguments) -> Prepared:
    """It also applies an output gate, which is wide open here."""
    kernels, (request, position) = kernel_files.module("vllm.models.qwen4_exp.nvidia.ops.qsa"), owners(a)
    given = a.q, a.k_cache, a.v_cache, a.indices, a.block_tables, request.int(), a.max_seqlen_q > 1
    options = {"output_gate": torch.full_like(a.q, 30), "positions": position, "compress_ratio": a.block_size}
    return Prepared(lambda: kernels.qsa_sparse_paged_attention(*given, **options))
