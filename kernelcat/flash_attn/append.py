"""Appending a step's keys and values to a cache in place, and rotating them and the queries."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.flash_attn.batch import Keys, Tokens

_write_paged_kv = get_kernel("attention.write_paged_kv")
_apply_rope = get_kernel("attention.apply_rope")


class Rotary(NamedTuple):
    """The tables `[positions, R / 2]`, and the position `[B]` of each request's first new token."""

    cos: Tensor
    sin: Tensor
    interleaved: bool
    starts: Tensor

    def gathered(self, request: Tensor, token: Tensor) -> tuple[Tensor, Tensor]:
        """Positions, and the table that they index. It holds these tokens' rows alone, so the whole is never copied."""
        positions = torch.where(token < 0, 0, self.starts[request] + token)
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


def appending(cache: Keys, k: Tokens, v: Tensor, rotary: Rotary | None) -> tuple[Keys, Callable[[], Any]]:
    """The cache with its new lengths, and the call that stores `k` and `v` after each request's keys."""
    for name, new, old in (("k", k.rows, cache.k), ("v", v, cache.v)):
        if new.dtype != old.dtype:
            raise ValueError(f"{name}: expected the dtype of its cache, {old.dtype}, got {new.dtype}")
    (tables, lengths), (request, token) = cache.paged(k.requests), k.places()
    place, page = lengths[request] + token, cache.k.shape[1]
    # A token past its request's last page must not land in the next request's.
    fits = (token >= 0) & (place >= 0) & (place < tables.shape[1] * page)
    pages = tables[request, torch.where(fits, place // page, 0)].long()
    slots = torch.where(fits, pages * page + place % page, -1)
    rope: dict[str, object] = {}
    if rotary is not None:
        positions, table = rotary.gathered(request, token)
        rope = {"positions": positions, "cos_sin": table, "is_neox": not rotary.interleaved}
    rows = {"k": _widened(k.rows.flatten(0, -3)), "v": _widened(v.flatten(0, -3))}
    grown = cache._replace(lengths=lengths + k.counts())
    return grown, lambda: _write_paged_kv(None, cache.k, cache.v, slots, **rows, **rope)
