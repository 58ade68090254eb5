"""Which keys a request reads, and where a paged cache keeps them."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.registry.op import Arguments


def cyclic_slots(places: Tensor, cache_capacity: int, sink_tokens: int = 0) -> Tensor:
    """The slot, within its request, of the token at each place. Slot `s` is row `s % page` of its page `s // page`.

    The sink tokens stay in the first slots, and the others go round the rest. With no capacity a slot is its place.
    """
    if not cache_capacity:
        return places
    return torch.where(
        places < sink_tokens, places, sink_tokens + (places - sink_tokens) % (cache_capacity - sink_tokens)
    )


def least_capacity(window_left: int, chunk_size: int, sink_tokens: int, new: int) -> int:
    """The capacity at which a step's `new` tokens overwrite no key that its first query sees."""
    return sink_tokens + min(reach for reach in (window_left, chunk_size - 1) if reach >= 0) + max(new, 1)


def by_token(cache: Tensor, kv_layout: str) -> Tensor:
    """A view `[..., tokens, heads, width]` of a tensor in either layout."""
    return cache.transpose(-3, -2) if kv_layout == "HND" else cache


def live_places(length: int, new: int, window_left: int, chunk_size: int, sink_tokens: int) -> Tensor:
    """On the host, the places of the keys, less those that the window or the chunk hides from every query."""
    if new == 0:
        return torch.arange(0)
    cached = max(length - new, 0)
    chunk_start = cached - cached % chunk_size if chunk_size > 0 else 0
    start = max(cached - window_left, chunk_start) if window_left >= 0 else chunk_start
    return torch.cat(
        [torch.arange(chunk_start, max(min(sink_tokens, start), chunk_start)), torch.arange(start, length)]
    )


def live_keys(a: Arguments, rows: tuple, length: int, new: int) -> Tensor:
    """`live_places` for the request whose queries are `rows`, less the keys outside all their `key_bounds`."""
    places = live_places(length, new, a.window_left, a.chunk_size, a.sink_tokens).to(a.q.device)
    if a.key_bounds is None:
        return places
    start, end = a.key_bounds[rows].unbind(1)
    some = start < end
    within = (places >= start[some].min()) & (places < end[some].max()) if some.any() else places < 0
    return places[within if a.position_offsets is None else within | (places >= length - new)]


def evicted(a: Arguments, length: int, new: int) -> int:
    """How many tokens lie between the sink tokens and the window of a request's first query."""
    return max(length - new - a.window_left - a.sink_tokens, 0) if a.window_left >= 0 else 0
