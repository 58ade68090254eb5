"""Which keys a query sees, and so which tiles a program visits."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.config import FARTHEST
from kernelcat.kernels.triton.attention.core.layout import QueryRows, Span

# A query that sees no more keys than this is served by short tiles.
NARROW = 256
_FAR, _LAST = tl.constexpr(2**31 - 1), tl.constexpr(FARTHEST)


class Blocks(NamedTuple):
    """A block-sparse pattern: the blocks nearer than `local` to a query's, and for each head one in every `stride`.

    That one moves by `step` from head to head, so the heads of a group have `columns` different ones between them.
    """

    size: tl.tensor
    local: tl.tensor
    stride: tl.tensor
    step: tl.tensor
    columns: tl.tensor


class Hull(NamedTuple):
    """Of several rows' ranges of keys: `lo .. hi` holds them all, and `clear_lo .. clear_hi` is within each."""

    lo: tl.tensor
    hi: tl.tensor
    clear_lo: tl.tensor
    clear_hi: tl.tensor


class MaskRule(NamedTuple):
    """Conditions on the position `p` of a query and that of a key. The launcher fills them in, with None for those off.

    A condition that leaves one range of keys belongs in `key_range`, `reach` and `_RANGES`. Any other belongs in
    `visible`.
    """

    chunk: tl.tensor = None  # both lie in the same chunk of so many positions
    window_right: tl.tensor = None  # the key is not after `p + window_right`


_RANGES = "chunk", "window_right"


def is_patterned(rule: MaskRule) -> bool:
    """Whether the rule may hide a key that lies between two visible ones."""
    return any(value is not None for name, value in rule._asdict().items() if name not in _RANGES)


class Mask(NamedTuple):
    """The request's token 0 has the position `position`. The other fields are conditions, or None.

    A query at `p` sees no key before `p - window`, and none that the `rule` hides.
    `bounds` are the start and the end of the positions that each row sees, and `hull` is theirs, for spans whose
    `position` is 0. `table` points, for each row, at the entry for key 0 of a custom mask, whose keys are dense or
    `table_stride` apart.

    The fields from `lowest` on are for a span of drafts. Those at positions outside `lowest .. highest` are hidden.
    `offsets` points at their positions, counted from `position`. `tree` points, for each row, at `words` words with a
    bit for each of the first drafts.
    """

    position: tl.tensor
    window: tl.tensor
    rule: MaskRule
    table: tl.tensor = None
    table_stride: tl.tensor = None
    blocks: Blocks | None = None
    bounds: tl.tuple = None
    hull: Hull | None = None
    lowest: tl.tensor = None
    highest: tl.tensor = None
    offsets: tl.tensor = None
    tree: tl.tensor = None
    words: tl.tensor = None


