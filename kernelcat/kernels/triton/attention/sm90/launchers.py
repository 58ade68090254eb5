"""The ops' launchers with the sm90 kernels in place of the portable ones, and how TMA sees each problem's keys."""

from __future__ import annotations

import math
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
from kernelcat.kernels.triton.attention.sm90.kernels import Mla, Prefill, aligned
from kernelcat.kernels.triton.attention.sm90.page_loader import PAGE_LOADER, Steps
from kernelcat.kernels.triton.attention.sm90.pipeline import SWIZZLED
from kernelcat.kernels.triton.attention.sm90.prefill import Buffering
from kernelcat.kernels.triton.attention.sm90.slot_loader import SLOT_LOADER
from kernelcat.kernels.triton.common.tensors import View, pack_count

# A box of fewer rows would leave TMA with more instructions than it saves.
_SMALLEST_BOX = 16


def _slots_aligned(p: SlotProblem) -> bool:
    keys = [pair for pair in (p.new_kv, p.cached) if pair is not None]
    return aligned(p.q.base, *(side.base for pair in keys for side in (pair.k, pair.v)))


def _new_keys_descs(setup: Setup, tile: Tile, p: SlotProblem) -> Arguments:
    """Each has all the heads of a token in one row."""

    def described(tensor: Tensor, width: int) -> Any:
        (rows, heads, dim), (row_stride, head_stride, _) = tensor.shape, tensor.stride()
        shape = [rows, (heads - 1) * head_stride + dim]
        return (
            TensorDescriptor(tensor, shape, [row_stride, 1], [tile.block_n, width], SWIZZLED.value) if width else None
        )

    k, v, shape = p.new_kv.k.base, p.new_kv.v.base, setup.shape
    return described(k, shape.main_tile), described(k, shape.tail_tile), described(v, shape.v_width), 0


def _views_aligned(p: PagedProblem) -> bool:
    views = [view for view in (p.q, p.k, p.v, p.q_tail, p.k_tail) if view is not None]
    return aligned(*(view.base for view in views)) and not any(n % 16 for view in views for n in view[1:])


def _page_boxes(setup: Setup, tile: Tile) -> Buffering:
    """Short tiles gain nothing from `tma_warps`, which also leave too few registers for values 256 wide."""
    page = setup.own.page
    box = math.gcd(page or tile.block_n, tile.block_n)
    worth_warps = box >= _SMALLEST_BOX and tile.block_m == 128 and setup.dims.v_dim <= 128
    return Buffering(box, box if page else 1) if box == tile.block_n or worth_warps else Buffering()


def _as_rows(view: View, kv_heads: int) -> tuple[list[int], Steps] | None:
    """The shape and the steps of a descriptor that holds all the tensor's rows, or None if they do not line up."""
    tensor, width = view.base, view.base.shape[-1]
    pitch = view.row_bytes // 2 or (kv_heads - 1) * view.head_bytes // 2 + width
    (page_rows, page_columns), (head_rows, head_columns) = (divmod(n // 2, pitch) for n in view[1::2])
    rows = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)) // pitch + 1
    # A step of 0 is that of a single row, which never fills a tile, or of a tensor that repeats one.
    repeats = any(n > 1 and step == 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    lined_up = (page_columns == 0 if view.row_bytes else not repeats) and (kv_heads - 1) * head_columns + width <= pitch
    if not lined_up or not tensor.numel() or max(rows, pitch) >= 2**30:
        return None
    return [rows, pitch], Steps(pack_count(page_rows), pack_count(head_rows), pack_count(head_columns))


def _page_descs(setup: Setup, tile: Tile, p: PagedProblem) -> Arguments:
    box = _page_boxes(setup, tile).box
    k, v = (_as_rows(view, setup.dims.kv_heads) for view in (p.k, p.v))
    if k is None or v is None or not box or p.paging.ring is not None or p.paging.beams is not None:
        return None, None, None, None

    def described(view: View, shape: list[int], width: int) -> Any:
        block = [box, width if box == tile.block_n else 64]
        return TensorDescriptor(view.base, shape, [shape[1], 1], block, SWIZZLED.value) if width else None

    main, tail = described(p.k, k[0], setup.shape.main_tile), described(p.k, k[0], setup.shape.tail_tile)
    return main, tail, described(p.v, v[0], setup.dims.v_dim), (k[1], v[1])


_SLOT_PREFILL = Prefill(SLOT_LOADER, _slots_aligned, lambda *_: Buffering(), _new_keys_descs)
_PAGED_PREFILL = Prefill(PAGE_LOADER, _views_aligned, _page_boxes, _page_descs)

extend_attention = extend.launcher(kernels=_SLOT_PREFILL)
context_attention = context.launcher(kernels=_SLOT_PREFILL)
decode_mla = decode.launcher(kernels=Mla(SLOT_LOADER, _slots_aligned))
paged_attention = paged_launcher(kernels=_PAGED_PREFILL)
paged_mla = paged_launcher(kernels=Mla(PAGE_LOADER, _views_aligned, query_tails))
attention = attention_launcher(kernels=_PAGED_PREFILL)
paged_attention_unsplit = paged_launcher(split=False, kernels=_PAGED_PREFILL)
attention_unsplit = attention_launcher(split=False, kernels=_PAGED_PREFILL)
