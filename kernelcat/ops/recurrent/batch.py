"""The batch that all recurrent ops take: its description, its checks and its features."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from kernelcat.ops.common.checks import Checker, fail
from kernelcat.ops.common.dtypes import FLOATS, INDICES
from kernelcat.ops.paged.contract import check_longest, check_packing
from kernelcat.registry.op import Arguments, Feature

_Reference = TypeVar("_Reference", bound=Callable[..., Any])

_DESCRIPTION = """
The batch. Request `b` owns the `n <= max_seqlen_q` rows `cu_seqlens_q[b] : cu_seqlens_q[b + 1]`, counting from row 0.
It continues from `states[state_slots[b]]`, which is updated in place. `seq_lens[b]` counts its new tokens too; if it
equals `n`, the request starts from zeros, whatever its slot holds. A request with a negative slot or without tokens
is padding, and touches no state. Its rows come out as 0, like those that no request owns.
- `draft_slots [T]` makes the call a verification. The request's own slot is only read, and the state after row `t`
  goes to `draft_slots[t]`, unless that is negative. One of a request's draft slots may be its own slot.
- `tree_mask`, int32 `[T, words]`, needs `draft_slots`. A token follows only the earlier new tokens that it sees, which
  in a tree are its ancestors. It sees new token `t` if bit `t % 32` of its word `t // 32` is set, or `t >= 32 * words`.
- `save_at [B]` and `save_slots [B]`: the state after the request's first `save_at[b]` new tokens, from 1 to `n`, also
  goes to `save_slots[b]`, unless that is negative.
No slot may be written twice, or be written by one request and read by another.
"""

BATCH_FEATURES = (
    Feature("draft_slots", lambda a: a.draft_slots is not None, {"draft_slots": None, "tree_mask": None}),
    Feature("tree_mask", lambda a: a.tree_mask is not None, {"tree_mask": None}),
    Feature("save_at", lambda a: a.save_at is not None, {"save_at": None, "save_slots": None}),
)


def takes_recurrent_batch(reference: _Reference) -> _Reference:
    """Add the description of the batch to a reference's docstring."""
    reference.__doc__ = f"{inspect.getdoc(reference)}\n{_DESCRIPTION}"
    return reference


class Request(NamedTuple):
    """A request that is not padding. It is number `place` in the batch."""

    place: int
    rows: range
    slot: int
    length: int


def live_requests(a: Arguments) -> Iterator[Request]:
    bounds = itertools.pairwise(a.cu_seqlens_q.tolist())
    for place, (ends, slot, length) in enumerate(zip(bounds, a.state_slots.tolist(), a.seq_lens.tolist(), strict=True)):
        if slot >= 0 and (rows := range(*ends)):
            yield Request(place, rows, slot, length)


def kept_states(a: Arguments, request: Request) -> Iterator[tuple[str, int, int]]:
    """Each state that a request writes: the argument that names its slot, the new tokens before it, and the slot."""
    if a.draft_slots is None:
        yield "state_slots", len(request.rows), request.slot
    else:
        slots = a.draft_slots[request.rows.start : request.rows.stop].tolist()
        yield from (("draft_slots", token + 1, slot) for token, slot in enumerate(slots) if slot >= 0)
    if a.save_slots is not None and (slot := int(a.save_slots[request.place])) >= 0:
        yield "save_slots", int(a.save_at[request.place]), slot


def defined(a: Arguments) -> dict[str, Any]:
    """For `Op.defined`: the slots that a call does not write may hold anything."""
    return {"states": [slot for request in live_requests(a) for _, _, slot in kept_states(a, request)]}


def check_batch(c: Checker, state_shape: str) -> None:
    """Check the pool `[slots, *state_shape]` and the batch. The axis T must be known."""
    c.tensor("states", f"slots {state_shape}", FLOATS, written=True)
    c.tensor("cu_seqlens_q", "B+1", INDICES)
    c.tensor("state_slots", "B", INDICES)
    c.tensor("seq_lens", "B", INDICES)
    check_longest(c)
    if c.tensor("draft_slots", "T", INDICES, optional=True) is None:
        c.unused("without draft_slots, since a tree has no last state", "tree_mask")
    c.tensor("tree_mask", "T >=1", torch.int32, optional=True)
    c.together("save_at", "save_slots")
    c.tensor("save_at", "B", INDICES, optional=True)
    c.tensor("save_slots", "B", INDICES, optional=True)


def _check_request(a: Arguments, request: Request) -> None:
    new, last_slot = len(request.rows), len(a.states) - 1
    if new > a.max_seqlen_q:
        fail("max_seqlen_q", f"at least the {new} new tokens of request {request.place}", a.max_seqlen_q)
    if request.length < new:
        fail("seq_lens", f"at least the {new} new tokens of request {request.place}", request.length)
    for name, tokens, slot in (("state_slots", new, request.slot), *kept_states(a, request)):
        if slot > last_slot:
            fail(name, f"values of at most {last_slot}", slot)
        if not 1 <= tokens <= new:
            fail("save_at", f"from 1 to the {new} new tokens of request {request.place}", tokens)


def _check_sharing(a: Arguments, requests: list[Request]) -> None:
    writers: dict[int, int] = {}
    for request in requests:
        for name, _, slot in kept_states(a, request):
            if slot in writers:
                fail(name, "distinct slots to write", f"slot {slot} more than once")
            writers[slot] = request.place
    for request in requests:
        if request.length > len(request.rows) and writers.get(request.slot, request.place) != request.place:
            fail("state_slots", "distinct slots from those that other requests write", f"slot {request.slot}")


def check_batch_values(a: Arguments, tokens: int) -> None:
    """Check the indices of a batch whose packed inputs have `tokens` rows."""
    check_packing("cu_seqlens_q", a.cu_seqlens_q, tokens)
    requests = list(live_requests(a))
    for request in requests:
        _check_request(a, request)
    _check_sharing(a, requests)
