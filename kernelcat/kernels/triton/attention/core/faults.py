"""What becomes of bad indices in the attention core.

A source of keys checks two things, and its problem has a `Guard` named `guard`.

Offsets, lengths and bounds are checked by its `sizes(problem, request, batch, C) -> Sizes`. A request with a fault is
given to no program, so `body` can trust what it reads. One program later looks over all the requests, reports the
fault, and fills the rows concerned with NaN. That keeps all but a few comparisons off the other programs' paths.
That program does not wait for the others, so they must all leave out the requests that could share a row. Those show
only in the whole batch: see `tangled_from` for packed requests, and `count_rivals` for those that may lie anywhere.

Slots and pages are checked as they are read. A reader keeps them within the cache with `confined` and returns their
faults, and `attend_span` then reports them and makes its rows NaN.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.config import FARTHEST
from kernelcat.kernels.triton.attention.core.epilogue import Output
from kernelcat.kernels.triton.attention.core.layout import row_starts
from kernelcat.kernels.triton.common.checks import fault_if, first_of, outside, report, unsigned
from kernelcat.kernels.triton.common.offsets import UNTANGLED
from kernelcat.kernels.triton.common.tensors import Heads, count_of, pack_count

_LARGEST, _LONGEST = tl.constexpr(2**31 - 1), tl.constexpr(FARTHEST)


class Guard(NamedTuple):
    """The kernel's alarm, the number of rows of queries, and the caller's bound on a request's, if it matters."""

    alarm: tl.tensor
    rows_code: tl.tensor
    longest_code: tl.tensor = None


def guard(alarm: int, rows: int, longest: int | None = None) -> Guard:
    return Guard(alarm, pack_count(rows), None if longest is None else pack_count(min(int(longest), rows)))


class Sizes(NamedTuple):
    """A request has `tokens` queries from `first_row`, and `key_tiles` tiles of keys. Past the batch, all is 0.

    `fault` is that of any of its offsets, lengths and bounds. If it is `lost`, not even its rows are known.
    """

    first_row: tl.tensor
    tokens: tl.tensor
    key_tiles: tl.tensor
    fault: tl.tensor
    lost: tl.tensor


