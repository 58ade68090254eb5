"""attention.paged_attention: packed queries attend to a cache of pages."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from kernelcat.attention_options import AttentionOptions, takes_attention_options, with_options
from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import INDICES
from kernelcat.ops.common.regions import part
from kernelcat.ops.common.rules import affordable
from kernelcat.ops.paged import contract
from kernelcat.ops.paged.addressing import by_token, cyclic_slots, least_capacity, live_keys
from kernelcat.ops.paged.formula import Request, attend_requests, decoded
from kernelcat.ops.paged.options import PAGED_FEATURES, check_option_values, check_options
from kernelcat.ops.paged.results import defined, returned, value_dim
from kernelcat.registry.op import Arguments, Op


@takes_attention_options
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    max_seqlen_q: int,
    *,
    kv_layout: str = "NHD",
    cache_capacity: int = 0,
    cache_indirection: Tensor | None = None,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over pages. Returns the output `[T, Hq, Dv]`, or with `return_lse` that and the LSE `[T, Hq]`.

    Request `b` owns the `n <= max_seqlen_q` rows `cu_seqlens_q[b] : cu_seqlens_q[b + 1]` of `q [T, Hq, D]`, counting
    from row 0, and has `length = seq_lens[b]` keys, its new tokens included. `n` may exceed the length, as in cross
    attention. The caches are `[pages, page, Hkv, D or Dv]`, or `[pages, Hkv, page, D or Dv]` if `kv_layout` is "HND". A
    query that sees no key gets the output 0, and the LSE -inf or its sink. Rows that no request owns get 0 and -inf.

    Places. The key at place `x` is in slot `s = x`: row `s % page` of the page `block_tables[b, s // page]`.
    - `cache_capacity`: from `x = sink_tokens` on, `s = sink_tokens + (x - sink_tokens) % (capacity - sink_tokens)`. It
      must be at least `sink_tokens + reach + max_seqlen_q`, where `reach` is `window_left` or `chunk_size - 1`, the
      smaller.
    - `cache_indirection [B, slots]`: slot `s` is found through the row `cache_indirection[b, s]` of `block_tables`.
    Slots past the length may hold anything. So may a page whose keys the window or the chunk hides from all of a
    request's queries, and its entries in the tables. So may the keys before the earliest start, and from the latest
    end, of its queries' `key_bounds`, unless `position_offsets` places them.
    """
    a = with_options(locals())
    return attend_requests(a, _requests(a), "NHD", value_dim(v_cache))


paged_attention.__doc__ = f"{inspect.getdoc(paged_attention)}\n\n{inspect.getdoc(AttentionOptions)}"


def _spans(a: Arguments) -> Iterator[tuple[int, tuple[slice], int, int]]:
    """The index, rows, length and new tokens of each request that has queries."""
    bounds = itertools.pairwise(a.cu_seqlens_q.tolist())
    for b, ((start, end), length) in enumerate(zip(bounds, a.seq_lens.tolist(), strict=True)):
        if end > start:
            yield b, (slice(start, end),), length, end - start


def _page_size(a: Arguments) -> int:
    return a.k_cache.shape[2 if a.kv_layout == "HND" else 1]


def _pages(a: Arguments, b: int, slots: Tensor) -> Tensor:
    row = b if a.cache_indirection is None else a.cache_indirection[b, slots].long()
    return a.block_tables[row, slots // _page_size(a)].long()


def _requests(a: Arguments) -> Iterator[Request]:
    for b, rows, length, new in _spans(a):
        places = live_keys(a, rows, length, new)
        slots = cyclic_slots(places, a.cache_capacity, a.sink_tokens)
        at = _pages(a, b, slots), slots % _page_size(a)
        k, v, k_blocks, v_blocks = (
            None if cache is None else part(by_token(cache, a.kv_layout), at)
            for cache in (a.k_cache, a.v_cache, a.k_block_scales, a.v_block_scales)
        )
        assert k is not None and v is not None
        yield Request(b, rows, length, places, *decoded(a, b, (k, k_blocks), (v, v_blocks)))


def _check_capacity(c: Checker, a: Arguments) -> None:
    if a.window_left < 0 and not a.chunk_size:
        fail("cache_capacity", "0 without window_left or chunk_size, since every key stays visible", a.cache_capacity)
    if a.cache_capacity < (needed := least_capacity(a.window_left, a.chunk_size, a.sink_tokens, c["Q"])):
        parts = "the sink tokens, the keys in a query's reach and max_seqlen_q new ones"
        fail("cache_capacity", f"at least {needed}, for {parts}", a.cache_capacity)


def _check(a: Arguments) -> None:
    c = Checker(a)
    pages = "pages Hkv page" if contract.check_layout(c, "kv_layout") else "pages page Hkv"
    contract.check_operands(c, "T Hq", "k_cache", "v_cache", pages)
    if c["page"] < 1:
        fail("k_cache", "pages of at least one token", list(a.k_cache.shape))
    c.tensor("cu_seqlens_q", "B+1", INDICES)
    c.tensor("seq_lens", "B", INDICES)
    beams = c.tensor("cache_indirection", "B _", INDICES, optional=True)
    c.tensor("block_tables", ">=B _" if beams is None else "_ _", INDICES)
    contract.check_longest(c)
    check_options(c, a, "T", "_")
    contract.check_output(c, a, "T Hq")
    if c.integer("cache_capacity", 0):
        _check_capacity(c, a)


def _check_values(a: Arguments) -> None:
    contract.check_packing("cu_seqlens_q", a.cu_seqlens_q, len(a.q))
    check_range("seq_lens", a.seq_lens, 0, 2**30)
    spans = list(_spans(a))
    check_option_values(a, (span[1:] for span in spans))
    for b, rows, length, new in spans:
        used = min(length, a.cache_capacity or length)
        if used > (room := a.block_tables.shape[1] * _page_size(a)):
            fail("seq_lens", f"at most the {room} tokens that a row of block_tables holds", length)
        slots = cyclic_slots(live_keys(a, rows, length, new), a.cache_capacity, a.sink_tokens)
        if a.cache_indirection is not None:
            if used > a.cache_indirection.shape[1]:
                fail(
                    "cache_indirection", f"a column for each of a request's {used} slots", a.cache_indirection.shape[1]
                )
            check_range("cache_indirection", a.cache_indirection[b, slots], 0, len(a.block_tables) - 1)
        check_range("block_tables", _pages(a, b, slots), 0, len(a.k_cache) - 1)


PAGED_ATTENTION = register_op(
    Op(
        "attention.paged_attention",
        paged_attention,
        check=_check,
        check_values=_check_values,
        writes=("out", "out_block_scales"),
        roles={"q": "q", "kv": "k_cache"},
        features=PAGED_FEATURES,
        returns=lambda a: returned(a, a.v_cache),
        reference_rules=(affordable(lambda a: min(a.max_seqlen_q, len(a.q)), lambda a: a.q.shape[1]),),
        defined=defined,
        infinities={"return[1]": -math.inf},
        cases="kernelcat.ops.paged.cases.paged_attention:CASES",
    )
)