@triton.jit
def rounded_down(position: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """A position is negative when a request has more queries than keys, and division rounds towards zero."""
    return (position - tl.where(position < 0, unit - 1, 0)) // unit * unit


@triton.jit
def local_keys(q_pos: tl.tensor, blocks: Blocks) -> tuple[tl.tensor, tl.tensor]:
    """The start and the end of a query's local blocks."""
    own = rounded_down(q_pos, blocks.size)
    return own - (blocks.local - 1) * blocks.size, own + blocks.local * blocks.size


@triton.jit
def column_of(head: tl.tensor, blocks: Blocks) -> tl.tensor:
    """Which block of every `stride` the head sees at any distance."""
    return -(head * blocks.step % blocks.stride) + (blocks.stride - 1)


@triton.jit
def load_bounds(key_bounds: tl.tensor, q_row: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The `(start, end)` of the queries `q_row`, from a dense `[rows, 2]`, within what a position can be."""
    start, end = tl.load(key_bounds + 2 * q_row, live, 0), tl.load(key_bounds + 2 * q_row + 1, live, 0)
    return tl.minimum(tl.maximum(start, 0), _LAST).to(tl.int32), tl.minimum(tl.maximum(end, 0), _LAST).to(tl.int32)


@triton.jit
def hull_of(bounds: tl.tuple, live: tl.tensor) -> Hull:
    """A row that sees nothing does not widen the hull."""
    start, end = bounds
    lo, hi = tl.min(tl.where(start < end, start, _LAST)), tl.max(tl.where(start < end, end, 0))
    return Hull(lo, hi, tl.max(start), tl.min(tl.where(live, end, _LAST)))


@triton.jit
def key_range(
    first_token: tl.tensor, last_token: tl.tensor, span: Span, mask: Mask, CAUSAL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The keys `lo .. hi` that some of these tokens see, and those that no window, chunk, bound or diagonal hides."""
    first = mask.position + first_token - span.position
    last = mask.position + last_token - span.position
    lo, hi, clear_lo, clear_hi = span.lo, span.hi, span.lo, span.hi
    if mask.offsets is None:
        if mask.window is not None:
            lo, clear_lo = tl.maximum(lo, first - mask.window), tl.maximum(lo, last - mask.window)
        if CAUSAL:
            hi, clear_hi = tl.minimum(hi, last + 1), tl.minimum(hi, first + 1)
        if mask.rule.window_right is not None:
            hi = tl.minimum(hi, last + mask.rule.window_right + 1)
            clear_hi = tl.minimum(clear_hi, first + mask.rule.window_right + 1)
        if mask.hull is not None:
            lo, clear_lo = tl.maximum(lo, mask.hull.lo), tl.maximum(clear_lo, mask.hull.clear_lo)
            hi, clear_hi = tl.minimum(hi, mask.hull.hi), tl.minimum(clear_hi, mask.hull.clear_hi)
        if mask.rule.chunk is not None:
            early = rounded_down(mask.position + first_token, mask.rule.chunk) - span.position
            late = rounded_down(mask.position + last_token, mask.rule.chunk) - span.position
            lo, clear_lo = tl.maximum(lo, early), tl.maximum(clear_lo, late)
            hi, clear_hi = tl.minimum(hi, late + mask.rule.chunk), tl.minimum(clear_hi, early + mask.rule.chunk)
    return lo, hi, clear_lo, clear_hi


@triton.jit
def reach(rows: QueryRows, mask: Mask, CAUSAL: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first and last position that each row's windows, chunk, bounds and diagonal allow."""
    q_pos = mask.position + rows.token
    first, last = q_pos * 0 - _FAR, q_pos * 0 + _FAR
    if mask.window is not None:
        first = q_pos - mask.window
    if CAUSAL:
        last = q_pos
    if mask.rule.window_right is not None:
        last = tl.minimum(last, q_pos + mask.rule.window_right)
    if mask.bounds is not None:
        first, last = tl.maximum(first, mask.bounds[0]), tl.minimum(last, mask.bounds[1] - 1)
    if mask.rule.chunk is not None:
        start = rounded_down(q_pos, mask.rule.chunk)
        first, last = tl.maximum(first, start), tl.minimum(last, start + mask.rule.chunk - 1)
    if mask.lowest is not None:
        first, last = tl.maximum(first, mask.lowest), tl.minimum(last, mask.highest)
    return first, last


@triton.jit
def positions(index: tl.tensor, present: tl.tensor, mask: Mask) -> tl.tensor:
    """The positions of a request's keys number `index`."""
    if mask.offsets is None:
        return index
    else:
        return mask.position + tl.load(mask.offsets + (index - mask.position), present, 0).to(tl.int32)


@triton.jit
def look_up(table: tl.tensor, stride: tl.tensor, index: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """A tile of a table, from pointers to each row's entry for key 0."""
    if stride is None:
        return tl.load(table[:, None] + index[None, :], wanted, 0)
    else:
        return tl.load(table[:, None] + index[None, :] * stride, wanted, 0)


@triton.jit
def visible(
    rows: QueryRows, index: tl.tensor, kv_pos: tl.tensor, present: tl.tensor, mask: Mask, CAUSAL: tl.constexpr
) -> tl.tensor:
    """A mask that broadcasts to `[rows, keys]`, for the keys number `index` at the positions `kv_pos`."""
    first, last = reach(rows, mask, CAUSAL)
    BOUNDED: tl.constexpr = mask.rule.chunk is not None or mask.bounds is not None or mask.lowest is not None
    seen = present[None, :]
    if CAUSAL or BOUNDED or mask.rule.window_right is not None:
        seen = seen & (kv_pos[None, :] <= last[:, None])
    if mask.window is not None or BOUNDED:
        seen = seen & (kv_pos[None, :] >= first[:, None])
    if mask.blocks is not None:
        start, end = local_keys(mask.position + rows.token, mask.blocks)
        near = (kv_pos[None, :] >= start[:, None]) & (kv_pos[None, :] < end[:, None])
        column = kv_pos // mask.blocks.size % mask.blocks.stride
        seen = seen & (near | (column[None, :] == column_of(rows.head, mask.blocks)[:, None]))
    if mask.tree is not None:
        token = index - mask.position
        covered = rows.live[:, None] & (present & (token >> 5 < mask.words))[None, :]
        words = tl.load(mask.tree[:, None] + (token >> 5)[None, :], covered, -1)
        seen = seen & ((words >> (token & 31)[None, :]) & 1 != 0)
    if mask.table is not None:
        seen = seen & rows.live[:, None]
        seen = seen & (look_up(mask.table, mask.table_stride, index, seen) != 0)
    return seen
