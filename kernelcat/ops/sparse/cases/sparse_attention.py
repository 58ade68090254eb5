"""Inputs for attention.sparse_attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.common.regions import as_bits
from kernelcat.ops.sparse.cases.fp8_rows import empty_cache
from kernelcat.ops.sparse.fp8_rows import VALUE_DIM, write_fp8_rows
from kernelcat.ops.sparse.sparse_attention import listed_keys
from kernelcat.registry.op import Arguments

_E4M3 = torch.float8_e4m3fn
# The new tokens and the length of each request: a chunk of a prompt, one without queries, a decode, and padding.
_MIXED = ((3, 21), (0, 9), (1, 90), (1, 0))
# Quantising in PyTorch is slow, so further pages of fp8 rows repeat these.
_DRAWN_PAGES = 251


def _lists(make: Inputs, batch: Sequence[tuple[int, int]], lists: int, entries: int, size: int, real: bool) -> Tensor:
    """Lists `[T, lists, entries]`. Unless they are `real`, they have fillers, repeats and later keys anywhere."""
    found, device = [], make.device
    for new, length in batch:
        blocks = max(-(-length // size), 1)
        drawn = torch.randint(blocks, (new, lists, entries if not real else 1), generator=make.generator)
        if real:
            # Evenly spread over the blocks that each query may see, from a random start.
            own = torch.arange(length - new, length, device=device)[:, None, None] // size + 1
            entry = torch.arange(entries, device=device)
            spread = drawn.to(device) + entry * (own // entries).clamp_min(1)
            drawn = torch.where(entry < own, spread % own.clamp_min(1), -1)
        else:
            drawn[torch.rand(drawn.shape, generator=make.generator) < 0.25] = -1
            drawn[..., 1:2] = blocks - 1
        found.append(drawn.int().to(device))
    return torch.cat([torch.zeros(0, lists, entries, dtype=torch.int32, device=device), *found])


def _fp8_rows(make: Inputs, pages: int, page: int, width: int, row_bytes: int, padding: int) -> Tensor:
    cache = empty_cache(make, pages, page, row_bytes, padding)
    if make.device.type != "meta":
        count = min(pages, _DRAWN_PAGES) * page
        sizes = 2 ** (3 * torch.rand(count, width // 32, generator=make.generator) - 2).to(make.device)
        rows = make.normal(count, width, dtype=torch.float32, dense=True) * sizes.repeat_interleave(32, 1)
        write_fp8_rows(rows, cache, torch.arange(count, device=make.device))
        cache.copy_(cache[torch.arange(pages, device=make.device) % _DRAWN_PAGES])
        if row_bytes == 656:
            cache[..., 514:528:4] |= 0x20  # other writers' scales need not be powers of two
    return cache


def _hide_unseen(call: dict[str, Any]) -> None:
    """Put NaN in the rows that no query sees, and a bad page in the tables' entries that lead to none."""
    a = Arguments(**{"block_size": 1, "counts": None, "causal": True, **call})
    page = a.k_cache.shape[1]
    seen = torch.zeros(a.k_cache.shape[:3], dtype=torch.bool, device=a.q.device)
    for _, keys in listed_keys(a):
        seen[keys.pages(a), keys.positions[keys.seen] % page, keys.seen.nonzero()[:, 1]] = True
    a.block_tables[~seen.flatten(1).any(1)[a.block_tables.long()]] = -5
    if a.v_cache is not None:
        for cache in (a.k_cache, a.v_cache):
            as_bits(cache)[~seen] = 0x7F if cache.itemsize == 1 else torch.nan


