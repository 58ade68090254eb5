"""attention.sparse_attention: each query attends to the tokens, or the blocks of tokens, that it lists."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import FLOATS, FP8, HALVES, INDICES, KERNEL_FLOATS, working_dtype
from kernelcat.ops.common.regions import part
from kernelcat.ops.common.specs import register_hopper, register_triton
from kernelcat.ops.paged.contract import check_longest, check_packing, check_scale
from kernelcat.ops.slots.contract import SINKS, core_widths
from kernelcat.ops.slots.formula import BLOCK, Scoring, add_sinks, attend
from kernelcat.ops.sparse import fp8_rows
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.results import NewTensor, given_or
from kernelcat.registry.spec import Rule


def sparse_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    block_tables: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    max_seqlen_q: int,
    indices: Tensor,
    *,
    block_size: int = 1,
    counts: Tensor | None = None,
    causal: bool = True,
    sm_scale: float | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over listed keys in pages. Returns `[T, Hq, Dv]`, or with `return_lse` that and the LSE `[T, Hq]`.

    The batch is that of `paged_attention`. Request `b` owns the `n <= max_seqlen_q` rows `cu_seqlens_q[b] :
    cu_seqlens_q[b + 1]` of `q [T, Hq, D]` and has `seq_lens[b]` keys, of which its queries are the last `n`. The key at
    position `x` is row `x % page` of the page `block_tables[b, x // page]`.

    Lists. `indices` is `[T, K]`, or `[T, Hkv, K]` with a list for each KV head. An entry `e` names the `block_size`
    positions from `e * block_size` on, and the first of them must be below the request's length. A negative entry is a
    filler wherever it stands, and a repeated one counts twice. With `counts [T]`, only so many of a row's first entries
    are read, and the others cost no time. A query sees the named keys that its request has, and if `causal`, only up
    to its own position. All other keys, and their entries in the tables, may hold anything.

    A query that sees no key gets the output 0, and the LSE -inf or its sink. Rows that no request owns get 0 and -inf.
    Their lists are not read, and neither are those of a request of length 0.

    Caches. They are `[pages, page, Hkv, D or Dv]` in the dtype of `q` or in fp8, with any strides but the last. For
    MLA, pass `k_cache[..., :Dv]` as `v_cache`, and each row is read once. A uint8 `k_cache [pages, page, 1, bytes]`
    holds the rows of `write_fp8_rows`. Their first 512 features are the values, and `v_cache` is None.

    Scores are the dot products times `sm_scale`, by default `D ** -0.5`. `k_scale` and `v_scale` multiply what the
    caches hold; each is a positive number, or a tensor with one element or one for each KV head. `sinks [Hq]` joins the
    denominator and the LSE. The output has the dtype of `q`, and goes into `out` if that is given.
    """
    a = Arguments(**locals())
    dtype, (tokens, heads, head_dim), kv_heads = working_dtype(q), q.shape, k_cache.shape[2]
    values = q.new_zeros(tokens, heads, _value_dim(a), dtype=dtype)
    lse = q.new_full((tokens, heads), -torch.inf, dtype=dtype)
    scoring = Scoring(head_dim**-0.5 if sm_scale is None else sm_scale)
    for rows, keys in listed_keys(a):
        # Each pair of a token and a KV head is a request of its own, with one query.
        k, v = (x.flatten(0, 1)[:, :, None] for x in _gather(a, keys, dtype))
        grouped = q[rows].unflatten(1, (kv_heads, -1)).flatten(0, 1)[:, None]
        seen = keys.seen.flatten(0, 1)[:, None, None]
        found, total = attend(grouped, k, v, scoring, lambda *_, seen=seen: seen)
        values[rows], lse[rows] = add_sinks(found.reshape(values[rows].shape), total.reshape(-1, heads), sinks)
    result = values.to(q.dtype) if out is None else out.copy_(values)
    return (result, lse.to(_lse_dtype(q))) if return_lse else result


