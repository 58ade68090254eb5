"""Building each step's metadata for the paged ops, in buffers that never move."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.layers.paged_step import PagedStep

Ints = Sequence[int] | Tensor

_MOST_TREE_WORDS = 32


class PagedBatch:
    """Builds steps from `req_to_token`, whose entry `[r, p]` is the cache slot of position p of pool row r.

    The engine owns that table and fills it, in whole pages, before each step. In every method, `rows` are the requests'
    pool rows, and `prefix_lens` count the tokens that were cached before the step. They are lists, or tensors on any
    device. A negative row is padding. `pad_requests` adds such requests up to that many.

    A step's tensors are views of this object's buffers, so the next step overwrites them, and a CUDA graph captured on
    one step serves every later one of the same kind and padded size.

    Args:
        max_requests: with `max_tokens`, the most that a step may hold, padding and draft branches included.
        cache_capacity: with `sink_tokens`, a cyclic cache as in `paged_attention`; a pool row then lists its slots.
    """

    def __init__(
        self,
        req_to_token: Tensor,
        page_size: int,
        max_requests: int,
        max_tokens: int,
        *,
        cache_capacity: int = 0,
        sink_tokens: int = 0,
    ) -> None:
        if not isinstance(req_to_token, Tensor) or req_to_token.dim() != 2:
            raise ValueError("req_to_token: expected a tensor [pool rows, positions]")
        for name, size in (("page_size", page_size), ("max_requests", max_requests), ("max_tokens", max_tokens)):
            _require(name, size, 1, 2**31 - 1)
        _require("cache_capacity", cache_capacity, 0, req_to_token.shape[1])
        _require("sink_tokens", sink_tokens, 0, max(cache_capacity - 1, 0))
        self._req_to_token, self._page_size = req_to_token, page_size
        self._max_requests, self._max_tokens = max_requests, max_tokens
        self._cyclic = {"cache_capacity": cache_capacity, "sink_tokens": sink_tokens}
        self._fill = get_kernel("attention.fill_paged_metadata")

        def buffer(*shape: int) -> Tensor:
            # Not an inference tensor, which only inference mode could write.
            with torch.inference_mode(False):
                return torch.zeros(shape, dtype=torch.int32, device=req_to_token.device)

        self._tables = buffer(max_requests, -(-(cache_capacity or req_to_token.shape[1]) // page_size))
        self._offsets, self._lengths = buffer(max_requests + 1), buffer(max_requests)
        self._per_token = buffer(max_tokens), buffer(max_tokens), buffer(max_tokens)
        self._depths, self._tree_mask = buffer(max_tokens), buffer(max_tokens * _MOST_TREE_WORDS)

    def extend(
        self,
        rows: Ints,
        prefix_lens: Ints,
        counts: Ints,
        *,
        pad_requests: int | None = None,
        pad_tokens: int | None = None,
        max_seqlen_q: int | None = None,
    ) -> PagedStep:
        """Request b has `counts[b]` new tokens, so prefill, decode and empty requests mix.

        `pad_tokens` adds tokens that no request owns, up to that many. `max_seqlen_q` bounds the counts: by default it
        is the largest, or `pad_tokens`, so that a graph serves any mix. Without `pad_tokens` the host reads `counts`.
        """
        counts = _tensor("counts", counts, len(rows))
        tokens = longest = 0
        if counts.is_cpu or pad_tokens is None:
            each = counts.tolist()
            _require("counts", min(each, default=0), 0, self._max_tokens)
            tokens, longest = sum(each), max(each, default=0)
        padded = _require(
            "pad_tokens" if pad_tokens else "tokens", _given(pad_tokens, tokens), tokens, self._max_tokens
        )
        bound = _require("max_seqlen_q", _given(max_seqlen_q, _given(pad_tokens, longest)), longest, self._max_tokens)
        offsets = self._on_device(torch.nn.functional.pad(counts.cumsum(0), (1, 0)))
        return self._step(rows, prefix_lens, counts, pad_requests, padded, bound, offsets=offsets)

    def decode(self, rows: Ints, prefix_lens: Ints, *, pad_requests: int | None = None) -> PagedStep:
        """Each request has one new token."""
        return self._step(rows, prefix_lens, 1, pad_requests, None, 1)

    def draft(
        self,
        rows: Ints,
        prefix_lens: Ints,
        step: int,
        steps: int,
        branches: int = 1,
        *,
        pad_requests: int | None = None,
    ) -> PagedStep:
        """Step `step` of `steps` in drafting: each request's `branches` have one new token each, and a row each.

        A branch sees the prefix and its own earlier tokens. With m = prefix mod page size, its token is at entry
        `prefix + step + branch * ceil((m + steps) / page size) * page size` of the pool row. See also `fork_moves`.
        """
        _require("branches", branches, 1, self._max_requests)
        _require("step", step, 0, steps - 1)
        drafting = {"draft_step": step, "draft_steps": steps, "branches": branches}
        return self._step(rows, prefix_lens, step + 1, pad_requests, None, 1, **drafting)

    def verify(
        self,
        rows: Ints,
        prefix_lens: Ints,
        count: int,
        parents: Ints | Sequence[Sequence[int]] | None = None,
        *,
        pad_requests: int | None = None,
    ) -> PagedStep:
        """Each request has `count` new tokens: a chain, or with `parents`, a tree of at most 1,024.

        `parents`, `[count]` or `[requests, count]`, names each token's parent among the earlier new tokens, or -1.
        """
        _require("count", count, 1, self._max_tokens if parents is None else 32 * _MOST_TREE_WORDS)
        tree = None if parents is None else self._on_device(torch.as_tensor(parents))
        if tree is not None and tree.dim() == 1:
            tree = tree.expand(len(rows), -1)
        return self._step(rows, prefix_lens, count, pad_requests, None, count, count=count, parents=tree)

    def fork_moves(self, rows: Ints, prefix_lens: Ints, steps: int, branches: int) -> tuple[Tensor, Tensor]:
        """The sources and destinations with which `move_paged_kv` gives each branch the prefix's partial last page.

        Move them before the first step of `draft`.
        """
        page, device = self._page_size, self._req_to_token.device
        row, prefix = (x[:, None, None] for x in self._requests(rows, prefix_lens, steps, steps, branches))
        branch, place = torch.arange(branches, device=device)[:, None], torch.arange(page - 1, device=device)
        live = (row >= 0) & (place < prefix % page)
        first = prefix - prefix % page + branch * _spread(prefix, steps, page)
        slots = (self._req_to_token[row * live, first * live] + place).where(live, -1)
        return slots[:, :1].expand_as(slots)[:, 1:].flatten(), slots[:, 1:].flatten()

    def _on_device(self, values: Tensor) -> Tensor:
        device = self._req_to_token.device
        if device.type != "cuda" or not values.is_cpu:
            return values.to(device)
        if torch.cuda.is_current_stream_capturing():
            raise ValueError("a step that is built inside a CUDA graph needs all its inputs on the device")
        # From pageable memory, the copy would wait for all earlier work on the stream.
        return torch.empty_like(values, pin_memory=True).copy_(values).to(device, non_blocking=True)

    def _requests(
        self, rows: Ints, prefix_lens: Ints, new: Tensor | int, steps: int, branches: int
    ) -> tuple[Tensor, Tensor]:
        """Both on the device. What the host can read without waiting is checked first."""
        rows, prefix = _tensor("rows", rows, len(rows)), _tensor("prefix_lens", prefix_lens, len(rows))
        if len(rows) and rows.is_cpu:
            _require("rows", max(int(rows.max()), 0), 0, len(self._req_to_token) - 1)
        if len(rows) and rows.is_cpu and prefix.is_cpu:
            needed = prefix + (new if isinstance(new, int) or new.is_cpu else 0)
            if branches > 1:
                needed += (branches - 1) * _spread(prefix, steps, self._page_size)
            _require("prefix_lens", int((prefix * (rows >= 0)).min()), 0, 2**31 - 1)
            if not self._cyclic["cache_capacity"]:
                _require("entries of req_to_token", int((needed * (rows >= 0)).max()), 0, self._req_to_token.shape[1])
        return self._on_device(rows), self._on_device(prefix)

    def _step(
        self,
        rows: Ints,
        prefix_lens: Ints,
        new: Tensor | int,
        pad_requests: int | None,
        tokens: int | None,
        longest: int,
        **options: Any,
    ) -> PagedStep:
        branches, name = options.get("branches", 1), "pad_requests" if pad_requests else "requests"
        requests = branches * _require(name, _given(pad_requests, len(rows)), len(rows), self._max_requests // branches)
        tokens = _require("tokens", _given(tokens, requests * longest), 0, self._max_tokens)
        inputs = self._requests(rows, prefix_lens, new, options.get("draft_steps", 1), branches)
        tables = self._tables[:requests], self._offsets[: requests + 1], self._lengths[:requests]
        positions, slots, owners = (buffer[:tokens] for buffer in self._per_token)
        shared: dict[str, Any] = dict(self._cyclic)
        if options.get("parents") is not None:
            words = -(-longest // 32)
            shared["position_offsets"] = self._depths[:tokens]
            shared["tree_mask"] = self._tree_mask[: tokens * words].view(tokens, words)
        self._fill(*tables, positions, slots, owners, self._req_to_token, *inputs, self._page_size, **shared, **options)
        return PagedStep(*tables, longest, positions, slots, owners, self._page_size, **shared)


def _given(value: int | None, default: int) -> int:
    return default if value is None else value


def _require(name: str, value: int, least: int, most: int) -> int:
    if not isinstance(value, int) or not least <= value <= most:
        raise ValueError(f"{name}: expected an integer of at least {least} and at most {most}, got {value!r}")
    return value


def _tensor(name: str, values: Ints, count: int) -> Tensor:
    tensor = (
        values
        if isinstance(values, Tensor)
        else torch.tensor(values, dtype=None if len(values) else torch.int64, device="cpu")
    )
    if tensor.shape != (count,) or tensor.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name}: expected {count} integers, got {tensor.dtype} {list(tensor.shape)}")
    return tensor


def _spread(prefix: Tensor, steps: int, page_size: int) -> Tensor:
    """The entries of a pool row that each draft branch takes."""
    return (prefix % page_size + steps + page_size - 1) // page_size * page_size
