"""FlashInfer, called directly: page size 1, `plan()` outside the timing, and sinks added only for the comparison."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers.base import (
    DECODE,
    EXTEND,
    Prepared,
    arguments_of,
    offsets,
    prefix_lists,
    require,
    require_plain_extend,
    require_plain_scores,
)
from benchmarks.results import NOT_BUILT
from kernelcat.registry.op import Arguments

USES_TRITON = False

_LN2 = math.log(2)


@functools.cache
def workspace(device: torch.device) -> Tensor:
    return torch.zeros(1 << 30, dtype=torch.uint8, device=device)


def _attention(run: Callable[..., Any], name: str, sinks: Tensor | None) -> Prepared:
    def results(output: Tensor) -> dict[str, Any]:
        if sinks is not None:
            output, lse = run(return_lse=True)
            output = (output * torch.sigmoid(lse * _LN2 - sinks.float())[..., None]).to(output.dtype)
        return {name: output}

    return Prepared(run, results)


def _mla_decode(a: Arguments, backend: str) -> Prepared:
    from flashinfer import mla

    require(a.logit_cap <= 0, a.sinks is None, a.k_buffer.dtype == a.q.dtype, a.k_scale == a.v_scale == 1)
    batch, heads, v_dim = a.o.shape
    indptr = a.kv_indptr[: batch + 1].int()
    rows = torch.arange(batch + 1, dtype=torch.int32, device=indptr.device)
    wrapper = mla.BatchMLAPagedAttentionWrapper(workspace(a.q.device), backend=backend)
    wrapper.plan(
        metadata=mla.MLAPlanMetadata.csr(rows, indptr, a.kv_indices.int(), indptr.diff()),
        num_heads=heads,
        head_dim_ckv=v_dim,
        head_dim_kpe=a.q.shape[2] - v_dim,
        page_size=1,
        causal=False,
        sm_scale=a.sm_scale,
        q_data_type=a.q.dtype,
        kv_data_type=a.q.dtype,
    )
    return _attention(functools.partial(wrapper.run, query=a.q, kv_cache=a.k_buffer, out=a.o), "o", None)


def _decode(a: Arguments, backend: str) -> Prepared:
    import flashinfer

    require_plain_scores(a)
    if a.has_mla:
        return _mla_decode(a, backend)
    require(backend == "fa2", a.q.shape == a.o.shape)
    batch, heads, dim = a.q.shape
    indptr = a.kv_indptr[: batch + 1].int()
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace(a.q.device), use_tensor_cores=True, backend=backend
    )
    wrapper.plan(
        *(indptr, a.kv_indices.int(), torch.ones_like(indptr[1:]), heads, a.k_buffer.shape[1], dim, 1),
        q_data_type=a.q.dtype,
        kv_data_type=a.k_buffer.dtype,
        sm_scale=a.sm_scale * a.k_scale,
        logits_soft_cap=a.logit_cap,
    )
    cache = a.k_buffer[:, None], a.v_buffer[:, None]
    v_scale = None if a.v_scale == 1 else a.v_scale
    return _attention(functools.partial(wrapper.run, a.q, cache, out=a.o, v_scale=v_scale), "o", a.sinks)


def _extend(a: Arguments, backend: str) -> Prepared:
    import flashinfer

    require_plain_extend(a)
    q, rows, lists = a.q_extend, a.qo_indptr.int(), prefix_lists(a)
    require(q.shape[2] <= 256)
    dims = q.shape[1], a.k_extend.shape[1], q.shape[2]
    options = {
        "head_dim_vo": a.v_extend.shape[2],
        "causal": a.is_causal,
        "window_left": a.sliding_window_size if a.sliding_window_size > 0 else -1,
        "logits_soft_cap": a.logit_cap,
        "sm_scale": a.sm_scale or None,
        "q_data_type": q.dtype,
    }
    if not any(map(len, lists)):
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(q.device), backend=backend)
        wrapper.plan(rows, rows, *dims, **options)
        run = functools.partial(wrapper.run, q, a.k_extend, a.v_extend, out=a.o_extend)
        return _attention(run, "o_extend", a.sinks)

    # Its callers store the new tokens in the cache first. That copy is not timed.
    require(a.k_buffer.dtype == q.dtype, a.k_scale == a.v_scale == 1)
    cache = torch.cat([a.k_buffer, a.k_extend])[:, None], torch.cat([a.v_buffer, a.v_extend])[:, None]
    new_slots = (len(a.k_buffer) + torch.arange(len(q), device=q.device)).split(rows.diff().tolist())
    lists = [torch.cat(pair) for pair in zip(lists, new_slots, strict=True)]
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(q.device), backend=backend)
    wrapper.plan(rows, offsets(lists), torch.cat(lists).int(), torch.ones_like(rows[1:]), *dims, 1, **options)
    return _attention(functools.partial(wrapper.run, q, cache, out=a.o_extend), "o_extend", a.sinks)


def _merge(function: Callable[..., Any], *tensors: Tensor) -> Prepared:
    heads, dim = tensors[0].shape[-2:]
    require(heads * min(dim // 8, 32) <= 1024)  # one thread block holds a token
    return Prepared(
        functools.partial(function, *tensors), lambda merged: {"return[0]": merged[0], "return[1]": merged[1] * _LN2}
    )


def _merge_state(a: Arguments, _: str) -> Prepared:
    import flashinfer

    return _merge(flashinfer.merge_state, a.prefix_output, a.prefix_lse / _LN2, a.suffix_output, a.suffix_lse / _LN2)


def _merge_states(a: Arguments, _: str) -> Prepared:
    import flashinfer

    return _merge(flashinfer.merge_states, *(t.transpose(0, 1).contiguous() for t in (a.outputs, a.lses / _LN2)))


def _rope(a: Arguments, _: str) -> Prepared:
    import flashinfer

    require(a.k is not None, a.table.dtype == torch.float32)
    function = (
        flashinfer.apply_rope_with_cos_sin_cache_inplace if a.inplace else flashinfer.apply_rope_with_cos_sin_cache
    )
    return Prepared(
        functools.partial(function, a.positions, a.q, a.k, a.q.shape[2], a.table, a.is_neox),
        lambda turned: dict(zip(("return[0]", "return[1]"), turned or (a.q, a.k), strict=True)),
    )


_OPS: dict[str, tuple[Callable[[Arguments, str], Prepared], tuple[str, ...]]] = {
    DECODE: (_decode, ("fa2", "fa3")),
    EXTEND: (_extend, ("fa2", "fa3")),
    "attention.merge_state_triton": (_merge_state, ("",)),
    "attention.merge_states": (_merge_states, ("",)),
    "attention.apply_rope": (_rope, ("",)),
}


def variants(op: str, case: str) -> tuple[str, ...]:
    return _OPS[op][1] if op in _OPS else ()


@contextlib.contextmanager
def reporting_unbuilt_modules() -> Iterator[None]:
    from flashinfer.jit.core import MissingJITCacheError

    try:
        yield
    except MissingJITCacheError:
        raise RuntimeError(f"{NOT_BUILT}, and FLASHINFER_DISABLE_JIT is set") from None


def prepare(op: str, variant: str, call: dict[str, Any]) -> Prepared:
    with reporting_unbuilt_modules():
        require(variant != "fa3" or torch.cuda.get_device_capability() == (9, 0))
        return _OPS[op][0](arguments_of(op, call), variant)
