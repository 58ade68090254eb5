"""attention.attention: the options of paged attention, without a cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from kernelcat.attention_options import takes_attention_options, with_options
from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import INDICES
from kernelcat.ops.common.regions import part
from kernelcat.ops.common.rules import affordable
from kernelcat.ops.paged import contract
from kernelcat.ops.paged.addressing import by_token, live_keys
from kernelcat.ops.paged.formula import Request, attend_requests, decoded
from kernelcat.ops.paged.options import SHARED_FEATURES, check_option_values, check_options
from kernelcat.ops.paged.results import defined, returned, value_dim
from kernelcat.registry.op import Arguments, Op


@takes_attention_options
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    q_ranges: Tensor | None = None,
    kv_ranges: Tensor | None = None,
    layout: str = "NHD",
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over plain tensors. Returns the output, or with `return_lse` that and the LSE.

    `q`, `qv`, `k`, `v`, the output and all block scales are `[tokens, heads, width]`, or `[heads, tokens, width]` if
    `layout` is "HND", with any strides before the last. The LSE has the output's shape without its last axis.
    - 3-D tensors are one request.
    - With `cu_seqlens_q` and `cu_seqlens_k [B + 1]`, which start at 0, and `max_seqlen_q`, they are a packed batch.
    - 4-D tensors, with the batch first, are a padded batch. `q_ranges` and `kv_ranges [B, 2]` hold the start and the
      end of each request's live tokens; None means all. `position_offsets`, `tree_mask` and `key_bounds` gain the
      batch axis too.
    Tokens outside the requests may hold anything. Such queries get the output 0 and the LSE -inf.

    A request's `length` live keys are at the positions `0 .. length - 1`, and query `i` of its `n` live ones is at
    `length - n + i`. The keywords then mean what they do in `attention.paged_attention`. In a padded batch
    `custom_mask` and a full `relative_bias` are indexed by place in the padded tensors, padding included; the bits of
    `tree_mask` count live queries.
    """
    a = with_options(locals())
    return attend_requests(a, _requests(a), layout, value_dim(v))


def spans(a: Arguments) -> Iterator[tuple[int, Any, Any]]:
    """The index of each request that has queries, and what selects its queries and its keys from `by_token` views."""

    def bounds(tensor: Tensor, offsets: Tensor | None, ranges: Tensor | None) -> list[Any]:
        if offsets is not None:
            return list(itertools.pairwise(offsets.tolist()))
        whole = [(0, by_token(tensor, a.layout).shape[-3])] * (len(tensor) if tensor.dim() == 4 else 1)
        return whole if ranges is None else ranges.tolist()

    both = zip(bounds(a.q, a.cu_seqlens_q, a.q_ranges), bounds(a.k, a.cu_seqlens_k, a.kv_ranges), strict=True)
    for b, (queries, keys) in enumerate(both):
        if queries[1] > queries[0]:
            batch = (b,) if a.q.dim() == 4 else ()
            yield b, (*batch, slice(*queries)), (*batch, slice(*keys))


def count(rows: Any) -> int:
    return rows[-1].stop - rows[-1].start


def _requests(a: Arguments) -> Iterator[Request]:
    for b, rows, keys in spans(a):
        places = live_keys(a, rows, count(keys), count(rows))
        k, v, k_blocks, v_blocks = (
            None if x is None else part(by_token(x, a.layout)[keys], places)
            for x in (a.k, a.v, a.k_block_scales, a.v_block_scales)
        )
        assert k is not None and v is not None
        corner = (rows[-1].start, keys[-1].start) if a.q.dim() == 4 else (0, 0)
        yield Request(b, rows, count(keys), places, *decoded(a, b, (k, k_blocks), (v, v_blocks)), corner)


def _check_unused(a: Arguments, why: str, *names: str) -> None:
    for name in names:
        if getattr(a, name) is not None:
            fail(name, f"None {why}", "a value")


def _check(a: Arguments) -> None:
    c = Checker(a)
    padded = c.tensor("q", None, None).dim() == 4
    batch = "B " if padded else ""
    q_rows, kv_rows = ("Hq T", "Hkv N") if contract.check_layout(c, "layout") else ("T Hq", "N Hkv")
    contract.check_operands(c, batch + q_rows, "k", "v", batch + kv_rows)
    packed = not padded and (a.cu_seqlens_q is not None or a.cu_seqlens_k is not None)
    if packed:
        c.tensor("cu_seqlens_q", "B+1", INDICES)
        c.tensor("cu_seqlens_k", "B+1", INDICES)
        contract.check_longest(c)
    else:
        _check_unused(a, "unless 3-D tensors hold a packed batch", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q")
        c["B"], c["Q"] = c["B"] if padded else 1, c["T"]
    if padded:
        c.tensor("q_ranges", "B 2", INDICES, optional=True)
        c.tensor("kv_ranges", "B 2", INDICES, optional=True)
    else:
        _check_unused(a, "unless 4-D tensors hold a padded batch", "q_ranges", "kv_ranges")
    check_options(c, a, f"{batch}T", "_" if packed else ">=N")
    contract.check_output(c, a, batch + q_rows)
    if a.out_scales_swizzled and a.layout == "HND":
        fail("out_scales_swizzled", "False with the layout 'HND', whose output is no matrix of tokens", True)


def _check_values(a: Arguments) -> None:
    for tensor, offsets, ranges in ((a.q, "cu_seqlens_q", "q_ranges"), (a.k, "cu_seqlens_k", "kv_ranges")):
        tokens = by_token(tensor, a.layout).shape[-3]
        if getattr(a, offsets) is not None:
            contract.check_packing(offsets, getattr(a, offsets), tokens)
        if (bounds := getattr(a, ranges)) is not None:
            check_range(ranges, bounds, 0, tokens)
            if (bounds[:, 0] > bounds[:, 1]).any():
                fail(ranges, "no start after its end", bounds.tolist())
    check_option_values(a, ((rows, count(keys), count(rows)) for _, rows, keys in spans(a)))


def _longest(a: Arguments) -> int:
    tokens = by_token(a.q, a.layout).shape[-3]
    return tokens if a.max_seqlen_q is None else min(a.max_seqlen_q, tokens)


ATTENTION = register_op(
    Op(
        "attention.attention",
        attention,
        check=_check,
        check_values=_check_values,
        writes=("out", "out_block_scales"),
        roles={"q": "q", "kv": "k"},
        features=SHARED_FEATURES,
        returns=lambda a: returned(a, a.v),
        reference_rules=(affordable(_longest, lambda a: by_token(a.q, a.layout).shape[-2]),),
        defined=defined,
        infinities={"return[1]": -math.inf},
        cases="kernelcat.ops.paged.cases.attention:CASES",
    )
)
