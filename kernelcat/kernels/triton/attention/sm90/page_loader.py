"""Both kernels' keys, from a `PagedProblem`.

In prefill, keys that TMA can describe are left to `tma_warps`. The others are gathered here, row by row.
"""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from kernelcat.kernels.triton.attention.gluon.dialect import gl, jit, mbarrier
from kernelcat.kernels.triton.attention.gluon.loader import Loader
from kernelcat.kernels.triton.attention.gluon.work import Request, Work, keys_of
from kernelcat.kernels.triton.attention.paged.problem import (
    PagedProblem,
    PagedRequest,
    key_places,
    needed_keys,
    page_faults,
    query_starts,
    request_at,
    scales_of,
    within_cache,
)
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.pipeline import COPY_ROWS, Ring, copied_rows
from kernelcat.kernels.triton.common.tensors import count_of, starts


class Steps(NamedTuple):
    """TMA sees a tensor as rows. These say how far the next page and the next head are, in rows and columns."""

    page_rows_code: tl.tensor
    head_rows_code: tl.tensor
    head_columns_code: tl.tensor


@jit
def describe(p: PagedProblem, request: tl.tensor) -> Request:
    r = request_at(p, request, request >= 0)
    _sinks, oldest, end = needed_keys(p, r, request >= 0)
    return Request(request, r.first_row, r.tokens, r.length - r.tokens, oldest, r.origin, end)


@jit
def places(p: PagedProblem, r: Request, j: tl.tensor, C: tl.constexpr) -> tl.tuple:
    own = PagedRequest(r.number, r.first_row, r.tokens, r.origin, r.prefix + r.tokens)
    live = (j >= r.oldest) & (j < r.end)
    page, row, faults = key_places(p, own, j, live, C)
    return page.to(gl.int32), row, live, (page, faults)


@jit
def keys_to_check(
    p: PagedProblem, r: Request, work: Work, tile: tl.tensor, lane: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """Where a page holds consecutive keys, one of them stands for all, so one look serves several tiles."""
    if p.paging.tables is None:
        return tile < 0, lane
    elif p.paging.ring is not None or p.paging.beams is not None or C.page < 4:
        return tile >= 0, keys_of(work, tile, C)[0] + lane
    else:
        TILES: tl.constexpr = min(C.page // 2, 64)
        first, end = keys_of(work, tile, C)[0], gl.minimum(keys_of(work, work.tiles, C)[0], r.end)
        # The lanes reach twice as far as those tiles, which need not begin on the edge of a page.
        return tile % TILES == 0, gl.maximum(gl.minimum(first + lane * min(C.page, 128), end - 1), r.oldest)


@jit
def key_entries(p: PagedProblem, r: Request, j: tl.tensor, C: tl.constexpr) -> tl.tuple:
    return places(p, r, j, C)[3]


@jit
def key_faults(p: PagedProblem, entries: tl.tuple) -> tl.tensor:
    """An empty cache has no page 0, which stands for the keys that are not read."""
    return gl.where(entries[0] != 0, page_faults(p, entries[0], entries[1]), entries[1])


@jit
def tma_coordinates(
    tma_descs: tl.tuple, page: tl.tensor, row: tl.tensor, kv_head: tl.tensor, VALUES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A bad page needs no confining here: TMA reads nothing outside its descriptor."""
    steps = tma_descs[4][1 if VALUES else 0]
    return page * count_of(steps[0]) + kv_head * count_of(steps[1]) + row, kv_head * count_of(steps[2])


@jit
def _pages_of_runs(p: PagedProblem, r: Request, first: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A thread gathers runs of `C.run` consecutive keys. Each lies within a page, and needs one look at the table."""
    if p.paging.tables is None or p.paging.ring is not None or p.paging.beams is not None:
        return places(p, r, first + gl.arange(0, C.block_n, copied_rows(p.k.base.dtype.element_ty, C.run)), C)[0]
    else:
        touched = Request(*r[:4], r.oldest - (C.run - 1), *r[5:])
        return places(p, touched, first + C.run * gl.arange(0, C.block_n // C.run, COPY_ROWS), C)[0]


@jit
def _for_each_key(pages: tl.tensor, lane: tl.tensor) -> tl.tensor:
    if len(pages.shape) == 0:
        return pages
    elif pages.shape[0] < lane.shape[0]:
        return _for_each_key(gl.reshape(gl.join(pages, pages), [2 * pages.shape[0]]), lane)
    else:
        return gl.convert_layout(pages, lane.type.layout, assert_trivial=True)


@jit
def look_up(
    p: PagedProblem, tma_descs: tl.tuple, r: Request, work: Work, tile: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The page of each run."""
    return _pages_of_runs(p, r, keys_of(work, tile, C)[0], C)


@jit
def fetch(
    p: PagedProblem,
    tma_descs: tl.tuple,
    ring: Ring,
    stage: tl.tensor,
    r: Request,
    work: Work,
    tile: tl.tensor,
    pages: tl.tensor,
    column: tl.tensor,
    VALUES: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Start loading a tile's keys, or its values from `column` on, with one arrival."""
    lane = gl.arange(0, C.block_n, copied_rows(ring.main.dtype, C.run))
    _pages, rows, live, _entries = places(p, r, keys_of(work, tile, C)[0] + lane, C)
    sources = starts(p.v if VALUES else p.k, _for_each_key(within_cache(p, pages), lane), rows, work.kv_head)
    pipeline.gather(ring, stage, sources + column, live, VALUES, C)
    mbarrier.arrive(ring.pipe.full.index(stage))


@jit
def list_keys(p: PagedProblem, r: Request, j: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return places(p, r, j, C)[0]


@jit
def key_rows(
    p: PagedProblem, r: Request, j: tl.tensor, pages: tl.tensor, kv_head: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    _pages, rows, live, _entries = places(p, r, j, C)
    pages = within_cache(p, pages)
    latents = starts(p.k, pages, rows, kv_head)
    return latents, latents + C.main_tile if p.k_tail is None else starts(p.k_tail, pages, rows, kv_head), live


PAGE_LOADER = Loader(
    describe,
    query_starts,
    scales_of,
    key_entries,
    key_faults,
    list_keys,
    key_rows,
    paged=True,
    keys_to_check=keys_to_check,
    look_up=look_up,
    fetch=fetch,
)
