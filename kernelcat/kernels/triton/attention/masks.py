"""Which keys a query sees, and so which tiles a program visits."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.keys import Span
from kernelcat.kernels.triton.attention.queries import Rows

_FAR = tl.constexpr(2**31 - 1)


class Mask(NamedTuple):
    """The request's token 0 has the position `position`. A query at `p` sees no key before `p - window`.

    `table` points, for each row, at the entry for position 0 of a custom mask. It and `window` may be None.
    """

    position: tl.tensor
    window: tl.tensor
    table: tl.tensor


@triton.jit
def key_bounds(
    first_token: tl.tensor, last_token: tl.tensor, span: Span, mask: Mask, CAUSAL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The keys `lo .. hi` that some of these tokens can see, and those that no window or diagonal hides."""
    first = mask.position + first_token - span.position
    last = mask.position + last_token - span.position
    lo, hi, clear_lo, clear_hi = span.lo, span.hi, span.lo, span.hi
    if mask.window is not None:
        lo, clear_lo = tl.maximum(lo, first - mask.window), tl.maximum(lo, last - mask.window)
    if CAUSAL:
        hi, clear_hi = tl.minimum(hi, last + 1), tl.minimum(hi, first + 1)
    return lo, hi, clear_lo, clear_hi


@triton.jit
def reach(rows: Rows, mask: Mask, CAUSAL: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first and last position that each row's window and diagonal allow."""
    q_pos = mask.position + rows.token
    first, last = q_pos * 0 - _FAR, q_pos * 0 + _FAR
    if mask.window is not None:
        first = q_pos - mask.window
    if CAUSAL:
        last = q_pos
    return first, last


@triton.jit
def visible(rows: Rows, kv_pos: tl.tensor, present: tl.tensor, mask: Mask, CAUSAL: tl.constexpr) -> tl.tensor:
    """A mask that broadcasts to `[rows, keys]`."""
    first, last = reach(rows, mask, CAUSAL)
    seen = present[None, :]
    if CAUSAL:
        seen = seen & (kv_pos[None, :] <= last[:, None])
    if mask.window is not None:
        seen = seen & (kv_pos[None, :] >= first[:, None])
    if mask.table is not None:
        seen = seen & rows.live[:, None]
        seen = seen & (tl.load(mask.table[:, None] + kv_pos[None, :], seen, 0) != 0)
    return seen
