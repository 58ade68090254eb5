"""Compiling and checking at start-up all that a runner's steps will launch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernelcat import warm_up, warming_up
from kernelcat.engines.sglang.backend import KernelcatBackend
from kernelcat.engines.sglang.layers import RadixLayer
from kernelcat.engines.sglang.steps import ForwardMetadata, StepShape, fill_block_tables, fill_tree

# SGLang's lengths, rows and slots are int64 in most steps, and int32 in some.
_INDEX_DTYPES = (torch.int64, torch.int32)
# One request's new tokens: a decode step, drafts and a prompt. A launcher compiles for other lengths by itself.
_NEW_TOKENS = (1, 4, 160)


def _empty_step(backend: KernelcatBackend, count: int, tree: bool = False) -> ForwardMetadata:
    """One request without keys, so that no call reads the cache."""
    step = backend.buffers(1, count).step(StepShape(1, count, count, tree))
    for pages in step.pages.values():
        pages.seq_lens.zero_()
    return step


def warm_up_metadata(backend: KernelcatBackend, runner: Any) -> None:
    pools, step = backend.pools, _empty_step(backend, 1)
    zeros = [torch.zeros(1, dtype=dtype, device=runner.device) for dtype in _INDEX_DTYPES]
    encoder_lens = [None, *zeros] if runner.model_config.is_encoder_decoder else [None]
    with warming_up():
        for pool, rows, lengths, first_columns in itertools.product(pools.sub_pools, zeros, zeros, encoder_lens):
            source = pools.req_to_token, rows, lengths, pools.page_size
            fill_block_tables(*step.pages[pool.name][:2], *source, first_columns=first_columns, **pools.maps(pool))
        if backend.verifies_trees:
            tree = _empty_step(backend, backend.draft_tokens, tree=True)
            for prefix_lens in zeros if backend.mask_has_prefixes else (None,):
                fill_tree(tree, backend.verify_mask.buffer, prefix_lens)


def _steps(backend: KernelcatBackend, layer: RadixLayer, options: Mapping[str, Any]) -> Iterator[list[ForwardMetadata]]:
    """A list of steps for each set of keywords that the layer may be called with."""
    plain = [replace(_empty_step(backend, count), options=dict(options)) for count in _NEW_TOKENS]
    prompts = [replace(step, prompt=True) for step in plain]
    yield prompts
    if layer.options(plain[0]) != layer.options(prompts[0]):
        yield plain
    if layer.sees_images:
        yield [replace(step, key_bounds=step.cu_seqlens_q.new_zeros(step.max_seqlen_q, 2)) for step in prompts]
    if backend.verifies_trees and not layer.expanded:
        yield [_empty_step(backend, backend.draft_tokens, tree=True)]


def _inputs(module: Any, tokens: int, runner: Any) -> Iterator[tuple[Tensor, ...]]:
    """Queries, keys and values. Each may be dense or part of one projection, which decides its strides' alignment."""
    kv_heads = module.tp_k_head_num
    shapes = (module.tp_q_head_num, module.qk_head_dim), (kv_heads, module.qk_head_dim), (kv_heads, module.v_head_dim)
    sizes = [heads * dim for heads, dim in shapes]
    parts = torch.zeros(tokens, sum(sizes), dtype=runner.dtype, device=runner.device).split(sizes, 1)
    views = [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]
    yield from (
        itertools.product(*((view, view.clone()) for view in views)) if any(n % 16 for n in sizes) else [tuple(views)]
    )


def _warm_up_expanded(layer: RadixLayer, runner: Any, steps: list[ForwardMetadata]) -> None:
    module = layer.module
    dims = module.tp_q_head_num, module.tp_k_head_num, module.qk_head_dim
    common = {"v_dim": module.v_head_dim, "dtype": runner.dtype, "device": runner.device, "return_lse": True}
    for own in ({"sinks": layer.sinks}, {"causal": False}):
        warm_up(*dims, ops=["attention"], progress=False, packed=True, **layer.options(steps[0]) | common | own)
    for step, prefix_chunk in itertools.product(steps, (False, True)):
        for q, k, v in _inputs(layer.module, step.max_seqlen_q, runner):
            layer.attend_expanded(q, k, v, step.cu_seqlens_q, step, prefix_chunk, sinks=layer.sinks)


def _warm_up_paged(layer: RadixLayer, runner: Any, steps: list[ForwardMetadata]) -> None:
    """On the real cache, whose strides decide the kernels. A draft step's slots start at any address."""
    with warming_up():
        for step, dtype, start in itertools.product(steps, _INDEX_DTYPES, (0, 1)):
            nowhere = torch.full((start + step.max_seqlen_q,), -1, dtype=dtype, device=runner.device)[start:]
            for q, k, v in _inputs(layer.module, step.max_seqlen_q, runner):
                layer.attend(q, k, v, nowhere, step, sinks=layer.sinks)


def _kind(layer: RadixLayer, step: ForwardMetadata) -> str:
    """Equal for layers that need the same kernels."""
    module, tensors = layer.module, () if layer.expanded else layer.caches()
    options = {name: getattr(value, "dtype", value) for name, value in layer.options(step).items()}
    dims = module.tp_q_head_num, module.tp_k_head_num, module.qk_head_dim, module.v_head_dim
    caches = [(cache.dtype, cache.stride(), cache.data_ptr() % 16) for cache in tensors]
    return repr((dims, options, caches, layer.sees_images, getattr(layer.sinks, "dtype", None)))


@torch.no_grad()
def warm_up_layers(backend: KernelcatBackend, runner: Any, options: Mapping[str, Any] | None = None) -> None:
    """`options` are further keywords that the backend's steps have."""
    prompt = replace(_empty_step(backend, 1), prompt=True)
    for layer in {_kind(layer, prompt): layer for layer in backend.layers.values()}.values():
        for steps in _steps(backend, layer, options or {}):
            if not layer.expanded:
                _warm_up_paged(layer, runner, steps)
            elif not backend.deterministic:  # in that mode, MLA is always absorbed
                _warm_up_expanded(layer, runner, steps)
