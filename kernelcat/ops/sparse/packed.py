"""DeepSeek-V4's packed cache: its format, its checks, and attention over it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import FLOATS, INDICES
from kernelcat.ops.sparse.formula import Listing, attend_listed
from kernelcat.registry.results import NewTensor

WIDTH = 512
# A row's first elements are e4m3, with one exponent for each group. The rest are bf16.
QUANTISED, GROUP = 448, 64
ROW_BYTES, EXPONENT_BYTES = 576, 8
SLOT_BYTES = ROW_BYTES + EXPONENT_BYTES


class Scope(NamedTuple):
    """A packed cache `[pages, P, 1, 584]`, slots `[B, S, K]`, and how many of them each request uses, or None."""

    cache: Tensor
    indices: Tensor
    length: Tensor | None

    def live(self) -> Tensor:
        if self.length is None:
            return self.indices >= 0
        entry = torch.arange(self.indices.shape[2], device=self.indices.device)
        return (self.indices >= 0) & (entry < self.length[:, None, None])

    def read(self, slots: Tensor, dtype: torch.dtype) -> Tensor:
        rows, exponents = sections(self.cache)
        place = slots // self.cache.shape[1], slots % self.cache.shape[1]
        data, scales = rows[place], torch.exp2(exponents[place][:, : QUANTISED // GROUP].to(dtype) - 127)
        quantised = data[:, :QUANTISED].view(torch.float8_e4m3fn).to(dtype) * scales.repeat_interleave(GROUP, 1)
        return torch.cat([quantised, data[:, QUANTISED:].view(torch.bfloat16).to(dtype)], 1)


def sections(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Views of a cache's bytes: the rows `[pages, P, 576]`, and the exponents `[pages, P, 8]` that follow them."""
    pages, size = cache.view(torch.uint8).flatten(1), cache.shape[1]
    rows, exponents = pages.split([ROW_BYTES * size, EXPONENT_BYTES * size], 1)
    return rows.unflatten(1, (size, ROW_BYTES)), exponents.unflatten(1, (size, EXPONENT_BYTES))


def attend_scopes(
    q: Tensor, scopes: Sequence[Scope], scale: float, v_dim: int, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns bf16 `[B, S, H, v_dim]`, and the fp32 LSE `[B, H, S]`, without the sink. An empty one is -inf."""
    listings = [Listing(scope.indices.flatten(0, 1), scope.live().flatten(0, 1), scope.read) for scope in scopes]
    out, lse = attend_listed(q.flatten(0, 1), listings, scale, v_dim)
    if sinks is not None:
        out *= torch.sigmoid(lse - sinks).masked_fill(lse == -torch.inf, 0)[..., None]
    return out.unflatten(0, q.shape[:2]).bfloat16(), lse.unflatten(0, q.shape[:2]).mT.float()


def check_queries(c: Checker, dtypes: Sequence[torch.dtype], v_dim: str) -> None:
    q = c.tensor("q", f"B S H {WIDTH}", dtypes)
    if c["H"] < 1:
        fail("q", "at least one head", list(q.shape))
    c.integer(v_dim, 1, WIDTH)
    c.tensor("attn_sink", "H", FLOATS, optional=True)


def check_page_bytes(name: str, cache: Tensor) -> None:
    """The kernels that read fp8 rows find a row within its page in 32 bits."""
    if (size := cache.shape[1] * cache.shape[3]) >= 2**31:
        fail(name, "pages of less than 2 GiB each", f"{size} bytes")


def check_scope(c: Checker, cache_name: str, indices_name: str, length_name: str) -> None:
    cache = c.tensor(cache_name, f"_ _ 1 {SLOT_BYTES}", (torch.uint8, torch.float8_e4m3fn), dense_rows=True)
    pages, size = cache.shape[:2]
    if size < 1 or (pages and size > 1 and cache.stride(1) != SLOT_BYTES):
        fail(cache_name, "pages of one or more slots in consecutive bytes", f"{size} slots, strides {cache.stride()}")
    check_page_bytes(cache_name, cache)
    c.tensor(indices_name, "B S _", INDICES)
    c.tensor(length_name, "B", INDICES, optional=True)


def check_slots(name: str, scope: Scope) -> None:
    check_range(name, scope.indices[scope.live()], None, scope.cache.shape[0] * scope.cache.shape[1] - 1)


def planned_results(q: Tensor, width: int) -> tuple[NewTensor, NewTensor]:
    """Those of `attend_scopes`."""
    batch, queries, heads = q.shape[:3]
    return NewTensor((batch, queries, heads, width), torch.bfloat16), NewTensor((batch, heads, queries), torch.float32)
