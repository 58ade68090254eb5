"""Inputs for attention.paged_attention."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.cases import Cases, Inputs
from kernelcat.ops.paged.addressing import cyclic_slots, least_capacity, live_places
from kernelcat.ops.paged.cases import costs, malformed, operands, options, pairs, rounding
from kernelcat.ops.paged.cases.options import E4M3, ONE_OPTION, SMALL
from kernelcat.ops.paged.paged_attention import paged_attention
from kernelcat.ops.paged.quantised import NVFP4
from kernelcat.ops.slots.cases.parts import LLAMA, MLA

Requests = Sequence[tuple[int, int]]

MIXED = ((150, 21), (70, 1), (20, 0), (5, 5), (0, 1), (90, 4))
"""(length, new tokens): a chunk of prefill, a decode, an empty request, a prompt, a graph's padding, and drafts."""

_SPARE_PAGES = 2


def _reach(call: dict[str, Any]) -> tuple[int, int, int]:
    return call.get("window_left", -1), call.get("chunk_size", 0), call.get("sink_tokens", 0)


def _tables(
    make: Inputs, requests: Requests, page: int, beams: bool, whole: bool, call: dict[str, Any]
) -> tuple[dict[str, Tensor], Tensor]:
    """Tables of shuffled pages, in which entries that nobody needs are out of range, and the unused slots."""
    window, chunk, sinks = _reach(call)
    capacity, longest = call.get("cache_capacity", 0), max((length for length, _ in requests), default=0)
    columns = -(-(longest if whole else min(longest, capacity or longest)) // page) + 1
    used = torch.zeros(len(requests), columns * page, dtype=torch.bool)
    indirection = torch.full(used.shape if beams else (0,), -7777)
    for b, (length, new) in enumerate(requests):
        slots = cyclic_slots(live_places(length, new, window, chunk, sinks), capacity, sinks)
        own = torch.zeros(columns, dtype=torch.bool).index_fill(0, slots // page, True).repeat_interleave(page)
        own[min(length, capacity or length) :] = False
        own[: length * whole] = True
        if beams:
            indirection[b, own] = torch.randint(len(requests), (int(own.sum()),), generator=make.generator)
            used[indirection[b, own], own] = True
        if whole or not beams:
            used[b] |= own
    used = used.unflatten(1, (columns, page))
    needed = used.any(2)
    order = make.permutation(int(needed.sum()) + _SPARE_PAGES)
    table = torch.tensor([-1, 2**30]).repeat(len(requests), columns)[:, :columns]
    table[needed] = order[_SPARE_PAGES:]
    unused = torch.ones(len(order), page, dtype=torch.bool)
    unused[table[needed]] = ~used[needed]
    tables = {"block_tables": make.ints(table.contiguous())}
    return tables | ({"cache_indirection": make.ints(indirection)} if beams else {}), unused


def build(
    make: Inputs,
    requests: Requests = MIXED,
    heads: int = 4,
    kv_heads: int = 2,
    head_dim: int = 64,
    v_dim: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    kv_dtype: torch.dtype | None = None,
    page: int = 16,
    shared: bool = False,
    spare_rows: int = 0,
    beams: bool = False,
    cyclic: bool = False,
    whole: bool = False,
    uses: Collection[str] = (),
    **keywords: Any,
) -> dict[str, Any]:
    """`uses` names options that need tensors, and `keywords` are arguments of the op.

    `cyclic` chooses the least capacity. Whatever the call may not depend on is poison, but `whole` keeps every key of a
    request, even those out of sight.
    """
    lengths, new = [length for length, _ in requests], [n for _, n in requests]
    rows, dims = sum(new) + spare_rows, (head_dim, v_dim or head_dim)
    if cyclic:
        keywords["cache_capacity"] = least_capacity(*_reach(keywords), max(new))
    tables, unused = _tables(make, requests, page, beams, whole, keywords)
    if keywords.get("kv_layout") == "HND":
        shape, unused = (len(unused), kv_heads, page), unused[:, None, :, None]
    else:
        shape, unused = (len(unused), page, kv_heads), unused[:, :, None, None]
    k, v, scales = operands.keys_and_values(make, unused, shape, dims, kv_dtype or dtype, shared)
    q, _ = operands.stored(make, torch.arange(rows)[:, None, None] >= sum(new), (rows, heads, head_dim), dtype)
    call = {
        "q": q,
        "k_cache": k,
        "v_cache": v,
        **tables,
        "cu_seqlens_q": make.offsets(new),
        "seq_lens": make.ints(lengths),
        "max_seqlen_q": max(new, default=0),
        **scales,
        **keywords,
    }
    own = [(slice(*ends),) for ends in itertools.pairwise(itertools.accumulate(new, initial=0))]
    table = call["max_seqlen_q"], max(lengths, default=0)
    batch = options.OptionShapes((rows,), own, lengths, table, heads, kv_heads, head_dim, (rows, heads, dims[1]))
    return call | options.option_tensors(make, uses, batch, call)


_DECODE = {"requests": ((300, 1), (9, 0), (17, 1), (0, 1), (64, 1)), "kv_heads": 1, "head_dim": 128, "spare_rows": 1}
_TURNS = [
    {"kv_layout": layout, "page": page}
    for layouts in (("NHD", "HND"), ("HND", "NHD"))
    for layout, page in zip(layouts * 2, (1, 5, 16, 128), strict=True)
]
_GPT_OSS = {"heads": 64, "kv_heads": 8, "head_dim": 64, "uses": ("sinks",)}
_TREE = "tree_mask", "position_offsets"
_D1 = [(4096, 1)] * 64
_PREFILLS = [(2048, 2048), (4096 + 512, 512)]

CASES = Cases(
    build,
    tests={
        "ragged": {"spare_rows": 3, "uses": ("out",)},
        "decode": {**_DECODE, "heads": 8, "kv_heads": 2},
        "decode_sinks": {**_DECODE, "window_left": 100, "kv_layout": "HND", "uses": ("sinks",)},
        "decode_capped": {**_DECODE, "window_left": 16, "logit_cap": 1.5, "return_lse": True},
        "decode_e4m3": {**_DECODE, "kv_dtype": E4M3, "uses": ("tensor_scales",)},
        "decode_fp8_queries": {**_DECODE, "dtype": E4M3, "q_scale": 0.8, "window_left": 70, "return_lse": True},
        "no_requests": {"requests": ()},
        "heads_first": {"kv_layout": "HND", "page": 5},
        "mla": {**MLA, "heads": 4, "requests": ((70, 1), (9, 3))},
        **{name: {**parameters, "whole": name in ("window", "chunk")} for name, parameters in ONE_OPTION.items()},
        "cyclic": {**SMALL, "window_left": 20, "sink_tokens": 3, "cyclic": True, "whole": True},
        "cyclic_window": {**SMALL, "window_left": 20, "cyclic": True},
        "mla_options": {
            **MLA,
            "heads": 4,
            "requests": ((70, 1), (0, 0), (9, 3)),
            "uses": ("sinks", "tensor_scales"),
            "logit_cap": 4.0,
            "return_lse": True,
        },
        "mla_qv": {"heads": 4, "kv_heads": 1, "v_dim": 512, "requests": ((70, 1), (9, 3)), "uses": ("qv",)},
        "mla_tree": {**MLA, "heads": 1, "head_dim": 320, "v_dim": 256, "requests": ((70, 1), (150, 50)), "uses": _TREE},
        "mla_e4m3": {**MLA, "heads": 4, "kv_dtype": E4M3, "requests": ((70, 1), (133, 9)), "uses": _TREE},
        "mla_fp8_queries": {**MLA, "heads": 8, "dtype": E4M3, "q_scale": 0.8, "requests": ((70, 1), (9, 3))},
        **options.LONG_MASKS,
        "cache_indirection": {**SMALL, "beams": True, "whole": True},
        **pairs.cases(options.PAGED_PAIRED, 12, _TURNS),
    },
    benchmarks={
        "D1": {**LLAMA, "requests": _D1},
        "D2": {**LLAMA, "requests": [(32768, 1)]},
        "D3": {**LLAMA, "requests": [(128 + 613 * i % 1921, 1) for i in range(256)]},
        "D4": {**LLAMA, "requests": [(65536, 1)] + [(512, 1)] * 63},
        "D5": {**_GPT_OSS, "requests": _D1},
        "D6": {**LLAMA, "requests": _D1, "kv_dtype": E4M3},
        "D7": {**MLA, "requests": _D1},
        "D8": {**MLA, "heads": 128, "requests": _D1},
        "E1": {**LLAMA, "requests": [(4096, 4096)] * 4},
        "E2": {**LLAMA, "requests": [(8192 + 512, 512)] * 8},
        "E3": {**_GPT_OSS, "requests": [(8192, 4096)] * 4, "window_left": 127},
        "E4": {**LLAMA, "requests": [(4096 + 4, 4)] * 32},
        "E5": {"heads": 16, "kv_heads": 16, "head_dim": 192, "v_dim": 128, "requests": [(4096, 4096)] * 4},
        **options.MASK_BENCHMARKS,
        "decode_int8": {**LLAMA, "requests": _D1, "kv_dtype": torch.int8},
        "decode_nvfp4": {**LLAMA, "requests": _D1, "kv_dtype": NVFP4},
        "mixed": {**LLAMA, "requests": _D1 + _PREFILLS},
        "mixed_decode": {**LLAMA, "requests": _D1},
        "mixed_prefill": {**LLAMA, "requests": _PREFILLS},
    },
    cost=costs.paged,
    malformed=(*malformed.PAGED, *options.MALFORMED),
    observe=rounding.observe,
    tolerances=rounding.TOLERANCES,
    rounded=functools.partial(rounding.rounded, paged_attention),
)
