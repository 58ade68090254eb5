"""Where a call's requests have their new tokens and their keys, in each of the forms that flash-attn takes."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


def check_per_request(count: int, **tensors: Tensor | None) -> None:
    """One entry for all requests would otherwise broadcast in silence."""
    for name, tensor in tensors.items():
        if tensor is not None and not isinstance(tensor, Tensor):
            raise ValueError(f"{name}: expected a tensor, got {type(tensor).__name__}")
        if tensor is not None and (tensor.shape != (count,) or tensor.dtype not in (torch.int32, torch.int64)):
            got = f"{tensor.dtype} {list(tensor.shape)}"
            raise ValueError(f"{name}: expected an int32 or int64 for each of {count} requests, got {got}")


def dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


class Tokens(NamedTuple):
    """A batch's rows of queries or of new keys: `[B, tokens, H, D]`, or `[tokens, H, D]` between `offsets [B + 1]`."""

    rows: Tensor
    offsets: Tensor | None

    @classmethod
    def checked(cls, name: str, rows: Tensor, offsets_name: str = "offsets", offsets: Tensor | None = None) -> Tokens:
        if rows.dim() != (4 if offsets is None else 3):
            shape = "[batch, tokens, heads, dim] without" if offsets is None else "[tokens, heads, dim] with"
            raise ValueError(f"{name}: expected shape {shape} {offsets_name}, got {list(rows.shape)}")
        return cls(dense_rows(rows), offsets)

    @property
    def requests(self) -> int:
        return self.rows.shape[0] if self.offsets is None else self.offsets.shape[0] - 1

    def packed(self) -> tuple[Tensor, Tensor]:
        """The rows end to end, and their offsets."""
        if self.offsets is not None:
            return self.rows, self.offsets
        steps = torch.arange(self.requests + 1, dtype=torch.int32, device=self.rows.device)
        return self.rows.flatten(0, 1), steps if self.rows.shape[1] == 1 else steps * self.rows.shape[1]

    def counts(self) -> Tensor | int:
        return self.rows.shape[1] if self.offsets is None else self.offsets.diff()

    def places(self) -> tuple[Tensor, Tensor]:
        """For each packed row, its request and its number in that request, which is -1 for the rows of no request."""
        row = torch.arange(self.rows.shape[:-2].numel(), device=self.rows.device)
        if self.offsets is None:
            return row // self.rows.shape[1], row % self.rows.shape[1]
        request = torch.searchsorted(self.offsets[1:-1].contiguous(), row, right=True)
        return request, torch.where(row < self.offsets[-1], row - self.offsets[request], -1)


class Keys(NamedTuple):
    """Keys and values: padded `[B, tokens, H, D]`, packed between `offsets`, or pages that `tables [B, pages]` list.

    A request's keys end after `lengths [B]`, if given, and its first `skipped [B]` are padding.
    """

    k: Tensor
    v: Tensor
    offsets: Tensor | None = None
    tables: Tensor | None = None
    lengths: Tensor | None = None
    skipped: Tensor | None = None

    def paged(self, requests: int) -> tuple[Tensor, Tensor]:
        """The tables and the lengths of keys that are not packed. Each row of a padded batch is one page."""
        tables, device = self.tables, self.k.device
        if tables is None:
            if self.k.shape[0] < requests:
                raise ValueError(f"keys: expected a row for each of {requests} requests, got {list(self.k.shape)}")
            tables = torch.arange(requests, dtype=torch.int32, device=device)[:, None]
        if self.lengths is not None:
            return tables, self.lengths
        return tables, torch.full((requests,), tables.shape[1] * self.k.shape[1], dtype=torch.int32, device=device)
