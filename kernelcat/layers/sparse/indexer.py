"""What describes a layer's indexer, and the pages in which it keeps its keys."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.layers.attention.parts import KVCache
from kernelcat.layers.mixer import check_sizes

E4M3, MXFP4 = torch.float8_e4m3fn, torch.uint8
_SCALE_BYTES, _MXFP4_DIM = 4, 128

_move = get_kernel("attention.move_paged_kv")


@dataclass(frozen=True)
class Indexer:
    """A few light heads that choose the `budget` tokens to which each query attends.

    Attributes:
        group_size: if given, so many tokens share one pooled key, and are chosen together.
        with_tail: whether a query also attends to the tokens of its unfinished group, beyond the budget.
        is_neox: how RoPE pairs the features of the indexer's heads, which need not be as in the layer's.
    """

    heads: int
    head_dim: int
    budget: int
    _: KW_ONLY
    group_size: int | None = None
    with_tail: bool = True
    is_neox: bool = True

    def __post_init__(self) -> None:
        check_sizes(heads=self.heads, head_dim=self.head_dim, budget=self.budget, group_size=self.group_size)
        if self.budget % (self.group_size or 1):
            raise ValueError(f"budget: expected a multiple of the group_size {self.group_size}, got {self.budget}")


@dataclass(frozen=True, eq=False)
class IndexedCache(KVCache):
    """A `KVCache` with the indexer's pages, which go by the same page numbers.

    Attributes:
        index_keys: in a format of `attention.write_index_keys`, with a key for each token or each group.
        unpooled: where keys are pooled, `k` has each token's own key, and `v` its gates or its RoPE angles. With
            these a group can be pooled whenever it is completed, also again after a rejected draft.
    """

    index_keys: Tensor | None = None
    unpooled: KVCache | None = None


def index_pages(pages: int, keys: int, dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Unwritten pages of `keys` index keys each. `dtype` is a float type, e4m3 for fp8, or uint8 for MXFP4."""
    if dtype == E4M3 or (dtype == MXFP4 and dim == _MXFP4_DIM):
        width = (dim if dtype == E4M3 else dim // 2) + _SCALE_BYTES
        return torch.empty(pages, keys, width, dtype=torch.uint8, device=device)
    if dtype.itemsize == 1:
        raise ValueError(f"index_dtype: expected e4m3, or uint8 for MXFP4 keys of {_MXFP4_DIM} elements, got {dtype}")
    return torch.empty(pages, keys, dim, dtype=dtype, device=device)


def move_index_keys(index_keys: Tensor, sources: Tensor, destinations: Tensor) -> None:
    if index_keys.dtype == torch.uint8:
        move_scaled_rows(index_keys, _SCALE_BYTES, sources, destinations)
    else:
        _move(index_keys[:, :, None], None, sources, destinations)


def move_scaled_rows(pages: Tensor, scale_bytes: int, sources: Tensor, destinations: Tensor) -> None:
    """For uint8 pages that have all their codes first, and then their scales. Those move like keys and values."""
    _, rows, width = pages.shape
    parts = pages.view(torch.int8).flatten(1).split([rows * (width - scale_bytes), rows * scale_bytes], 1)
    _move(*(part.unflatten(1, (rows, 1, -1)) for part in parts), sources, destinations)