class ListedKeys(NamedTuple):
    """Some queries' `entries [n, Hkv, K]` of `request`, and the keys' `positions [n, Hkv, K * block_size]`."""

    request: int
    length: int
    entries: Tensor
    positions: Tensor
    seen: Tensor

    def pages(self, a: Arguments) -> Tensor:
        """Of the keys that are seen."""
        return a.block_tables[self.request, self.positions[self.seen] // a.k_cache.shape[1]].long()


def listed_keys(a: Arguments) -> Iterator[tuple[slice, ListedKeys]]:
    """For a few rows of a request at a time."""
    kv_heads, width, device = a.k_cache.shape[2], a.indices.shape[-1], a.q.device
    lists = a.indices[:, None].expand(-1, kv_heads, -1) if a.indices.dim() == 2 else a.indices
    step = max(BLOCK // max(kv_heads * width * a.block_size * a.q.shape[2], 1), 1)
    bounds = itertools.pairwise(a.cu_seqlens_q.tolist())
    for b, ((first, end), length) in enumerate(zip(bounds, a.seq_lens.tolist(), strict=True)):
        for start in range(first, end, step):
            rows = slice(start, min(start + step, end))
            used = torch.tensor(width, device=device) if a.counts is None else a.counts[rows, None, None]
            entries = lists[rows].long().masked_fill((torch.arange(width, device=device) >= used) | (length == 0), -1)
            starts = entries.clamp(-1, length)[..., None] * a.block_size
            positions = (starts + torch.arange(a.block_size, device=device)).flatten(2)
            own = length - end + torch.arange(rows.start, rows.stop, device=device)[:, None, None]
            seen = (positions >= 0) & (positions <= (own if a.causal else length - 1))
            yield rows, ListedKeys(b, length, entries, positions, seen)


def _gather(a: Arguments, keys: ListedKeys, dtype: torch.dtype) -> Iterator[Tensor]:
    """The keys, and then the values, `[n, Hkv, K * block_size, _]`. Those that are not seen are 0."""
    page, row, head = keys.pages(a), keys.positions[keys.seen] % a.k_cache.shape[1], keys.seen.nonzero()[:, 1]
    if a.v_cache is None:
        latents = fp8_rows.read_rows(a.k_cache, page, row, dtype)
        stored = [latents, latents[:, : fp8_rows.VALUE_DIM]]
    else:
        stored = [part(cache, (page, row, head)).to(dtype) for cache in (a.k_cache, a.v_cache)]
    for found, scale in zip(stored, (a.k_scale, a.v_scale), strict=True):
        rows = found.new_zeros(*keys.seen.shape, found.shape[1])
        rows[keys.seen] = found
        yield rows * (scale.to(dtype).reshape(-1, 1, 1) if isinstance(scale, Tensor) else scale or 1)


def _value_dim(a: Arguments) -> int:
    return fp8_rows.VALUE_DIM if a.v_cache is None else a.v_cache.shape[3]


def _lse_dtype(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def _check_caches(c: Checker, q: Tensor) -> None:
    k = c.tensor("k_cache", "pages page Hkv _", (q.dtype, *FP8, torch.uint8), dense_rows=True)
    c.groups("k_cache")
    if k.dtype == torch.uint8:
        c.shape("q", q, f"T Hq {fp8_rows.check_cache(c, 'k_cache').width}")
        c.unused("with fp8 rows, which hold their own values and scales", "v_cache", "k_scale", "v_scale")
        c["Dv"] = fp8_rows.VALUE_DIM
        return
    c.shape("k_cache", k, "pages page Hkv D")
    if c["page"] < 1:
        fail("k_cache", "pages of at least one token", list(k.shape))
    v = c.tensor("v_cache", "pages page Hkv Dv", k.dtype, dense_rows=True)
    if c["Dv"] < 1:
        fail("v_cache", "a width of 1 or more", list(v.shape))
    check_scale(c, "k_scale", "Hkv")
    check_scale(c, "v_scale", "Hkv")


def _check(a: Arguments) -> None:
    c = Checker(a)
    q = c.tensor("q", "T Hq D", FLOATS, dense_rows=True)
    if c["D"] < 1 or c["Hq"] < 1:
        fail("q", "at least one head, of width 1 or more", list(q.shape))
    _check_caches(c, q)
    c.tensor("cu_seqlens_q", "B+1", INDICES)
    c.tensor("seq_lens", "B", INDICES)
    c.tensor("block_tables", ">=B _", INDICES)
    check_longest(c)
    indices = c.tensor("indices", None, INDICES)
    c.shape("indices", indices, "T K" if indices.dim() == 2 else "T Hkv K")
    c.integer("block_size", 1, 2**20)
    c.tensor("counts", "T", INDICES, optional=True)
    c.flags("causal", "return_lse")
    c.number("sm_scale", optional=True)
    c.tensor("sinks", "Hq", FLOATS, optional=True)
    c.tensor("out", "T Hq Dv", q.dtype, optional=True, dense_rows=True, written=True)


def _check_values(a: Arguments) -> None:
    check_packing("cu_seqlens_q", a.cu_seqlens_q, len(a.q))
    new, room = a.cu_seqlens_q.diff(), min(a.block_tables.shape[1] * a.k_cache.shape[1], 2**30)
    if len(new) and (longest := int(new.max())) > a.max_seqlen_q:
        fail("max_seqlen_q", f"at least the {longest} queries of the longest request", a.max_seqlen_q)
    check_range("seq_lens", a.seq_lens[new > 0], 0, room)
    if isinstance(a.k_scale, Tensor) and (a.k_scale < 0).any():
        fail("k_scale", "no negative number", float(a.k_scale.min()))
    for _, keys in listed_keys(a):
        check_range("indices", keys.entries, None, (keys.length - 1) // a.block_size)
        check_range("block_tables", keys.pages(a), 0, len(a.k_cache) - 1)


def _returns(a: Arguments) -> Any:
    out = given_or(a.out, NewTensor((*a.q.shape[:2], _value_dim(a)), a.q.dtype))
    return (out, NewTensor(a.q.shape[:2], _lse_dtype(a.q))) if a.return_lse else out


_FEATURES = (
    Feature("blocks", lambda a: a.block_size != 1, {"block_size": 1}),
    Feature("counts", lambda a: a.counts is not None, {"counts": None}),
    Feature("not_causal", lambda a: not a.causal, {"causal": True}),
    Feature("kv_scales", lambda a: a.k_scale is not None or a.v_scale is not None, {"k_scale": None, "v_scale": None}),
    SINKS,
    Feature("lse", lambda a: bool(a.return_lse), {"return_lse": False}),
)

SPARSE_ATTENTION = register_op(
    Op(
        "attention.sparse_attention",
        sparse_attention,
        check=_check,
        check_values=_check_values,
        writes=("out",),
        roles={"q": "q", "kv": "k_cache"},
        features=_FEATURES,
        returns=_returns,
        infinities={"return[1]": -math.inf},
        cases="kernelcat.ops.sparse.cases.sparse_attention:CASES",
    )
)

_LIMITS = (
    core_widths(lambda a: (a.q, _value_dim(a))),
    Rule("fewer than 2^31 rows of keys", lambda a: a.k_cache.shape[:2].numel() < 2**31),
    Rule(
        "at most 2^30 listed keys for a query, and 2^34 for all",
        lambda a: a.indices.shape[-1] * a.block_size * max(len(a.q), 16) <= 2**34,
    ),
    Rule("bfloat16 queries for fp8 rows", lambda a: a.v_cache is not None or a.q.dtype == torch.bfloat16),
)

register_triton(
    SPARSE_ATTENTION,
    "sparse.paged:sparse_attention",
    KERNEL_FLOATS,
    {"kv": (*KERNEL_FLOATS, *FP8, torch.uint8)},
    description="The attention core, finding each listed key through the block table",
    features={feature.name for feature in _FEATURES},
    can_use=_LIMITS,
)

register_hopper(
    SPARSE_ATTENTION,
    "sparse.paged_sm90:sparse_attention",
    HALVES,
    {"kv": (*HALVES, torch.uint8)},
    description="Warp-specialised Gluon: 64 heads share one read of each listed row",
    features={feature.name for feature in _FEATURES},
    can_use=(
        Rule(
            "fp8 rows, or one KV head of dims 576/512 or 512/512, whose values have the strides of the keys",
            lambda a: (
                a.v_cache is None
                or (
                    (*a.k_cache.shape[2:], a.v_cache.shape[3]) in ((1, 576, 512), (1, 512, 512))
                    and a.k_cache.stride() == a.v_cache.stride()
                )
            ),
        ),
        *_LIMITS,
    ),
)
