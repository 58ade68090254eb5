"""attention.paged_attention: packed queries attend to a cache of pages."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import INDICES
from kernelcat.ops.common.regions import part
from kernelcat.ops.common.rules import affordable
from kernelcat.ops.paged import contract, features
from kernelcat.ops.paged.addressing import by_token, cyclic_slots, least_capacity, live_keys
from kernelcat.ops.paged.formula import Request, attend_requests, decoded
from kernelcat.ops.paged.results import defined, returned, value_dim
from kernelcat.registry.op import Arguments, Op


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
    causal: bool = True,
    sm_scale: float | None = None,
    window_left: int = -1,
    chunk_size: int = 0,
    sink_tokens: int = 0,
    sinks: Tensor | None = None,
    logit_cap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    position_offsets: Tensor | None = None,
    logn_length: int = 0,
    relative_bias: Tensor | None = None,
    relative_max_distance: int = 0,
    custom_mask: Tensor | None = None,
    tree_mask: Tensor | None = None,
    block_sparse: Sequence[int] | None = None,
    cache_capacity: int = 0,
    shift_cos_sin: Tensor | None = None,
    shift_is_neox: bool = True,
    k_block_scales: Tensor | None = None,
    v_block_scales: Tensor | None = None,
    q_scale: float | Tensor | None = None,
    cache_indirection: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: float | Tensor | None = None,
    out_block_scales: Tensor | None = None,
    window_right: int = -1,
    key_bounds: Tensor | None = None,
    qv: Tensor | None = None,
    out_scales_swizzled: bool = False,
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

    Positions. A key's position `j` is its place, and query `i` has `p = length - n + i`. With `position_offsets [T]`,
    each in `0 .. n - 1`, new token `i` is at `length - n + offset` instead, both as a query and as the key at place
    `length - n + i`; the length is then 0 or at least `n`. Divisions round down, also where `p` is negative.

    Key `j` is visible to head `h` if all of these hold:
    - `causal`: `j <= p`.
    - `window_left >= 0`: `j >= p - window_left` or `j < sink_tokens`.
    - `window_right >= 0`: `j <= p + window_right`.
    - `key_bounds`, any integers `[T, 2]`: `start <= j < end`, for the query's `(start, end)`.
    - `chunk_size > 0`: `j // chunk_size == p // chunk_size`.
    - `custom_mask`, bool `[B or 1, Hq or 1, >= max_seqlen_q, >= length]`: its entry `[b, h, i, x]`.
    - `tree_mask`, int32 `[T, words]`: if the key is new token `t < 32 * words`, bit `t % 32` of the query's word
      `t // 32`. Cached keys and later new tokens are not restricted, so a long prefill joins a batch of trees with rows
      of -1.
    - `block_sparse = (size, local_blocks, vertical_stride, head_step)`: `abs(p // size - j // size) < local_blocks`, or
      `(j // size + h * head_step + 1) % vertical_stride == 0`.

    A score is the dot product of query and key. With `qv [T, Hq, Dv]`, that of `qv` and the value is added, as in MLA
    with separate latent and rotary caches; this excludes quantised caches, `k_scale`, `v_scale` and `shift_cos_sin`. It
    is then taken through these steps in order:
    - `sm_scale` multiplies it; None means `D ** -0.5`, or with `qv`, `(D + Dv) ** -0.5`.
    - `logn_length`: it is multiplied by `max(1, log(p + 1) / log(logn_length))`.
    - `logit_cap`: it becomes `cap * tanh(score / cap)`.
    - `alibi_slopes [Hq]` or `[B, Hq]`: `slope * abs(j - p)` is subtracted.
    - `relative_bias`, shaped and indexed like `custom_mask`, is added, and may hold -inf. With
      `relative_max_distance > 0` it is `[Hq, buckets]` instead, indexed by T5's bucket of `j - p`, which is two-sided
      unless `causal`.
    `sinks [Hq]` then joins the denominator and the LSE, once.

    `shift_cos_sin [rows, R]` holds cosines, then sines, as for `apply_rope`. Queries and keys then come unrotated, and
    their first R features are turned here, in halves if `shift_is_neox` and otherwise in neighbouring pairs. With no
    window, each is turned by its position. With one, StreamingLLM's evicted tokens do not count: a sink token is turned
    by `j` and its query by `min(p, sink_tokens + window_left)`; any other key by `j - e` and its query by `p - e`,
    where `e = max(length - n - window_left - sink_tokens, 0)`. The table needs `length - e` rows. A negative `p` reads
    row 0. No other option sees this shift. `shift_is_neox` only qualifies the table, and does nothing without one.

    Formats. A value is the stored number times its scale: a positive number, or a tensor with one element, or one for
    each KV head, or for `q_scale` also for each query head. A 2-D tensor has such a row for each request. Caches have
    the dtype of `q`, or int8, e4m3 or e5m2, or are NVFP4: uint8 of half the width, the even element in the low nibble,
    with e4m3 `k_block_scales` and `v_block_scales` in the caches' layout, one for each 16 elements. A `q` in e4m3 asks
    for fp8 matmuls, which may round the softmax weights to e4m3; it needs an fp8 cache, and excludes `shift_cos_sin`.

    The output is divided by `out_scale` and stored in `out`, or a new tensor of `out_dtype`: by default that of `q`, or
    bfloat16 for e4m3. fp8 saturates. With e4m3 `out_block_scales [T, Hq, Dv / 16]`, which is written, the output is
    NVFP4. With `out_scales_swizzled` those scales are the matrix `[T, Hq * Dv / 16]`, padded to multiples of 128 and 4,
    and stored in the tiles of 128 by 4 that NVFP4 matmuls read. Its padding is left as it is.
    """
    a = Arguments(**locals())
    return attend_requests(a, _requests(a), "NHD", value_dim(v_cache))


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
    contract.check_options(c, a, "T", "_")
    contract.check_output(c, a, "T Hq")
    if c.integer("cache_capacity", 0):
        _check_capacity(c, a)


def _check_values(a: Arguments) -> None:
    contract.check_packing("cu_seqlens_q", a.cu_seqlens_q, len(a.q))
    check_range("seq_lens", a.seq_lens, 0, 2**30)
    spans = list(_spans(a))
    contract.check_option_values(a, (span[1:] for span in spans))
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
        features=features.PAGED,
        returns=lambda a: returned(a, a.v_cache),
        reference_rules=(affordable(lambda a: min(a.max_seqlen_q, len(a.q)), lambda a: a.q.shape[1]),),
        defined=defined,
        infinities={"return[1]": -math.inf},
        cases="kernelcat.ops.paged.cases.paged_attention:CASES",
    )
)