def build(
    make: Inputs,
    batch: Sequence[tuple[int, int]] = _MIXED,
    spare_rows: int = 1,
    heads: int = 4,
    kv_heads: int = 2,
    dims: tuple[int, int] = (32, 32),
    latent: bool = False,
    row_bytes: int = 0,
    page_padding: int = 0,
    page: int = 8,
    entries: int = 12,
    per_head: bool = False,
    real: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    kv_dtype: torch.dtype | None = None,
    given: Sequence[str] = (),
    **options: Any,
) -> dict[str, Any]:
    """`given` names the optional tensors to make."""
    (head_dim, v_dim), tokens = dims, sum(new for new, _ in batch) + spare_rows
    width = max((-(-length // page) for _, length in batch), default=1)
    pages = len(batch) * width + 1
    if row_bytes:
        k_cache, v_cache = _fp8_rows(make, pages, page, head_dim, row_bytes, page_padding), None
    else:
        k_cache = make.normal(pages, page, kv_heads, head_dim, dtype=kv_dtype or dtype)
        v_cache = k_cache[..., :v_dim] if latent else make.normal(pages, page, kv_heads, v_dim, dtype=k_cache.dtype)
    lists = _lists(make, batch, kv_heads if per_head else 1, entries, options.get("block_size", 1), real)
    lists = torch.cat([lists, torch.full((spare_rows, *lists.shape[1:]), 2**30, device=lists.device)])
    call = {
        "q": make.normal(tokens, heads, head_dim, dtype=dtype),
        "k_cache": k_cache,
        "v_cache": v_cache,
        "block_tables": make.ints(make.permutation(pages)[1:].view(len(batch), width)),
        "cu_seqlens_q": make.offsets(new for new, _ in batch),
        "seq_lens": make.ints([length for _, length in batch]),
        "max_seqlen_q": max((new for new, _ in batch), default=0),
        "indices": make.ints(lists if per_head else lists[:, 0]),
        **options,
    }
    makers = {
        "counts": lambda: make.ints([(entries - 1, -3, entries + 9, entries // 2)[t % 4] for t in range(tokens)]),
        "k_scale": lambda: make.place(torch.linspace(0.5, 1.5, kv_heads)),
        "v_scale": lambda: make.place(torch.linspace(2.0, 0.5, kv_heads)),
        # About as heavy as a few hundred keys, so that they matter beside a long list.
        "sinks": lambda: make.normal(heads, dtype=torch.float32) + 5,
        "out": lambda: make.poison(tokens, heads, v_dim, dtype=dtype),
    }
    call |= {name: makers[name]() for name in given}
    if not real:
        _hide_unseen(call)
    return call


def cost(a: Arguments) -> Cost:
    """Each request reads a key once, however many of its queries see it."""
    (_, heads, head_dim), kv_heads = a.q.shape, a.k_cache.shape[2]
    v_dim = VALUE_DIM if a.v_cache is None else a.v_cache.shape[3]
    shared = a.v_cache is None or a.v_cache.data_ptr() == a.k_cache.data_ptr()
    read = torch.zeros(a.k_cache.shape[:3], dtype=torch.bool, device=a.q.device)
    pairs = 0
    for _, keys in listed_keys(a):
        read[keys.pages(a), keys.positions[keys.seen] % read.shape[1], keys.seen.nonzero()[:, 1]] = True
        pairs += int(keys.seen.sum())
    rows = int(read.sum()) * (a.k_cache.shape[3] + (0 if shared else v_dim)) * a.k_cache.itemsize
    moved = size_of(a.q, a.indices) + rows + len(a.q) * heads * v_dim * a.q.itemsize
    return Cost(moved, 2 * pairs * (heads // kv_heads) * (head_dim + v_dim))


_MLA = {"kv_heads": 1, "dims": (576, 512), "latent": True}
_FEW = {"batch": ((2, 40),), "entries": 70}
_REAL = {"real": True, "spare_rows": 0, "page": 64}
_V32 = {**_REAL, **_MLA, "entries": 2048}
_V4 = {**_REAL, **_MLA, "dims": (512, 512), "heads": 64, "entries": 512, "causal": False}
_M3 = {**_REAL, "heads": 64, "kv_heads": 4, "dims": (128, 128), "per_head": True, "entries": 16}
_M3 |= {"block_size": 128, "page": 128}
_QWEN4 = {**_REAL, "heads": 16, "dims": (256, 256), "entries": 512, "block_size": 4}
_DECODE, _PREFILL = {"batch": ((1, 8192),) * 64}, {"batch": ((4096, 32768),)}

CASES = Cases(
    build,
    tests={
        "lse": {"return_lse": True},
        "blocks": {"per_head": True, "block_size": 6, "entries": 30, "page": 5, "dtype": torch.float16},
        "counts": {"given": ["counts", "out"], "entries": 150, "dims": (48, 24), "dtype": torch.float32},
        "not_causal": {"causal": False, "batch": ((3, 2), (2, 7)), "sm_scale": -0.3, "spare_rows": 0},
        "kv_scales": {"kv_dtype": _E4M3, "given": ["k_scale"], "v_scale": 0.5, **_FEW},
        "sinks": {"given": ["sinks"], "return_lse": True, "entries": 300, "batch": ((1, 50),)},
        "whole_lists": {"heads": 64, "kv_heads": 32, "batch": ((1, 9),), "dims": (16, 16), "per_head": True},
        "mla": {**_MLA, "heads": 20, "entries": 100},
        "mla_every_option": {
            **_MLA,
            "heads": 72,
            "batch": ((1, 70),),
            "entries": 6,
            "block_size": 16,
            "causal": False,
            "return_lse": True,
            "given": ["counts", "k_scale", "v_scale", "sinks"],
        },
        "mla_without_rope": {**_MLA, **_FEW, "dims": (512, 512), "heads": 17, "return_lse": True},
        "mla_e4m3": {**_MLA, **_FEW, "kv_dtype": _E4M3, "k_scale": 0.5, "v_scale": 0.5},
        "rows_656": {**_MLA, **_FEW, "row_bytes": 656, "heads": 40},
        "rows_584": {**_MLA, **_FEW, "row_bytes": 584, "dims": (512, 512)},
        "rows_528_unaligned": {**_MLA, **_FEW, "row_bytes": 528, "dims": (512, 512), "page_padding": 3},
        "no_entries": {"return_lse": True, "entries": 0},
        "no_requests": {"return_lse": True, "batch": ()},
    },
    benchmarks={
        "v32_decode_64": {**_V32, **_DECODE, "heads": 128},
        "v32_decode_64_rows_656": {**_V32, **_DECODE, "heads": 128, "row_bytes": 656},
        "v32_decode_4_rows_656": {**_V32, "batch": ((1, 32768),) * 4, "heads": 128, "row_bytes": 656},
        "v32_tp8_decode_64": {**_V32, **_DECODE, "heads": 16},
        "v32_tp8_decode_64_rows_656": {**_V32, **_DECODE, "heads": 16, "row_bytes": 656},
        "v32_prefill_2048": {**_V32, "batch": ((2048, 32768),), "heads": 128},
        "v32_prefill_512_rows_656": {**_V32, "batch": ((512, 32768),), "heads": 128, "row_bytes": 656},
        "v4_prefill_4096": {**_V4, **_PREFILL},
        "v4_decode_64_rows_584": {**_V4, **_DECODE, "row_bytes": 584},
        "v4_decode_64_rows_528": {**_V4, **_DECODE, "row_bytes": 528},
        "m3_decode_64": {**_M3, **_DECODE},
        "m3_prefill_4096": {**_M3, **_PREFILL},
        "qwen4_decode_64": {**_QWEN4, **_DECODE},
    },
    cost=cost,
    malformed=(
        Malformed("k_cache", lambda a: a.k_cache.half()),
        Malformed("v_cache", lambda a: None),
        Malformed("v_cache", lambda a: a.k_cache, case="rows_584"),
        Malformed("k_scale", lambda a: 2.0, case="rows_584"),
        Malformed("q", lambda a: a.q[..., :512], case="rows_656"),
        Malformed("indices", lambda a: a.indices[:, :1], case="blocks"),
        Malformed("indices", lambda a: a.indices * 0 + 21, by_value=True),
        Malformed("block_tables", lambda a: a.block_tables + len(a.k_cache), by_value=True),
        Malformed("seq_lens", lambda a: a.seq_lens + 100, by_value=True),
        Malformed("max_seqlen_q", lambda a: 2, by_value=True),
        Malformed("block_size", lambda a: 0),
        Malformed("counts", lambda a: a.seq_lens),
        Malformed("out", lambda a: a.q.float()),
    ),
)
