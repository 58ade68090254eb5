"""Turn a pattern and a padding mask into calls of `attention.attention`, once for all the layers of a step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.utils import is_tracing

from kernelcat.layers.huggingface.patterns import Pattern

# The keywords of one call that say which keys are visible. A step's calls cover different queries, or if they return
# their LSE, different keys.
Keywords = dict[str, Any]


def rule(causal: bool, window: int | None = None, chunk: int = 0) -> Keywords:
    call: Keywords = {"causal": causal}
    if window:
        call["window_left"] = window - 1
    if chunk:
        call["chunk_size"] = chunk
    return call


def pairs(start: Tensor, end: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(start, end), -1).int()


def by_key(live: Tensor, queries: int) -> Tensor:
    """A mask that stores one row for all the queries."""
    return live[:, None, None].expand(-1, 1, queries, -1)


def _leading_gap(live: Tensor) -> Tensor:
    return (live.cumsum(-1) == 0).sum(-1)


def _survey(live: Tensor, start: Tensor, stop: Tensor | int) -> tuple[Tensor, bool, bool, bool]:
    """Where each row's live keys end, and whether all rows are one run from `start`, reach `stop`, and are whole.

    This is the step's one wait for the device. A trace cannot wait, and gets the answers that are always safe.
    """
    end = start + live.sum(-1)
    if is_tracing(live):
        return end, False, False, False
    broken = live & (torch.arange(live.shape[1], device=live.device) >= end[:, None])
    unbroken, flush, whole = torch.stack([~broken.any(), (end == stop).all(), live.all()]).tolist()
    return end, unbroken, flush, whole


def bidirectional_calls(live: Tensor | None, queries: int) -> list[Keywords]:
    """`live [batch, keys]` is the padding mask. Padding tokens ask like any other, since some models use the answer."""
    call = rule(False)
    if live is None:
        return [call]
    start = _leading_gap(live)
    end, unbroken, _, whole = _survey(live, start, live.shape[1])
    if not unbroken:
        return [{**call, "custom_mask": by_key(live, queries)}]
    return [call if whole else {**call, "kv_ranges": pairs(start, end)}]


def causal_calls(
    pattern: Pattern,
    live: Tensor | None,
    shape: tuple[int, ...],
    q_offset: Tensor | int,
    kv_offset: int,
    device: torch.device,
) -> list[Keywords]:
    """The offsets are the positions of the first query and the first key. A static cache has room past the queries."""
    batch, _, queries, keys = shape
    call = rule(True, pattern.window, pattern.chunk)
    first = q_offset - kv_offset
    filled = not isinstance(first, Tensor) and first + queries == keys
    if live is None and filled and (not pattern.chunk or kv_offset == 0):  # Only padding moves the first chunk.
        return [call]

    start = torch.zeros(batch, dtype=torch.long, device=device)
    stop, places = start + (first + queries), torch.arange(keys, device=device)
    if pattern.chunk_origins is not None:
        # The op counts chunks from the first live key, so the keys start where the first query's chunk does.
        chunks_before = (q_offset - pattern.chunk_origins).clamp_min(0) // pattern.chunk
        start = (pattern.chunk_origins + chunks_before * pattern.chunk - kv_offset).minimum(stop)
    elif live is not None:
        start = _leading_gap(live).minimum(stop)

    def row(place: Tensor) -> Tensor:
        return (place - first).clamp(0, queries)

    to_stop = {**call, "kv_ranges": pairs(start, stop)}
    if queries > 1:
        to_stop["q_ranges"] = pairs(row(start), row(stop))
    if live is None:
        return [to_stop]
    live = live & (places >= start[:, None]) & (places < stop[:, None])
    end, unbroken, flush, whole = _survey(live, start, stop)
    if not unbroken:
        return [{**to_stop, "custom_mask": by_key(live, queries)}]
    if flush:
        return [call if filled and whole else to_stop]

    # Padding on the right sees the live keys too, and `generate` reads its first logits there.
    tokens = {**call, "kv_ranges": pairs(start, end), "q_ranges": pairs(row(start), row(end))}
    if pattern.window or pattern.chunk:
        padding = {**to_stop, "custom_mask": by_key(live, queries)}
    else:
        padding = {**tokens, "causal": False}
    return [tokens, {**padding, "q_ranges": pairs(row(end), row(stop))}]


def packed_calls(
    pattern: Pattern, mask_function: Callable[..., Tensor], batch: int, tokens: int, device: torch.device
) -> list[Keywords]:
    """All rows end to end, cut before each token that does not see the one before it. That cuts at chunks as well."""
    rows, later = torch.arange(batch, device=device)[:, None], torch.arange(1, tokens, device=device)[None]
    cuts = ~mask_function(rows, rows.new_zeros(()), later, later - 1)
    cuts = torch.cat([cuts.new_ones(batch, 1), cuts], 1)
    offsets = torch.cat([cuts.flatten(), cuts.new_ones(1)]).nonzero()[:, 0].int()
    packing = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": tokens}
    # The chunk's size counts if a layer's own offsets take the place of these.
    return [{**rule(pattern.causal, pattern.window, pattern.chunk), **packing}]