@triton.jit
def bad_offsets(offsets: tl.tensor, request: tl.tensor, batch: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Whether a request's two offsets into a list leave it or decrease, or are out of order with the ones beside them.

    Of two offsets that are out of order either may be the wrong one, so neither request that rests on them is served.
    """
    live = request < batch
    first, end = unsigned(tl.load(offsets + request, live, 0)), unsigned(tl.load(offsets + request + 1, live, 0))
    before = unsigned(tl.load(offsets + request - 1, live & (request > 0), 0))
    after = unsigned(tl.load(offsets + request + 2, request + 1 < batch, -1))
    size = (tl.minimum(size, _LARGEST) if first.dtype == tl.uint32 else size).to(first.dtype)
    # Unsigned, a negative offset is a huge one. So is the step to a smaller offset.
    return (
        (end - first > _LONGEST)
        | (tl.maximum(first, end) > size)
        | (after < end)
        | ((before > first) & (before <= size))
    )


@triton.jit
def too_long(guard: Guard, tokens: tl.tensor) -> tl.tensor:
    """The fault of a request with more queries than the caller's bound, by which the launch was planned."""
    if guard.longest_code is None:
        return tokens * 0
    else:
        return fault_if(tokens > count_of(guard.longest_code), "longest")


@triton.jit
def confined(index: tl.tensor, size_code: tl.tensor) -> tl.tensor:
    """`index` as an int32 in `0 .. size - 1`. Where the size is 0, `sizes` must not let a request get this far."""
    return tl.minimum(index.to(tl.uint32), (count_of(size_code) - 1).to(tl.uint32)).to(tl.int32)


@triton.jit
def stray(index: tl.tensor, size_code: tl.tensor, ROLE: tl.constexpr) -> tl.tensor:
    """The fault of an index that `confined` would change."""
    return fault_if(outside(index, count_of(size_code)), ROLE)


@triton.jit
def tangled_from(problem: tl.tuple, batch: tl.tensor, scan: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The first of the requests that are lost to a run of bad offsets (see `common.offsets`)."""
    if C.first_tangled is None:
        return batch * 0 + UNTANGLED
    else:
        return C.first_tangled(problem, batch, scan)


@triton.jit
def count_rivals(problem: tl.tuple, batch: tl.tensor, scan: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """With how many requests each could share a row: with all if they are out of order, and otherwise with none."""
    if C.unordered:
        disorder = scan * 0
        for base in range(0, batch, scan.shape[0]):
            own, after = C.sizes(problem, base + scan, batch, C), C.sizes(problem, base + scan + 1, batch, C)
            behind = own.lost | (own.first_row + own.tokens > after.first_row)
            disorder |= (behind & (base + scan + 1 < batch)).to(tl.int32)
        return batch * tl.max(disorder)
    else:
        return batch * 0


@triton.jit
def checked_sizes(
    problem: tl.tuple, request: tl.tensor, batch: tl.tensor, rivals: tl.tensor, tangled: tl.tensor, C: tl.constexpr
) -> Sizes:
    """`C.sizes`, where a request is lost too from `tangled` on, or if it shares a row with one of the `rivals`."""
    own = C.sizes(problem, request, batch, C)
    if C.unordered:
        shares = request < 0
        for rival in range(rivals):
            other = C.sizes(problem, rival, batch, C)
            end = tl.minimum(own.first_row + own.tokens, other.first_row + other.tokens)
            shares |= (tl.maximum(own.first_row, other.first_row) < end) & (request != rival) & ~other.lost
        fault = first_of(own.fault, fault_if(shares, "q_lengths"))
        return Sizes(own.first_row, own.tokens, own.key_tiles, fault, own.lost | shares)
    elif tangled is None or C.first_tangled is None:
        return own
    else:
        lost = (request >= tangled) & (request < batch)
        fault = first_of(fault_if(lost, "q_offsets"), own.fault)
        return Sizes(own.first_row, own.tokens, own.key_tiles, fault, own.lost | lost)


@triton.jit
def _spoil_row(output: Output, row: tl.tensor, scan: tl.tensor, C: tl.constexpr) -> None:
    HEADS: tl.constexpr = C.kv_heads * C.group
    if C.fill_row is not None:
        C.fill_row(output, row, scan, True, C)
    else:
        for start in range(0, HEADS * C.v_width, scan.shape[0]):
            head, column = (start + scan) // C.v_width, (start + scan) % C.v_width
            tl.store(row_starts(output.o, row, head) + column, float("nan"), head < HEADS)
        if output.lse is not None:
            lses = Heads(output.lse, output.lse_row_stride, output.lse_head_stride)
            for start in range(0, HEADS, scan.shape[0]):
                tl.store(row_starts(lses, row, start + scan), float("nan"), start + scan < HEADS)


@triton.jit
def _survey(
    problem: tl.tuple, batch: tl.tensor, order: tl.tuple, row: tl.tensor, scan: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The batch's fault, whether a request is lost, and a vector to sum. `order` is for `checked_sizes`.

    The sum is 0 if nobody owns the `row`, 1 if a sound request does, and 2 if a faulty one does.
    """
    # A fault has 31 bits. The one above them says that its request is lost.
    worst, owners = (scan * 0).to(tl.uint32), scan * 0
    for base in range(0, batch, scan.shape[0]):
        sizes = checked_sizes(problem, base + scan, batch, order[0], order[1], C)
        worst = tl.maximum(worst, sizes.fault.to(tl.uint32) | (sizes.lost.to(tl.uint32) << 31))
        owns = ~sizes.lost & (sizes.first_row <= row) & (row - sizes.first_row < sizes.tokens)
        owners += tl.where(owns, tl.where(sizes.fault != 0, 2, 1), 0)
    code = tl.max(worst)
    return (code & _LARGEST).to(tl.int32), code >> 31 != 0, owners


@triton.jit
def finish_rows(
    problem: tl.tuple, output: Output, batch: tl.tensor, audits: tl.tensor, scan: tl.tensor, C: tl.constexpr
) -> None:
    """Every program ends here, and one of them `audits`. `scan` counts from 0, in any layout.

    That one puts NaN in the rows of faulty requests, and if any is lost, in those that no request is known to own.
    If the output has padding, the programs share it out, from the row `C.first_padding(problem, batch)` on.
    """
    rows = count_of(problem.guard.rows_code)
    first = rows if C.clear is None else C.first_padding(problem, batch)
    if audits | (tl.program_id(0) < rows - first):
        order = count_rivals(problem, batch, scan, C), tangled_from(problem, batch, scan, C)
        # A sound batch takes one pass, and a faulty one a pass for each row. As one loop, they compile `sizes` once.
        row, passes, lost = rows * 0, rows * 0 + 1, rows < 0
        while row < passes:
            fault, lost, owners = _survey(problem, batch, order, row, scan, C)
            if audits & (fault != 0):
                report(problem.guard.alarm, tl.where(row == 0, fault, 0))
                passes, owner = rows, tl.sum(owners)
                if (row < rows) & ((owner >= 2) | ((owner == 0) & lost)):
                    _spoil_row(output, row.to(tl.int64), scan, C)
            row += 1
        if C.clear is not None:
            if ~lost:
                C.clear(problem, output, first, scan, C)
