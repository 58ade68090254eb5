"""Tree masks and position offsets, for a kernel that visits a request's cached and new keys in one run of tiles.

`p` is a `PagedProblem`. `r` and `work` are the records in `work`, of which only the request's fields are read.
"""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.core.config import FARTHEST
from kernelcat.kernels.triton.attention.core.layout import QueryRows, Span
from kernelcat.kernels.triton.attention.core.mask import Hull, Mask, key_range
from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit, spread
from kernelcat.kernels.triton.common.checks import fault_if, outside
from kernelcat.kernels.triton.common.lse import NEG_INF
from kernelcat.kernels.triton.common.tensors import count_of

_FAR = tl.constexpr(FARTHEST)


@jit
def _offsets(p: tl.tuple, r: tl.tuple, token: tl.tensor, live: tl.tensor) -> tl.tensor:
    """A bad one counts as 0 here. `offset_fault` has the result replaced."""
    offset = gl.load(p.offsets + r.first_row + token, live, 0)
    return gl.where(outside(offset, r.tokens), 0, offset).to(gl.int32)


@jit
def offset_fault(p: tl.tuple, r: tl.tuple) -> tl.tensor:
    """That of any of the request's offsets, since each places a key as well as a query."""
    lane = spread(128 * gl.num_warps())
    faults = lane * 0
    for start in range(0, r.tokens, lane.shape[0]):
        offset = gl.load(p.offsets + r.first_row + start + lane, start + lane < r.tokens, 0)
        faults = gl.maximum(faults, fault_if(outside(offset, r.tokens), "position_offsets"))
    return gl.max(faults)


@jit
def placed_hull(p: tl.tuple, r: tl.tuple, first: tl.tensor, last: tl.tensor, C: tl.constexpr) -> Hull:
    """The places of the keys that some of the tokens `first` to `last` see, and of those that all of them see.

    Offsets may be in any order. A few drafts are all visited and masked, but those of a prompt are worth a search.
    """
    end, mask = r.prefix + r.tokens, Mask(r.prefix, p.window, p.rule)
    span = Span(0, 0, r.oldest, end)
    lo, _hi, clear_lo, clear_hi = key_range(first * 0, r.tokens - 1, span, mask, C.causal)
    hi, clear_hi = end, gl.minimum(clear_hi, r.prefix)
    if (r.tokens > C.block_n) & (r.prefix >= 0):
        own = first + spread(256)
        offset = _offsets(p, r, own, own <= last)
        seen = Hull(*key_range(gl.min(gl.where(own <= last, offset, _FAR)), gl.max(offset), span, mask, C.causal))
        lane = spread(128 * gl.num_warps())
        los, his, clear_los, clear_his = lane * 0 + end, lane * 0, lane * 0, lane * 0 + end
        for start in range(0, r.tokens, lane.shape[0]):
            live, j = start + lane < r.tokens, r.prefix + start + lane
            position = r.prefix + _offsets(p, r, start + lane, live)
            wanted = live & (position >= seen.lo) & (position < seen.hi)
            los, his = gl.where(wanted, gl.minimum(los, j), los), gl.where(wanted, j + 1, his)
            clear_los = gl.where(live & (position < seen.clear_lo), j + 1, clear_los)
            clear_his = gl.where(live & (position >= seen.clear_hi), gl.minimum(clear_his, j), clear_his)
        lo, hi = gl.where(seen.lo < r.prefix, seen.lo, gl.min(los)), gl.max(his)
        clear_lo, clear_hi = gl.maximum(gl.minimum(seen.clear_lo, r.prefix), gl.max(clear_los)), gl.min(clear_his)
    return Hull(lo, hi, clear_lo, clear_hi)


@jit
def at_offsets(p: tl.tuple, work: tl.tuple, rows: QueryRows) -> QueryRows:
    """The rows with their offsets as their tokens, from which masks and scores take the positions."""
    return QueryRows(*rows[:3], _offsets(p, work, rows.token, rows.live), *rows[4:])


@jit
def meets_tree(p: tl.tuple, work: tl.tuple, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Whether the tree has a bit for any of so many keys from `first` on."""
    token = first - work.prefix
    return (token + COUNT > 0) & (token < work.tokens) & (token >> 5 < count_of(p.tree_words_code))


@jit
def _tree_word(p: tl.tuple, rows: QueryRows, word: tl.tensor) -> tl.tensor:
    words = count_of(p.tree_words_code)
    return gl.load(p.tree + rows.q_row * words + word, rows.live & (word >= 0) & (word < words), -1).to(gl.uint32)


@jit
def _offsets_word(p: tl.tuple, work: tl.tuple, token: tl.tensor, oldest: tl.tensor, newest: tl.tensor) -> tl.tensor:
    """For each row, a bit for each of the 32 keys from the new `token` on: whether its position is in bounds."""
    column = gl.arange(0, 32, gl.SliceLayout(0, newest.type.layout.parent))
    own, fixed = token + (column & 6), column & ~6
    is_new = (own + fixed).to(gl.uint32) < work.tokens.to(gl.uint32)
    offset = gl.load(p.offsets + (work.first_row + own) + fixed, is_new, own + fixed).to(gl.int32)[None, :]
    seen = offset <= (newest - work.prefix)[:, None]
    if oldest is not None:
        seen &= offset >= (oldest - work.prefix)[:, None]
    return gl.sum(gl.where(seen, (1 << fixed)[None, :], 0) << (column & 6)[None, :], 1).to(gl.uint32)


@jit
def hide_drafts(
    p: tl.tuple,
    work: tl.tuple,
    rows: QueryRows,
    first: tl.tensor,
    oldest: tl.tensor,
    newest: tl.tensor,
    s: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Mask the scores of the keys from `first` on, by the tree, and with offsets by the rows' bounds."""
    column = gl.arange(0, s.shape[1], gl.SliceLayout(0, s.type.layout))[None, :]
    token, bits = first - work.prefix, gl.zeros_like(s, dtype=gl.uint32)  # negative for a cached key
    if C.tree:
        low = _tree_word(p, rows, token >> 5)
    for i in gl.static_range(s.shape[1] // 32):
        word = (rows.token * 0 - 1).to(gl.uint32)
        if C.tree:
            high = _tree_word(p, rows, (token >> 5) + i + 1)
            low, word = high, (((high.to(gl.uint64) << 32) | low) >> (token & 31).to(gl.uint64)).to(gl.uint32)
        if C.placed:
            # Past the request's end there is nothing to read. The branch also keeps the loads from crowding registers.
            if token + 32 * i < work.tokens:
                word &= _offsets_word(p, work, token + 32 * i, oldest, newest)
            else:
                word = gl.zeros_like(word)
        bits = gl.where(column >> 5 == i, word[:, None], bits)
    # Bits 1 and 2 of a column are the thread's. Once they are shifted out, each score tests a constant bit.
    return gl.where((bits >> (column & 6).to(gl.uint32)) & (1 << (column & 25)).to(gl.uint32) != 0, s, NEG_INF)
