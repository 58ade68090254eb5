"""Appending a step's keys and values to a cache in place, and rotating them and the queries."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.flash_attn.batch import Keys, Tokens
from kernelcat.flash_attn.faults import Faults
from kernelcat.guards.indices import report_offsets, report_outside

_write_paged_kv = get_kernel("attention.write_paged_kv")
_apply_rope = get_kernel("attention.apply_rope")


class Rotary(NamedTuple):
    """The tables `[positions, R / 2]`, and the position `[B]` of each request's first new token."""

    cos: Tensor
    sin: Tensor
    interleaved: bool
    starts: Tensor

    def checked(self, name: str, queries: Tokens, keys: Tokens, in_order: bool, faults: Faults) -> Rotary:
        """With starts from which the queries and the keys stay within the tables."""
        if self.cos.dim() != 2 or self.cos.shape != self.sin.shape or not self.cos.shape[0]:
            got = f"{list(self.cos.shape)} and {list(self.sin.shape)}"
            raise ValueError(f"rotary_cos, rotary_sin: expected one shape [positions, R / 2], got {got}")
        if 2 * self.cos.shape[1] > (dim := keys.rows.shape[-1]):
            wanted = f"a column for each pair of rotated features, so at most {dim // 2}"
            raise ValueError(f"rotary_cos, rotary_sin: expected {wanted}, got {self.cos.shape[1]}")
        turned = torch.zeros_like(self.starts) + queries.counts()
        needed = (turned if in_order else turned.clamp_max(1)).clamp_min(keys.counts())
        return self._replace(starts=faults.checked(name, self.starts, self.cos.shape[0] - needed, used=needed > 0))

    def gathered(self, request: Tensor, token: Tensor) -> tuple[Tensor, Tensor]:
        """Positions, and the table that they index. It holds these tokens' rows alone, so the whole is never copied."""
        positions = (self.starts[request] + token).clamp(0, self.cos.shape[0] - 1)
        table = torch.cat([_widened(half.index_select(0, positions)) for half in (self.cos, self.sin)], 1)
        return torch.arange(token.shape[0], device=token.device), table


def _widened(rows: Tensor) -> Tensor:
    """The ops rotate and store no fp8 rows. These go through fp32, which holds them exactly."""
    return rows.float() if rows.itemsize == 1 else rows


def rotated(queries: Tokens, rotary: Rotary, in_order: bool) -> Tokens:
    """Unless they are `in_order`, all of a request's queries stand at the position of its first."""
    request, token = queries.places()
    q, where = queries.rows, rotary.gathered(request, token if in_order else token.clamp_max(0))
    turned = _apply_rope(_widened(q.flatten(0, -3)), None, *where, is_neox=not rotary.interleaved)[0]
    if q.itemsize == 1:  # PyTorch would turn what overflows into NaN
        turned = turned.clamp(torch.finfo(q.dtype).min, torch.finfo(q.dtype).max).to(q.dtype)
    return queries._replace(rows=turned.view(q.shape))


def with_checked_offsets(k: Tokens, faults: Faults) -> Tokens:
    if k.offsets is None:
        return k
    bad = report_offsets(faults.function, "cu_seqlens_k_new", k.offsets, k.rows.shape[0])
    faults.add(bad.expand(k.requests))
    return k._replace(offsets=k.offsets.masked_fill(bad, 0))


def appending(
    cache: Keys, k: Tokens, v: Tensor, rotary: Rotary | None, table_name: str, faults: Faults
) -> tuple[Keys, Callable[[], Any]]:
    """The cache with its new lengths, and the call that stores `k` and `v` after each request's keys."""
    for name, new, old in (("k", k.rows, cache.k), ("v", v, cache.v)):
        if new.dtype != old.dtype:
            raise ValueError(f"{name}: expected the dtype of its cache, {old.dtype}, got {new.dtype}")
    (tables, lengths), (request, token) = cache.paged(k.requests), k.places()
    if tables.shape[0] != k.requests:
        raise ValueError(f"{table_name}: expected a row for each of {k.requests} requests, got {list(tables.shape)}")
    page, counts = cache.k.shape[1], k.counts()
    # A token past its request's last page must not land in the next request's.
    lengths = faults.checked("cache_seqlens", lengths, tables.shape[1] * page - counts)
    assert faults.requests is not None
    place, stored = lengths[request] + token, (token >= 0) & ~faults.requests[request]
    pages = tables[request, (place // page).masked_fill(~stored, 0)].long()
    skipped = ~stored | report_outside(faults.function, table_name, pages, cache.k.shape[0], used=stored)
    slots = (pages * page + place % page).masked_fill(skipped, -1)
    rope: dict[str, object] = {}
    if rotary is not None:
        positions, table = rotary.gathered(request, token)
        rope = {"positions": positions, "cos_sin": table, "is_neox": not rotary.interleaved}
    rows = {"k": _widened(k.rows.flatten(0, -3)), "v": _widened(v.flatten(0, -3))}
    grown = cache._replace(lengths=(lengths + counts).masked_fill(faults.requests, 0))
    return grown, lambda: _write_paged_kv(None, cache.k, cache.v, slots, **rows, **rope)
