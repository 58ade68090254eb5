"""Inputs for the two ops over the packed cache."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.sparse import flash_mla, scoped_decode
from kernelcat.ops.sparse.cases.parts import slot_lists, unlisted
from kernelcat.ops.sparse.packed import EXPONENT_BYTES, QUANTISED, ROW_BYTES, SLOT_BYTES, WIDTH, Scope, sections


def _cache(make: Inputs, pages: int, page_size: int, unused: torch.Tensor, gap: int | None) -> torch.Tensor:
    """All bits are set in the unused slots and bytes, which makes NaN of every kind of element."""
    size = page_size * SLOT_BYTES
    stride = size + (-size % ROW_BYTES if gap is None else gap)
    buffer = torch.full((pages, stride), 255, dtype=torch.uint8, device=make.device)
    cache = buffer[:, :size].unflatten(1, (page_size, 1, SLOT_BYTES))
    rows, exponents = sections(cache)
    quantised = make.normal(pages, page_size, QUANTISED, dtype=torch.float8_e4m3fn, std=64.0, dense=True)
    plain = make.normal(pages, page_size, WIDTH - QUANTISED, dtype=torch.bfloat16, dense=True)
    rows.copy_(torch.cat([quantised.view(torch.uint8), plain.view(torch.uint8)], 2))
    shape = pages, page_size, EXPONENT_BYTES - 1
    exponents[..., :-1] = torch.randint(119, 123, shape, generator=make.generator, dtype=torch.uint8).to(make.device)
    for section in (rows, exponents):
        section.masked_fill_(unused.view(pages, page_size, 1).to(make.device), 255)
    return cache


def _scope(make: Inputs, shape: tuple[int, int, int], page_size: int, full: bool, lengths: bool, gap: Any) -> Scope:
    """Unless the lists are `full`, they have fillers, and beyond their lengths slots that do not exist."""
    batch, queries, entries = shape
    pages = batch * queries * entries // page_size + 2
    lists = slot_lists(make, batch * queries, entries, pages * page_size, not full).view(shape)
    length = torch.full((batch,), entries) if full else entries - torch.arange(batch) * 13 % (entries + 1)
    live = Scope(lists, lists, length if lengths else None).live()
    cache = _cache(make, pages, page_size, unlisted(pages * page_size, lists[live]), gap)
    indices = make.ints(lists.masked_fill(~live & (lists >= 0), 2**30))
    return Scope(cache, indices, make.ints(length) if lengths else None)


def _parts(
    make: Inputs,
    batch: int = 3,
    queries: int = 1,
    heads: int = 4,
    v_dim: int = WIDTH,
    scopes: Sequence[tuple[int, int]] = ((40, 16), (45, 2)),
    dtype: torch.dtype = torch.bfloat16,
    kv_dtype: torch.dtype = torch.uint8,
    scale: float = 0.05,
    sinks: bool = True,
    lengths: bool = True,
    full: bool = False,
    gap: int | None = None,
) -> tuple[torch.Tensor, list[Scope], float, int, torch.Tensor | None]:
    """`scopes` gives each one's entries and page size. `gap` is the bytes between pages."""
    q = make.normal(batch, queries, heads, WIDTH, dtype=torch.bfloat16).to(dtype)
    made = [_scope(make, (batch, queries, entries), size, full, lengths, gap) for entries, size in scopes]
    typed = [scope._replace(cache=scope.cache.view(kv_dtype)) for scope in made]
    return q, typed, scale, v_dim, make.normal(heads, dtype=torch.float32, std=3.0) if sinks else None


def build_flash_mla(make: Inputs, **parameters: Any) -> dict[str, Any]:
    q, scopes, scale, v_dim, sinks = _parts(make, **parameters)
    names = ("k_cache", "indices", "topk_length"), ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length")
    call = {"q": q, "head_dim_v": v_dim, "softmax_scale": scale, "attn_sink": sinks}
    for keywords, scope in zip(names, scopes, strict=False):
        call |= dict(zip(keywords, scope, strict=True))
    return call


def build_scoped_decode(make: Inputs, **parameters: Any) -> dict[str, Any]:
    q, scopes, scale, v_dim, sinks = _parts(make, **parameters)
    first, extra, *_ = [
        SimpleNamespace(blocked_k_quantized=cache, blocked_k=cache, indices_in_kvcache=indices, topk_length=length)
        for cache, indices, length in scopes
    ] + [None]
    return {"q": q, "kv_scope": first, "extra_kv_scope": extra, "sm_scale": scale, "d_v": v_dim, "attn_sink": sinks}


