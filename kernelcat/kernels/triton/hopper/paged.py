"""The paged ops' launchers, with the Hopper kernels in place of the portable ones."""

from __future__ import annotations

import math
from typing import Any

import torch

from kernelcat.kernels.triton.attention.plan import Arguments, Dims
from kernelcat.kernels.triton.attention.tiles import Tile
from kernelcat.kernels.triton.attention.variants.scalars import pack_count
from kernelcat.kernels.triton.hopper import page_source
from kernelcat.kernels.triton.hopper.dialect import TensorDescriptor
from kernelcat.kernels.triton.hopper.pipes import SWIZZLED
from kernelcat.kernels.triton.hopper.plans import LatentPlan, PrefillPlan, aligned
from kernelcat.kernels.triton.paged import requests
from kernelcat.kernels.triton.paged.launchers import attention_launcher, paged_launcher
from kernelcat.kernels.triton.paged.problem import Problem, View

# A box of fewer rows would leave TMA with more instructions than it saves.
_SMALLEST_BOX = 16


def _as_rows(view: View, kv_heads: int) -> tuple[list[int], page_source.Steps] | None:
    """The shape and the steps of a map that holds all the tensor's rows, or None if they do not line up."""
    tensor, width = view.base, view.base.shape[-1]
    pitch = view.row_bytes // 2 or (kv_heads - 1) * view.head_bytes // 2 + width
    (page_rows, page_columns), (head_rows, head_columns) = (divmod(n // 2, pitch) for n in view[1::2])
    rows = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)) // pitch + 1
    # A step of 0 is that of a single row, which never fills a tile, or of a tensor that repeats one.
    repeats = any(n > 1 and step == 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    lined_up = (page_columns == 0 if view.row_bytes else not repeats) and (kv_heads - 1) * head_columns + width <= pitch
    if not lined_up or not tensor.numel() or max(rows, pitch) >= 2**30:
        return None
    return [rows, pitch], page_source.Steps(pack_count(page_rows), pack_count(head_rows), pack_count(head_columns))


def _all_aligned(*views: View) -> bool:
    return aligned(*(view.base for view in views)) and not any(n % 16 for view in views for n in view[1:])


class PagedPrefillPlan(PrefillPlan):
    source = page_source

    def _box(self, tile: Tile) -> int:
        """How many rows TMA moves at once, or 0 if they are gathered.

        Short tiles gain nothing from `carriers`, whose warps also leave too few registers for values 256 wide.
        """
        box = math.gcd(self.constants["page"] or tile.keys, tile.keys)
        carried = box >= _SMALLEST_BOX and tile.rows == 128 and self.dims.v_dim <= 128
        return box if box == tile.keys or carried else 0

    def source_constants(self, tile: Tile) -> dict[str, Any]:
        """`key_step` keeps each box within a page."""
        box = self._box(tile)
        return {"paged": True, "box": box, "key_step": box if box and self.constants["page"] else 1}

    def suits(self, p: Problem) -> bool:
        return _all_aligned(p.q, p.k, p.v)

    def maps(self, p: Problem) -> Arguments:
        keys, paging = self.tile.keys, p.paging
        box = self._box(self.tile)
        k, v = (_as_rows(view, self.dims.kv_heads) for view in (p.k, p.v))
        if k is None or v is None or not box or paging.ring is not None or paging.beams is not None:
            return None, None, None, None

        def described(view: View, shape: list[int], width: int) -> Any:
            block = [box, width if box == keys else 64]
            return TensorDescriptor(view.base, shape, [shape[1], 1], block, SWIZZLED.value) if width else None

        main, tail = (described(p.k, k[0], self.constants[name]) for name in ("main", "tail"))
        return main, tail, described(p.v, v[0], self.dims.v_dim), (k[1], v[1])


class PagedLatentPlan(LatentPlan):
    source = page_source

    def __init__(self, device: torch.device, dims: Dims, options: dict[str, Any]) -> None:
        self.query_tails = requests.query_tails if "split" in options else None
        super().__init__(device, dims, options)

    def suits(self, p: Problem) -> bool:
        return self.dims.shared_kv and _all_aligned(*filter(None, (p.q, p.k, p.q_tail, p.k_tail)))


paged_attention = paged_launcher(kind=PagedPrefillPlan)
paged_latent = paged_launcher(kind=PagedLatentPlan)
attention = attention_launcher(kind=PagedPrefillPlan)
