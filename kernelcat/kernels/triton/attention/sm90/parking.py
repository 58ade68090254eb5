"""Where a consumer keeps the result of its chunks so far, in the batch-invariant mode (see `core.fixed_splits`).

Nobody else reads it, so it lies in the order of the consumer's registers, and a warp moves 512 bytes in one piece.
"""

from __future__ import annotations

import triton.language as tl

from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit


@jit
def _by_thread(x: tl.tensor) -> tl.tensor:
    """A product, flattened so that the four numbers which a thread has of 8 columns are neighbours."""
    parts = gl.reshape(x, [4, 2, 8, x.shape[1] // 8, 4, 2])
    return gl.reshape(gl.permute(parts, (3, 0, 2, 4, 1, 5)), [64 * x.shape[1]])


@jit
def _places(
    base: tl.tensor, part: tl.tensor, rows: tl.tensor, values: tl.tensor, WARPGROUP: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Those of one pass's values, with their mask, and of its LSEs. A row of scratch has room for each pass's LSE."""
    WIDTH: tl.constexpr = values.shape[1]
    first = base + (WARPGROUP * C.passes + part) * (64 * (WIDTH + 1))
    flat = _by_thread(values)
    place = gl.arange(0, 64 * WIDTH, flat.type.layout)
    # Only the first `rows` are live, and a warp that has none of them moves nothing.
    used = place // 128 % 4 * 16 < rows
    return (
        gl.multiple_of(first + place, [16]),
        used,
        first + 64 * WIDTH + gl.arange(0, 64, gl.SliceLayout(1, values.type.layout)),
    )


@jit
def park(
    base: tl.tensor,
    part: tl.tensor,
    rows: tl.tensor,
    values: tl.tensor,
    lse: tl.tensor,
    WARPGROUP: tl.constexpr,
    C: tl.constexpr,
) -> None:
    places, used, lse_places = _places(base, part, rows, values, WARPGROUP, C)
    gl.store(places, _by_thread(values), used)
    gl.store(lse_places, lse)


@jit
def parked(
    base: tl.tensor, part: tl.tensor, rows: tl.tensor, like: tl.tensor, WARPGROUP: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The values, in the layout of `like`, and their LSEs."""
    places, used, lse_places = _places(base, part, rows, like, WARPGROUP, C)
    parts = gl.reshape(gl.load(places, used, 0.0), [like.shape[1] // 8, 4, 8, 4, 2, 2])
    values = gl.reshape(gl.permute(parts, (1, 4, 2, 0, 3, 5)), [64, like.shape[1]])
    return gl.convert_layout(values, like.type.layout, assert_trivial=True), gl.load(lse_places)
