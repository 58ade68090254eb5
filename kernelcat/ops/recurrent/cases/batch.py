"""Batches and state pools for the cases of the recurrent ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernelcat.ops.common.cases import Inputs, Malformed, size_of
from kernelcat.ops.recurrent.batch import kept_states, live_requests
from kernelcat.registry.op import Arguments

# The parent of each token. The tree has two roots, and returns to a branch that it has left.
TREE = (-1, 0, 0, 1, -1, 3)

BATCH_TESTS: dict[str, dict[str, Any]] = {
    "decode": {"new": (1, 1, 1, 0, 1), "fresh": (1,), "padding": (2,), "spare_rows": 2},
    "draft_slots": {"new": (3, 2, 1), "fresh": (2,), "drafts": True, "dropped": (1,)},
    "tree_mask": {"new": (2, 6), "drafts": True, "dropped": (3, 7), "parents": TREE},
    "save_at": {"new": (3, 1, 2), "fresh": (0,), "saves": (2, 1, 0)},
}
"""Parameters of `make_batch` for small test cases, among them one for each of the batch's features."""


def _tree_words(new: Sequence[int], parents: Sequence[int], spare_rows: int) -> torch.Tensor:
    """A request has the first tokens of the tree, or if it is longer than the tree, is a chain."""
    seen: list[int] = []
    for token, parent in enumerate(parents):
        seen.append(1 << token | (seen[parent] if parent >= 0 else 0))
    rows = [row for n in new for row in (seen[:n] if n <= len(seen) else [-1] * n)] + [0] * spare_rows
    return torch.tensor([[row >> shift & 0xFFFFFFFF for shift in range(0, len(seen), 32)] for row in rows])


def make_batch(
    make: Inputs,
    state_shape: Sequence[int],
    state_dtype: torch.dtype,
    new: Sequence[int],
    fresh: Sequence[int] = (),
    padding: Sequence[int] = (),
    spare_rows: int = 0,
    drafts: bool = False,
    dropped: Sequence[int] = (),
    parents: Sequence[int] = (),
    saves: Sequence[int] = (),
    transposed: bool = False,
) -> tuple[int, dict[str, Any]]:
    """The number of packed rows, and a call's pool and batch. Slots that the call does not read hold NaN.

    Args:
        new: each request's new tokens.
        fresh, padding: the requests that start from zeros, and those whose slot is -1.
        spare_rows: the rows after the last request.
        drafts: each row gets a draft slot, except those in `dropped`. A request's first such slot is its own, apart
            from request 0, whose own slot is only read.
        parents: the tree of drafts.
        saves: each request's `save_at`, or 0 for none.
        transposed: the pool's last two axes are swapped in memory.
    """
    tokens = sum(new) + spare_rows
    size = len(new) + len(saves) + (sum(new) - len(dropped) if drafts else 0) + 1
    free = iter(make.permutation(size).tolist())
    slots = [-1 if b in padding else next(free) for b in range(len(new))]
    states = make.normal(size, *state_shape, dtype=state_dtype)
    for slot in set(range(size)) - {slot for b, slot in enumerate(slots) if b not in fresh}:
        states[slot] = torch.nan
    call = {
        "states": states.mT.contiguous().mT if transposed else states,
        "state_slots": make.ints(slots),
        "cu_seqlens_q": make.offsets(new),
        "seq_lens": make.ints([n if b in fresh else n + 1 + b for b, n in enumerate(new)]),
        "max_seqlen_q": max(new, default=0),
    }
    if drafts:
        unused = {b: slot for b, slot in enumerate(slots) if b}
        owners = [b for b, n in enumerate(new) for _ in range(n)]
        kept = [-1 if t in dropped else unused.pop(b) if b in unused else next(free) for t, b in enumerate(owners)]
        call["draft_slots"] = make.ints(kept + [-1] * spare_rows)
    if parents:
        call["tree_mask"] = make.ints(_tree_words(new, parents, spare_rows), torch.int32)
    if saves:
        call |= {"save_at": make.ints(saves), "save_slots": make.ints([next(free) if at else -1 for at in saves])}
    return tokens, call


def state_bytes(a: Arguments) -> int:
    """The bytes of the states that a call reads and writes."""
    moved = sum((r.length > len(r.rows)) + len(list(kept_states(a, r))) for r in live_requests(a))
    return moved * size_of(a.states[:1])


BATCH_MALFORMED = (
    Malformed("states", lambda a: a.states[0], case="decode"),
    Malformed("states", lambda a: a.states[:1].expand_as(a.states), case="decode"),
    Malformed("state_slots", lambda a: a.state_slots[1:], case="decode"),
    Malformed("tree_mask", lambda a: a.tree_mask.long(), case="tree_mask"),
    Malformed("draft_slots", lambda a: None, case="tree_mask", blames="tree_mask"),
    Malformed("save_slots", lambda a: None, case="save_at"),
    Malformed("state_slots", lambda a: torch.zeros_like(a.state_slots), case="decode", by_value=True),
    Malformed("seq_lens", lambda a: torch.zeros_like(a.seq_lens), case="decode", by_value=True),
    Malformed("max_seqlen_q", lambda a: 1, case="draft_slots", by_value=True),
    Malformed("draft_slots", lambda a: a.draft_slots + len(a.states), case="draft_slots", by_value=True),
    Malformed("save_at", lambda a: a.save_at + 2, case="save_at", by_value=True),
)
"""Bad batches, for an op that has the cases of `BATCH_TESTS`."""
