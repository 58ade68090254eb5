"""vLLM's kernels that pool, quantise and store the keys of sparse layers."""

from __future__ import annotations

import functools
from types import SimpleNamespace

import torch
from torch import Tensor

from benchmarks.peers import kernel_files
from benchmarks.peers.base import Prepared, require
from kernelcat.ops.sparse.packed import sections
from kernelcat.registry.op import Arguments

_V4 = "vllm.models.deepseek_v4.common.ops"
_PAGE, _ROPE = 64, 64


def write_index_keys(a: Arguments) -> Prepared:
    kernel_files.load_library("_C_stable_libtorch")
    given = a.k, a.k_cache, a.slots.long(), a.k.shape[1], "ue8m0" if a.power_of_two_scales else "fp8"
    return Prepared(functools.partial(torch.ops._C_cache_ops.indexer_k_quant_and_cache, *given))


def write_fp8_rows(a: Arguments) -> Prepared:
    slots, (_, page, _, row_bytes) = a.slot_mapping.long(), a.cache.shape
    if row_bytes == 656:
        kernel_files.load_library("_C_stable_libtorch")
        given = a.kv[:, :512], a.kv[:, 512:], a.cache[:, :, 0], slots, "fp8_ds_mla", torch.ones(1, device=slots.device)
        return Prepared(functools.partial(torch.ops._C_cache_ops.concat_and_cache_mla, *given))
    write = kernel_files.module("vllm.models.deepseek_v41.common.ops.cache_utils").quantize_and_insert_k_cache
    run = functools.partial(write, a.kv, a.cache.flatten(1), slots, page, bytes_per_token=row_bytes)
    if row_bytes != 584:
        return Prepared(run)
    # It clears the last byte of a row's scales, which nothing reads and which we leave alone.
    unused = sections(a.cache)[1][..., -1]
    before = unused.clone()

    def results(_: None) -> dict[str, Tensor]:
        unused.copy_(before)
        return {"cache": a.cache}

    return Prepared(run, results)


def pool_index_keys(a: Arguments) -> Prepared:
    """Qwen4's mean. It reads the new tokens' keys from rows of their own, and here they are one request's."""
    require(a.gates is None, a.norm_weight is None, a.cos_sin is None)
    pool = kernel_files.module("vllm.models.qwen4_exp.nvidia.ops.qsa").qsa_compress_groups_with_ratio
    keys, tokens, size = a.token_keys.flatten(0, 1), len(a.slots), a.group_size
    position = a.slots[0] + torch.arange(tokens, device=keys.device)
    completes = (a.slots >= 0) & (position % size == size - 1)
    # The group's earlier tokens wait in a ring, which must not be block 0.
    first = int(a.slots[0]) // size * size
    ring, zeros = keys[first : first + size, None].repeat(2, 1, 1, 1), a.slots.new_zeros(tokens)
    batch = (
        zeros[None, :1] + 1,
        zeros,
        a.slots.new_tensor([0, tokens]),
        position,
        (position // size).where(completes, -1),
    )
    given = keys[position, None], position[:, None, None].repeat(1, 1, 3), ring, *batch, size
    return Prepared(functools.partial(pool, *given), lambda found: {"return[0]": found[0][:, 0] * completes[:, None]})


def compress_kv(a: Arguments) -> Prepared:
    """It keeps each token's inputs in pages, and its second kernel goes on to norm, turn and store the entries.

    So it does more than our op, and has no result to compare.
    """
    (tokens, width), size, device = a.kv.shape, len(a.position_bias), a.kv.device
    require((dim := width // (1 + a.overlap)) == 512)
    save = kernel_files.module(f"{_V4}.save_partial_states").SavePartialStatesKernel.kernel
    compress = kernel_files.module(f"{_V4}.fused_compress_quant_cache").compress_norm_rope_store_triton
    request, row = torch.repeat_interleave(a.cu_seqlens_q.diff().long()), torch.arange(tokens, device=device)
    position, longest, block = row + (a.seq_lens - a.cu_seqlens_q[1:])[request], int(a.seq_lens.max()), min(size, 8)
    tables = torch.arange(len(a.seq_lens) * (longest // block + 1), device=device).view(len(a.seq_lens), -1).int()
    states = torch.zeros(tables.numel(), block, 2 * width, device=device)
    slots = tables[request, position // block] * block + position % block
    cache = torch.empty(tokens // _PAGE + 1, _PAGE, 584, dtype=torch.uint8, device=device)
    inputs: list[Tensor | int] = [x for tensor in (a.kv, a.gates, a.position_bias) for x in (tensor, tensor.stride(0))]
    batch, angles = (request.int(), position, slots, tables, block, width), torch.ones(longest, _ROPE, device=device)
    norm, target = (torch.ones(dim, device=device), 1e-6), (cache, SimpleNamespace(slot_mapping=row))

    def run() -> None:
        save[(tokens,)](*inputs, position, states, *states.stride()[:2], slots, block, width, width, width, size)
        compress(states, tokens, *batch, angles, *target, {}, dim, _ROPE, size, a.overlap, False, *norm, 64, 576, 8)

    return Prepared(run, lambda _: {})
