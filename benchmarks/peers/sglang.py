"""SGLang's kernels. They have our signatures, so most ops need nothing but the lookup."""

from __future__ import annotations

import functools
import inspect
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.peers import sglang_loader
from benchmarks.peers.base import DECODE, EXTEND, Prepared, arguments_of, offsets, prefix_lists, require
from benchmarks.peers.recurrent import sglang as recurrent
from benchmarks.peers.recurrent.steps import OPS, has_peers
from kernelcat.ops.common.catalog import CATALOG

USES_TRITON = True

# Where the registered function is not the kernel to time. The first three are plain PyTorch, and the server calls
# their Triton twins; the last refuses every card but sm121, though its kernel runs anywhere.
_KERNEL_BEHIND = {
    "attention.expand_prefill_causally": {"suffix": "_triton"},
    "attention.build_page_table_positions": {"suffix": "_triton"},
    "attention.build_causal_swa_page_indices": {"suffix": "_triton"},
    "attention.kda_qwen38_qsa_sm121": {"submodule": "kernel"},
}


def variants(op: str, case: str) -> tuple[str, ...]:
    """For decode, `max_kv_splits`: its default, and a setting for long contexts."""
    if op in OPS and not has_peers(op, case):
        return ()
    if op == "attention.flash_decode_with_topk_idx" and not sglang_loader.has_cpp_sources():
        return ("no C++",)  # its slower top-k in Triton
    return ("8", "64") if op == DECODE else ("",)


def _plain(returned: Any) -> Any:
    fields = getattr(returned, "__struct_fields__", None)
    return SimpleNamespace(**{name: getattr(returned, name) for name in fields}) if fields else returned


def _decode(call: dict[str, Any], splits: int) -> Prepared:
    a = arguments_of(DECODE, call)
    batch, heads, v_dim = a.o.shape
    counts = torch.empty(batch, dtype=torch.int32, device=a.q.device)
    cores = torch.cuda.get_device_properties(a.q.device).multi_processor_count
    sglang_loader.function("attention.get_num_kv_splits_triton")[(1,)](
        *(counts, a.kv_indptr.diff(), batch, 1, heads, a.k_buffer.shape[1], splits, cores),
        MAX_NUM_SEQ=max(256, 1 << (batch - 1).bit_length()),
    )
    theirs = {
        "kv_indices": a.kv_indices.long(),
        "attn_logits": a.attn_logits.new_empty(batch, heads, splits, v_dim),
        "attn_lse": a.attn_lse.new_empty(batch, heads, splits),
        "num_kv_splits": counts,
        "max_kv_splits": splits,
    }
    return Prepared(functools.partial(sglang_loader.function(DECODE), **call | theirs), lambda _: {"o": a.o})


def _extend_as_served(call: dict[str, Any]) -> dict[str, Any]:
    a = arguments_of(EXTEND, call)
    # A mask or a temperature depends on positions, which cutting the list would shift.
    if a.custom_mask is not None or a.xai_temperature_len > 0:
        return call | {"kv_indices": a.kv_indices.long()}
    lists = prefix_lists(a)
    return call | {"kv_indptr": offsets(lists), "kv_indices": torch.cat(lists).long()}


def prepare(op: str, variant: str, call: dict[str, Any]) -> Prepared:
    if op in OPS:
        return recurrent.prepare(op, call)
    require(sglang_loader.has(op))
    if op == DECODE:
        return _decode(call, int(variant))
    function = sglang_loader.function(op, **_KERNEL_BEHIND.get(op, {}))
    if hasattr(function, "cache_info"):  # time the work, not the lookup of a remembered result
        function = function.__wrapped__
    if op == EXTEND:
        call = _extend_as_served(call)
    elif op in _KERNEL_BEHIND:
        given = vars(arguments_of(op, call))
        call = {name: given[name] for name in inspect.signature(function).parameters}
    elif grid := CATALOG.op(op).grid:
        # A bare launch returns the compiled kernel, which is no result.
        return Prepared(functools.partial(function[grid(arguments_of(op, call))], **call), plain=lambda _: None)
    return Prepared(functools.partial(function, **call), plain=_plain)