def _cost(q: torch.Tensor, scopes: Iterable[Scope], v_dim: int) -> Cost:
    listed = [scope.indices[scope.live()] for scope in scopes]
    cached = sum(len(slots.unique()) * SLOT_BYTES + size_of(slots) for slots in listed)
    written = q.numel() // WIDTH * (2 * v_dim + 4)
    return Cost(size_of(q) + cached + written, 2 * sum(map(len, listed)) * q.shape[2] * (WIDTH + v_dim))


def _changed(holder: SimpleNamespace, **attributes: Any) -> SimpleNamespace:
    return SimpleNamespace(**vars(holder) | attributes)


_TESTS: dict[str, dict[str, Any]] = {
    "second_scope": {},
    "sinks": {"batch": 1, "scopes": ((300, 16), (150, 2))},
    "one_plain_scope": {"scopes": ((33, 3),), "sinks": False, "lengths": False, "kv_dtype": torch.float8_e4m3fn},
    "several_queries_narrow_values": {"batch": 2, "queries": 3, "v_dim": 200},
    "no_requests": {"batch": 0},
}

_WINDOW, _QUARTER, _SUMMARY = (128, 256), (512, 64), (1024, 2)
_V4 = {"heads": 64, "full": True}

FLASH_MLA = Cases(
    build_flash_mla,
    tests={
        **_TESTS,
        "deepseek": {"heads": 64, "batch": 1, "scopes": (_WINDOW, (70, 64))},
        "odd_addresses": {"gap": 1, "scale": -0.05},
        "no_entries": {"scopes": ((0, 16), (0, 2))},
    },
    benchmarks={"compressed_4x_32": {**_V4, "batch": 32, "scopes": (_WINDOW, _QUARTER)}},
    cost=lambda a: _cost(a.q, flash_mla.scopes_of(a).values(), a.head_dim_v),
    malformed=(
        Malformed("q", lambda a: a.q[..., :448]),
        Malformed("q", lambda a: a.q.half()),
        Malformed("k_cache", lambda a: a.k_cache[..., :576]),
        Malformed("k_cache", lambda a: a.k_cache[:, ::2]),
        Malformed("indices", lambda a: a.indices[:, 0]),
        Malformed("indices", lambda a: torch.full_like(a.indices, 2**20), by_value=True),
        Malformed("head_dim_v", lambda a: 513),
        Malformed("topk_length", lambda a: a.topk_length[:2]),
        Malformed("attn_sink", lambda a: a.attn_sink[:2]),
        Malformed("extra_k_cache", lambda a: a.extra_k_cache.bfloat16()),
        Malformed("extra_indices_in_kvcache", lambda a: a.extra_indices_in_kvcache[:1]),
    ),
    tolerances={"return[1]": 1e-5},
)

SCOPED_DECODE = Cases(
    build_scoped_decode,
    tests={**_TESTS, "float32_queries": {"dtype": torch.float32, "heads": 24}},
    benchmarks={
        "window_1": {**_V4, "batch": 1, "scopes": (_WINDOW,)},
        "window_256": {**_V4, "batch": 256, "scopes": (_WINDOW,)},
        "compressed_4x_1": {**_V4, "batch": 1, "scopes": (_WINDOW, _QUARTER)},
        "compressed_4x_32": {**_V4, "batch": 32, "scopes": (_WINDOW, _QUARTER)},
        "compressed_128x_256": {**_V4, "batch": 256, "scopes": (_WINDOW, _SUMMARY)},
    },
    cost=lambda a: _cost(a.q, scoped_decode.scopes_of(a).values(), a.d_v),
    malformed=(
        Malformed("q", lambda a: a.q[..., :448]),
        Malformed("kv_scope", lambda a: None),
        Malformed("kv_scope", lambda a: _changed(a.kv_scope, blocked_k=a.kv_scope.blocked_k[:, :8])),
        Malformed("kv_scope", lambda a: _changed(a.kv_scope, topk_length=a.kv_scope.topk_length.float())),
        Malformed("extra_kv_scope", lambda a: _changed(a.extra_kv_scope, indices_in_kvcache=None)),
        Malformed("extra_kv_scope", lambda a: _changed(a.extra_kv_scope, topk_length=None), by_value=True),
        Malformed("sm_scale", lambda a: None),
        Malformed("d_v", lambda a: 0),
    ),
    tolerances={"return[1]": 1e-5},
)
