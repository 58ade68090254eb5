"""Building each step's metadata for the paged ops, in buffers that never move."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.compiler import live_settings
from kernelcat.guards.indices import report
from kernelcat.guards.pool_rows import check_own_entries
from kernelcat.layers.dynamic import mark_rows
from kernelcat.layers.paged_step import PagedStep
from kernelcat.layers.step_inputs import Ints, bounded, integers, on_device

_MOST_TREE_WORDS = 32
_INT32_MAX = 2**31 - 1
_PROGRAMS_PER_SM, _REGISTERS_PER_SM = 16, 65536
# Requests of more than 16 rows may go by tiles of queries, with room for three rounds of tiles of up to 192 rows.
_DECODE_ROWS, _TILED_ROWS_PER_SM = 16, 3 * 192
# Splits at fixed places fill a pool of this size, and beyond it each SM keeps a tile's result of its own.
_FIXED_SPLIT_BYTES, _FIXED_SPLIT_BYTES_PER_SM = 128 << 20, 272 << 10


class PagedBatch:
    """Builds steps from `req_to_token`, whose entry `[r, p]` is the cache slot of position p of pool row r.

    The engine owns that table and fills it, in whole pages, before each step. In every method, `rows` are the requests'
    pool rows, and `prefix_lens` count the tokens that were cached before the step. They are lists, or tensors on any
    device. A negative row is padding. `pad_requests` adds such requests up to that many. No two requests may
    store their tokens in the same entries of a row.

    For recurrent layers a request's state slot is its pool row, unless `state_slots` names another.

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
            bounded(name, size, 1)
        bounded("cache_capacity", cache_capacity, 0, req_to_token.shape[1])
        bounded("sink_tokens", sink_tokens, 0, max(cache_capacity - 1, 0))
        self._req_to_token, self._page_size, self._device = req_to_token, page_size, req_to_token.device
        self._max_requests, self._max_tokens = max_requests, max_tokens
        self._cyclic = {"cache_capacity": cache_capacity, "sink_tokens": sink_tokens}
        self._fill = get_kernel("attention.fill_paged_metadata")

        def buffer(*shape: int) -> Tensor:
            # Not an inference tensor, which only inference mode could write.
            with torch.inference_mode(False):
                return torch.zeros(shape, dtype=torch.int32, device=req_to_token.device)

        self._tables = buffer(max_requests, -(-(cache_capacity or req_to_token.shape[1]) // page_size))
        self._offsets, self._lengths = buffer(max_requests + 1), buffer(max_requests)
        self._per_token = {name: buffer(max_tokens) for name in ("positions", "slots", "requests")}
        self._depths, self._tree_mask = buffer(max_tokens), buffer(max_tokens * _MOST_TREE_WORDS)
        self._states = {name: buffer(max_requests) for name in ("state_slots", "save_at", "save_slots")}
        self._states["draft_slots"] = buffer(max_tokens)

    def extend(
        self,
        rows: Ints,
        prefix_lens: Ints,
        counts: Ints,
        *,
        pad_requests: int | None = None,
        pad_tokens: int | None = None,
        max_seqlen_q: int | None = None,
        state_slots: Ints | None = None,
        save_at: Ints | None = None,
        save_slots: Ints | None = None,
    ) -> PagedStep:
        """Request b has `counts[b]` new tokens, so prefill, decode and empty requests mix.

        `pad_tokens` adds tokens that no request owns, up to that many. `max_seqlen_q` bounds the counts: by default it
        is the largest, or `pad_tokens`, so that a graph serves any mix. Without `pad_tokens` the host reads `counts`.

        Recurrent layers also store request b's state after `save_at[b]` new tokens in `save_slots[b]`, unless it is -1.
        """
        counts = integers("counts", counts, (len(rows),))
        tokens = longest = 0
        if counts.is_cpu or pad_tokens is None:
            each = counts.tolist()
            bounded("counts", min(each, default=0), 0, self._max_tokens)
            tokens, longest = sum(each), max(each, default=0)
        padded = bounded("tokens" if pad_tokens is None else "pad_tokens", pad_tokens, tokens, self._max_tokens, tokens)
        bound = bounded("max_seqlen_q", max_seqlen_q, longest, default=pad_tokens or longest)
        offsets = on_device(torch.nn.functional.pad(counts.cumsum(0), (1, 0)), self._device)
        states = self._advanced_states(rows, state_slots, counts)
        if (save_at is None) != (save_slots is None):
            raise ValueError("save_at and save_slots: expected both or neither")
        if save_at is not None:
            states["save_at"] = self._slots("save_at", save_at, rows)
            states["save_slots"] = self._slots("save_slots", save_slots, rows)
        return self._step(rows, prefix_lens, counts, pad_requests, padded, bound, states, offsets=offsets)

    def decode(
        self, rows: Ints, prefix_lens: Ints, *, pad_requests: int | None = None, state_slots: Ints | None = None
    ) -> PagedStep:
        """Each request has one new token."""
        return self._step(rows, prefix_lens, 1, pad_requests, None, 1, self._advanced_states(rows, state_slots))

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

        With a cyclic cache the step's `max_seqlen_q` is `steps`, so that attention insists on room for the whole draft.
        Otherwise its later tokens could overwrite keys that are in sight again once it is rejected.
        """
        bounded("branches", branches, 1, self._max_requests)
        bounded("step", step, 0, steps - 1)
        drafting = {"draft_step": step, "draft_steps": steps, "branches": branches}
        states = {"state_slots": self._slots("state_slots", None, rows)}
        built = self._step(rows, prefix_lens, step + 1, pad_requests, None, 1, states, is_draft=True, **drafting)
        return replace(built, max_seqlen_q=steps) if built.cache_capacity else built

    def verify(
        self,
        rows: Ints,
        prefix_lens: Ints,
        count: int,
        parents: Ints | Sequence[Sequence[int]] | None = None,
        *,
        pad_requests: int | None = None,
        state_slots: Ints | None = None,
        draft_slots: Ints | Sequence[Sequence[int]] | None = None,
    ) -> PagedStep:
        """Each request has `count` new tokens: a chain, or with `parents`, a tree of at most 1,024.

        `parents`, `[count]` or `[requests, count]`, names each token's parent among the earlier new tokens, or -1.

        Recurrent layers keep the state after each token in `draft_slots [requests, count]`. Where the state slots are
        the pool rows, these are by default the `requests * count` slots that follow the last pool row.
        """
        bounded("count", count, 1, self._max_tokens if parents is None else 32 * _MOST_TREE_WORDS)
        tree = None
        if parents is not None:
            tree = integers("parents", parents, (count,), (len(rows), count))
            if tree.is_cpu and bool((tree >= torch.arange(count, device="cpu")).any()):
                raise ValueError(f"parents: expected each parent before its children, got {tree.tolist()}")
            tree = on_device(tree, self._device).expand(len(rows), count)
        if draft_slots is None and state_slots is None:
            spare = torch.arange(len(rows) * count, dtype=torch.int32, device=self._device) + len(self._req_to_token)
            draft_slots = spare.view(len(rows), count)
        states = {"state_slots": self._slots("state_slots", state_slots, rows)}
        if draft_slots is not None:
            states["draft_slots"] = self._slots("draft_slots", draft_slots, rows, count)
        return self._step(
            rows, prefix_lens, count, pad_requests, None, count, states, is_draft=True, count=count, parents=tree
        )

    def fork_moves(self, rows: Ints, prefix_lens: Ints, steps: int, branches: int) -> tuple[Tensor, Tensor]:
        """The sources and destinations that give each branch the prefix's partial last page.

        Before the first step of `draft`, pass them to each layer's `fork`, or for your own caches to `move_paged_kv`.
        """
        page, device = self._page_size, self._device
        bounded("steps", steps, 1)
        bounded("branches", branches, 1, self._max_requests)
        if branches > 1 and self._cyclic["cache_capacity"]:
            raise ValueError(f"branches: expected 1 with a cyclic cache, got {branches}")
        row, prefix = (x[:, None, None] for x in self._requests(rows, prefix_lens, steps, steps, branches))
        if branches == 1:
            return row.new_empty(0, dtype=torch.int32), row.new_empty(0, dtype=torch.int32)
        branch, place = torch.arange(branches, device=device)[:, None], torch.arange(page - 1, device=device)
        live = (row >= 0) & (place < prefix % page)
        first = prefix - prefix % page + branch * _spread(prefix, steps, page)
        rows_held, width = self._req_to_token.shape
        cramped = (prefix < 0) | (prefix > width) | (first[:, -1:] >= width)
        live = live & ~report("PagedBatch.fork_moves", "rows", row, row >= rows_held)
        live = live & ~report("PagedBatch.fork_moves", "prefix_lens", prefix, (row >= 0) & cramped)
        first_slots = self._req_to_token[row * live, first * live]
        # In int32, as the moves of an accepted tree are, so that both take the same compiled kernels.
        slots = (first_slots + place).where(live & (first_slots >= 0), -1).clamp_max(_INT32_MAX).int()
        # Copies, since a view's stride and alignment would follow the batch, and Triton compiles for each.
        sources = slots[:, :1].repeat(1, branches - 1, 1)
        return sources.view(-1), slots[:, 1:].clone(memory_format=torch.contiguous_format).view(-1)

    def scratch_bytes(self, heads: int, kv_heads: int, v_dim: int, max_seqlen_q: int | None = None) -> int:
        """The most scratch that the Triton kernels of `paged_attention` take in any step, beside their results.

        `max_seqlen_q` narrows that to steps with so many new tokens a request: 1 for decoding. Layers take turns at it.
        In the batch-invariant mode any step may take much more, so call this in the mode in which you serve.
        """
        group = bounded("heads", heads, bounded("kv_heads", kv_heads, 1)) // kv_heads
        rows = group * bounded("max_seqlen_q", max_seqlen_q, 1, default=self._max_tokens)
        width = max(1 << (bounded("v_dim", v_dim, 1) - 1).bit_length(), 64)
        if self._device.type != "cuda":
            return 0
        sm_count, tables = torch.cuda.get_device_properties(self._device).multi_processor_count, 64 * self._max_requests
        if live_settings.batch_invariant:
            return _FIXED_SPLIT_BYTES + sm_count * _FIXED_SPLIT_BYTES_PER_SM + tables
        # Each resident program leaves at most two partial results, in fp32 with their LSEs, and a record of 16 bytes.
        # The results that one SM works on at a time fit in its registers.
        per_sm = 8 * min(_PROGRAMS_PER_SM * rows, _REGISTERS_PER_SM // width) * (width + 1)
        if rows > _DECODE_ROWS:  # for wider values, the kernels' own limit is below the first bound
            per_sm = max(per_sm, 4 * _TILED_ROWS_PER_SM * (min(width, 128) + 8))
        return sm_count * (per_sm + 32 * _PROGRAMS_PER_SM) + tables

    def _slots(self, name: str, given: Any, rows: Ints, *columns: int) -> Tensor:
        """Each request's values in a row, by default its pool row; -1 for padding. They stay on the host if they can.

        A value that is out of range stays so in int32, for the ops to report.
        """
        rows = integers("rows", rows, (len(rows),))
        if given is None:
            return rows.clamp(-1, _INT32_MAX)
        values, rows = self._together(integers(name, given, (len(rows), *columns)), rows)
        real = rows[:, None] >= 0 if columns else rows >= 0
        return values.clamp(-_INT32_MAX, _INT32_MAX).where(real, -1).flatten()

    def _advanced_states(self, rows: Ints, state_slots: Ints | None, counts: Tensor | None = None) -> dict[str, Tensor]:
        """A state cannot take two chunks of its request at once, as a KV cache can. Such a step has no valid slots."""
        slots = self._slots("state_slots", state_slots, rows)
        if counts is None:
            live = slots >= 0
        else:
            slots, counts = self._together(slots, counts)
            live = (slots >= 0) & (counts > 0)
        if not slots.is_cpu:
            return {"state_slots": _spoil_shared(slots, live)}
        advanced = slots[live].tolist()
        return {"state_slots": slots} if len(set(advanced)) == len(advanced) else {}

    def _together(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        if first.is_cpu and second.is_cpu:
            return first, second
        return on_device(first, self._device), on_device(second, self._device)

    def _requests(
        self, rows: Ints, prefix_lens: Ints, new: Tensor | int, steps: int, branches: int
    ) -> tuple[Tensor, Tensor]:
        """Both on the device. What the host can read without waiting is checked first."""
        rows, prefix = integers("rows", rows, (len(rows),)), integers("prefix_lens", prefix_lens, (len(rows),))
        if len(rows) and rows.is_cpu:
            bounded("rows", max(int(rows.max()), 0), 0, len(self._req_to_token) - 1)
        if len(rows) and rows.is_cpu and prefix.is_cpu:
            needed = prefix + (new if isinstance(new, int) or new.is_cpu else 0)
            if branches > 1:
                needed += (branches - 1) * _spread(prefix, steps, self._page_size)
            bounded("prefix_lens", int((prefix * (rows >= 0)).min()), 0)
            if not self._cyclic["cache_capacity"]:
                bounded("entries of req_to_token", int((needed * (rows >= 0)).max()), 0, self._req_to_token.shape[1])
            check_own_entries("rows", rows, prefix, needed, cyclic=self._cyclic["cache_capacity"] > 0)
        return on_device(rows, self._device), on_device(prefix, self._device)

    def _step(
        self,
        rows: Ints,
        prefix_lens: Ints,
        new: Tensor | int,
        pad_requests: int | None,
        tokens: int | None,
        longest: int,
        states: dict[str, Tensor],
        is_draft: bool = False,
        **options: Any,
    ) -> PagedStep:
        branches, name = options.get("branches", 1), "pad_requests" if pad_requests else "requests"
        requests = branches * bounded(name, pad_requests, len(rows), self._max_requests // branches, len(rows))
        tokens = bounded("tokens", tokens, 0, self._max_tokens, requests * longest)
        rows, prefix_lens = self._requests(rows, prefix_lens, new, options.get("draft_steps", 1), branches)
        views = {name: buffer[:tokens] for name, buffer in self._per_token.items()}
        views |= {"block_tables": self._tables[:requests], "seq_lens": self._lengths[:requests]}
        views["cu_seqlens_q"] = self._offsets[: requests + 1]
        if options.get("parents") is not None:
            words = -(-longest // 32)
            views["position_offsets"] = self._depths[:tokens]
            views["tree_mask"] = self._tree_mask[: tokens * words].view(tokens, words)
        shared: dict[str, Any] = {**views, **self._cyclic, "page_size": self._page_size}
        self._fill(req_to_token=self._req_to_token, pool_rows=rows, prefix_lens=prefix_lens, **shared, **options)
        for name, values in states.items():
            views[name] = shared[name] = self._states[name][: tokens if name == "draft_slots" else requests]
            _fill_padded(views[name], on_device(values, self._device))
        mark_rows(*views.values())
        return PagedStep(**shared, max_seqlen_q=longest, is_draft=is_draft)


def _spoil_shared(slots: Tensor, live: Tensor) -> Tensor:
    """A slot that several live requests have becomes one that no cache has, which the recurrent ops report."""
    return slots.masked_fill(((slots[:, None] == slots) & live).sum(1).gt(1) & live, _INT32_MAX)


def _fill_padded(buffer: Tensor, values: Tensor) -> None:
    buffer[: len(values)] = values
    if len(values) < len(buffer):
        buffer[len(values) :] = -1


def _spread(prefix: Tensor, steps: int, page_size: int) -> Tensor:
    """The entries of a pool row that each draft branch takes."""
    return (prefix % page_size + steps + page_size - 1) // page_size * page_size
