"""One request's attention under every option, for the references of both ops."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.dtypes import working_dtype
from kernelcat.ops.common.regions import as_bits
from kernelcat.ops.merge.formula import merge_partials
from kernelcat.ops.paged.addressing import by_token, evicted
from kernelcat.ops.paged.quantised import decode, encode
from kernelcat.ops.paged.results import Result, empty_results, swizzled_places
from kernelcat.ops.rope.formula import cos_sin, rotate
from kernelcat.ops.slots.formula import add_sinks, attend
from kernelcat.registry.op import Arguments


@dataclass(frozen=True)
class Request:
    """A request of `length` keys, of which `k` and `v [keys, Hkv, D]` hold the values of those at `places`.

    `rows` selects its tokens from anything laid out like the queries, and `corner` is the entry of a table or a mask
    that belongs to its first query and its first key.
    """

    index: int
    rows: tuple[slice] | tuple[int, slice]
    length: int
    places: Tensor
    k: Tensor
    v: Tensor
    corner: tuple[int, int] = (0, 0)


def _own(value: Any, request: int) -> Any:
    """A request's row of scales or slopes, which have one for each request if they are 2-D."""
    return value[request] if isinstance(value, Tensor) and value.dim() == 2 else value


def decoded(
    a: Arguments, request: int, k: tuple[Tensor, Tensor | None], v: tuple[Tensor, Tensor | None]
) -> tuple[Tensor, Tensor]:
    """A request's keys and values, each given as stored numbers and block scales. With `qv`, keys begin with values."""
    dtype = working_dtype(a.q)
    keys = decode(k[0], dtype, _own(a.k_scale, request), k[1])
    values = decode(v[0], dtype, _own(a.v_scale, request), v[1])
    return keys if a.qv is None else torch.cat([values, keys], -1), values


def t5_buckets(ahead: Tensor, buckets: int, max_distance: int, two_sided: bool) -> Tensor:
    """The bucket of a key that lies `ahead` positions after its query."""
    side = buckets // 2 if two_sided else buckets
    exact = side // 2
    distance = ahead.abs() if two_sided else (-ahead).clamp_min(0)
    steps = (distance.clamp_min(exact).double() / exact).log() / math.log(max_distance / exact) * (side - exact)
    far = (exact + (steps + 1e-9).long()).clamp_max(side - 1)  # a whole number of steps may be computed just short
    return torch.where(distance < exact, distance, far) + side * ((ahead > 0) & two_sided)


