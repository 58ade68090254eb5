"""Ragged indexing for references. Shapes never depend on values, so nothing here reads the device on the host."""

from __future__ import annotations

import torch
from torch import Tensor


def count_up(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def scan(sizes: Tensor) -> Tensor:
    """`[0, s0, s0 + s1, ...]`, as int64."""
    return torch.cat([sizes.new_zeros(1, dtype=torch.int64), sizes.cumsum(0, dtype=torch.int64)])


def locate(sizes: Tensor, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each of `tokens` packed tokens: its request, its place within it, and whether any request holds it."""
    offsets, token = scan(sizes), count_up(tokens, sizes)
    owner = torch.searchsorted(offsets[1:], token, right=True)
    return owner, token - offsets[owner], owner < len(sizes)


def take(source: Tensor, *indices: Tensor, live: Tensor, other: int = 0) -> Tensor:
    """`source[indices]` where `live`, and elsewhere `other`, whatever the indices are there. They all broadcast."""
    live, *chosen = torch.broadcast_tensors(live, *indices)
    if source.numel() == 0:
        return source.new_full((*live.shape, *source.shape[len(indices) :]), other)
    values = source[tuple(index.where(live, 0) for index in chosen)]
    return values.where(live.reshape(live.shape + (1,) * (source.dim() - len(indices))), other)


def saturated(values: Tensor) -> Tensor:
    """The nearest int32. Cut to 32 bits instead, an index that is far out of range could pass for a good one."""
    return values.clamp(-(2**31), 2**31 - 1).int()


def put(target: Tensor, index: Tensor, values: Tensor, live: Tensor) -> None:
    """`target[index] = values` where `live`."""
    # What is not live lands in a spare last row.
    staged = torch.cat([target, target.new_empty(1, *target.shape[1:])])
    staged[index.where(live, len(target))] = values.to(target.dtype)
    target.copy_(staged[:-1])


def overwrite(table: Tensor, values: Tensor, live: Tensor) -> None:
    """Write the `live` entries of `values` into the top left corner of the int32 `table`."""
    corner = table[: values.shape[0], : values.shape[1]]
    corner.copy_(saturated(values).where(live, corner))


def page_starts(
    req_to_token: Tensor, pool_rows: Tensor, lengths: Tensor, page_size: int, pages: int
) -> tuple[Tensor, Tensor]:
    """The first slot of each request's first `pages` pages, `[requests, pages]`, and which of them it has reached."""
    position = count_up(pages, req_to_token) * page_size
    live = position < lengths.clamp_max(req_to_token.shape[1])[:, None]
    return take(req_to_token, pool_rows[:, None], position, live=live), live
