"""The ops' launchers with the sm90 kernels in place of the portable ones, and how TMA sees each problem's keys."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from kernelcat.kernels.triton.attention.core.config import Tile
from kernelcat.kernels.triton.attention.gluon.dialect import TensorDescriptor
from kernelcat.kernels.triton.attention.paged.launchers import attention_launcher, paged_launcher
from kernelcat.kernels.triton.attention.paged.problem import PagedProblem, query_tails
from kernelcat.kernels.triton.attention.plan.kernels import Arguments
from kernelcat.kernels.triton.attention.plan.setup import Setup
from kernelcat.kernels.triton.attention.slots import context, decode, extend
from kernelcat.kernels.triton.attention.slots.problem import SlotProblem
from kernelcat.kernels.triton.attention.sm90.buffering import for_pages, for_slots
from kernelcat.kernels.triton.attention.sm90.kernels import Prefill, aligned
from kernelcat.kernels.triton.attention.sm90.mla_kernels import Mla
from kernelcat.kernels.triton.attention.sm90.page_loader import PAGE_LOADER, Steps
from kernelcat.kernels.triton.attention.sm90.pipeline import swizzled
from kernelcat.kernels.triton.attention.sm90.slot_loader import SLOT_LOADER
from kernelcat.kernels.triton.common.tensors import View, pack_count


def _slots_aligned(p: SlotProblem) -> bool:
    keys = [pair for pair in (p.new_kv, p.cached) if pair is not None]
    return aligned(p.q.base, *(side.base for pair in keys for side in (pair.k, pair.v)))


def _described(tensor: Tensor, extent: list[int], pitch: int, rows: int, width: int) -> Any:
    """For boxes of `rows` by `width`, or None if there is no such part."""
    layout = swizzled(width, 8 * tensor.itemsize) if width else None
    return TensorDescriptor(tensor, extent, [pitch, 1], [rows, width], layout) if width else None


def _new_keys_descs(setup: Setup, tile: Tile, p: SlotProblem) -> Arguments:
    """Each has all the heads of a token in one row."""

    def described(tensor: Tensor, *widths: int) -> list[Any]:
        (rows, heads, dim), (row_stride, head_stride, _) = tensor.shape, tensor.stride()
        extent = [rows, (heads - 1) * head_stride + dim]
        return [_described(tensor, extent, row_stride, tile.block_n, width) for width in widths]

    shape, buffering = setup.shape, for_slots(setup, tile)
    keys = described(p.new_kv.k.base, shape.main_tile, shape.tail_tile)
    return *keys, *described(p.new_kv.v.base, buffering.v_main, buffering.v_tail), 0


def _views_aligned(p: PagedProblem) -> bool:
    views = [view for view in (p.q, p.k, p.v, p.q_tail, p.k_tail) if view is not None]
    return aligned(*(view.base for view in views)) and not any(n % 16 for view in views for n in view[1:])


def _as_rows(view: View, kv_heads: int) -> tuple[list[int], int, Steps] | None:
    """The extent, pitch and steps of a descriptor that holds all the tensor's rows, or None if they do not line up."""
    tensor, width = view.base, view.base.shape[-1]
    page_step, row_step, head_step = (n // tensor.itemsize for n in view[1:])
    pitch = row_step or (kv_heads - 1) * head_step + width
    (page_rows, page_columns), (head_rows, head_columns) = divmod(page_step, pitch), divmod(head_step, pitch)
    rows = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)) // pitch + 1
    columns = (kv_heads - 1) * head_columns + width
    # A step of 0 is that of a single row, which never fills a tile, or of a tensor that repeats one.
    repeats = any(n > 1 and step == 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    lined_up = (page_columns == 0 if row_step else not repeats) and columns <= pitch
    if not lined_up or not tensor.numel() or max(rows, pitch) >= 2**30:
        return None
    return [rows, columns], pitch, Steps(pack_count(page_rows), pack_count(head_rows), pack_count(head_columns))


def _page_descs(setup: Setup, tile: Tile, p: PagedProblem) -> Arguments:
    shape, buffering = setup.shape, for_pages(setup, tile)
    box, (k, v) = buffering.box, (_as_rows(view, setup.dims.kv_heads) for view in (p.k, p.v))
    if k is None or v is None or not box or p.paging.ring is not None or p.paging.beams is not None:
        return None, None, None, None, None

    widest = 128 // setup.dims.kv_bytes

    def described(view: View, extent: list[int], pitch: int, *widths: int) -> list[Any]:
        return [_described(view.base, extent, pitch, box, min(width, widest)) for width in widths]

    keys = described(p.k, k[0], k[1], shape.main_tile, shape.tail_tile)
    return *keys, *described(p.v, v[0], v[1], buffering.v_main, buffering.v_tail), (k[2], v[2])


_SLOT_PREFILL = Prefill(SLOT_LOADER, _slots_aligned, for_slots, _new_keys_descs)
_PAGED_PREFILL = Prefill(PAGE_LOADER, _views_aligned, for_pages, _page_descs)

extend_attention = extend.launcher(kernels=_SLOT_PREFILL)
context_attention = context.launcher(kernels=_SLOT_PREFILL)
decode_mla = decode.launcher(kernels=Mla(SLOT_LOADER, _slots_aligned, compact=True))
paged_attention = paged_launcher(kernels=_PAGED_PREFILL)
_PAGED_MLA = Mla(PAGE_LOADER, _views_aligned, query_tails, compact=True)
paged_mla, paged_mla_unsplit = paged_launcher(kernels=_PAGED_MLA), paged_launcher(split=False, kernels=_PAGED_MLA)
attention = attention_launcher(kernels=_PAGED_PREFILL)
paged_attention_unsplit = paged_launcher(split=False, kernels=_PAGED_PREFILL)
attention_unsplit = attention_launcher(split=False, kernels=_PAGED_PREFILL)