class _Pairs:
    """The scores and the visibility of a request's queries `i [queries, 1]` against the keys `places[key]`."""

    def __init__(self, a: Arguments, request: Request, new: int, places: Tensor) -> None:
        self.a, self.request, self.places = a, request, places
        cached = request.length - new
        own = torch.arange(new, device=places.device)
        self.q_positions = cached + (own if a.position_offsets is None else a.position_offsets[request.rows].long())
        self.token = places - cached
        self.k_positions = torch.where(self.token < 0, places, self.q_positions[self.token.clamp_min(0)])

    def _entries(self, table: Tensor, i: Tensor, key: Tensor) -> Tensor:
        row, column = self.request.corner
        return table[self.request.index if len(table) > 1 else 0][:, row + i, column + self.places[key]]

    def apply(self, s: Tensor, i: Tensor, key: Tensor, _: Tensor) -> Tensor:
        a, p, j = self.a, self.q_positions[i], self.k_positions[key]
        s = s * (self.request.k.shape[-1] ** -0.5 if a.sm_scale is None else a.sm_scale)
        if a.logn_length:
            s = s * ((p + 1).to(s.dtype).clamp_min(a.logn_length).log() / math.log(a.logn_length))
        if a.logit_cap:
            s = a.logit_cap * torch.tanh(s / a.logit_cap)
        if a.alibi_slopes is not None:
            s = s - _own(a.alibi_slopes, self.request.index).to(s.dtype)[:, None, None] * (j - p).abs()
        if a.relative_max_distance:
            bucket = t5_buckets(j - p, a.relative_bias.shape[1], a.relative_max_distance, not a.causal)
            s = s + a.relative_bias.to(s.dtype)[:, bucket]
        elif a.relative_bias is not None:
            s = s + self._entries(a.relative_bias, i, key).to(s.dtype)
        return s

    def visible(self, i: Tensor, key: Tensor, heads: int) -> Tensor:
        a, p, j = self.a, self.q_positions[i], self.k_positions[key]
        seen = (j <= p) | (not a.causal)
        if a.window_left >= 0:
            seen = seen & ((p - j <= a.window_left) | (j < a.sink_tokens))
        if a.window_right >= 0:
            seen = seen & (j - p <= a.window_right)
        if a.key_bounds is not None:
            bounds = a.key_bounds[self.request.rows]
            seen = seen & (j >= bounds[i, 0]) & (j < bounds[i, 1])
        if a.chunk_size:
            seen = seen & (j // a.chunk_size == p // a.chunk_size)
        if a.custom_mask is not None:
            seen = seen & self._entries(a.custom_mask, i, key)
        if a.tree_mask is not None:
            words, token = a.tree_mask[self.request.rows], self.token[key]
            covered = (token >= 0) & (token < 32 * words.shape[1])
            seen = seen & (~covered | (words[i, token * covered // 32] >> token % 32 & 1).bool())
        if a.block_sparse is not None:
            size, local_blocks, stride, head_step = a.block_sparse
            head = torch.arange(heads, device=i.device)[:, None, None]
            near = (p // size - j // size).abs() < local_blocks
            seen = seen & (near | ((j // size + head * head_step + 1) % stride == 0))
        return seen


def _attend(a: Arguments, request: Request, q: Tensor) -> tuple[Tensor, Tensor]:
    new, heads, _ = q.shape

    def over(q: Tensor, k: Tensor, keys: Tensor | slice) -> tuple[Tensor, Tensor]:
        pairs = _Pairs(a, request, new, request.places[keys])
        out, lse = attend(q[None], k[None, keys], request.v[None, keys], pairs, lambda i, j: pairs.visible(i, j, heads))
        return out[0], lse[0]

    if a.shift_cos_sin is None:
        return over(q, request.k, slice(None))

    def turned(x: Tensor, positions: Tensor) -> Tensor:
        return rotate(x, *cos_sin(a.shift_cos_sin, positions.clamp_min(0)), a.shift_is_neox)

    pairs, gone = _Pairs(a, request, new, request.places), evicted(a, request.length, new)
    p, j = pairs.q_positions, pairs.k_positions
    sink = (j < a.sink_tokens) & (a.window_left >= 0)
    k = turned(request.k, torch.where(sink, j, j - gone))
    last = min(a.sink_tokens + a.window_left, request.length)
    parts = over(turned(q, p - gone), k, ~sink), over(turned(q, p.clamp_max(last)), k, sink)
    return merge_partials(*(torch.stack(both) for both in zip(*parts, strict=True)))


def attend_requests(a: Arguments, requests: Iterable[Request], layout: str, v_dim: int) -> Result:
    """Write the output of a call whose queries are in `layout`, and return what the op returns."""
    dtype = working_dtype(a.q)
    out, lse = empty_results(a, v_dim)
    q = by_token(a.q if a.qv is None else torch.cat([a.qv, a.q], -1), layout)
    values = torch.zeros(*q.shape[:-1], v_dim, dtype=dtype, device=q.device)
    totals = torch.full(q.shape[:-1], -torch.inf, dtype=dtype, device=q.device)
    for request in requests:
        scale = _own(a.q_scale, request.index)
        if isinstance(scale, Tensor):  # it may have an element for each KV head
            scale = scale.flatten().repeat_interleave(q.shape[-2] // scale.numel())
        partial = _attend(a, request, decode(q[request.rows], dtype, scale))
        values[request.rows], totals[request.rows] = add_sinks(*partial, a.sinks)
    stored, block_scales = encode(values, out.dtype, a.out_scale)
    by_token(out, layout).copy_(stored)
    if block_scales is not None and a.out_scales_swizzled:
        as_bits(a.out_block_scales)[swizzled_places(a)] = as_bits(block_scales)
    elif block_scales is not None:
        by_token(a.out_block_scales, layout).copy_(block_scales)
    return out if lse is None else (out, lse.copy_(totals.mT if layout == "HND" else totals))
