"""The same engine on page tables: one op for prefill and decode, after one that rotates and stores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import llama
import torch
from engine import PAGE, Engine, Request
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.layers import PagedBatch, PagedStep


class PagedEngine(Engine):
    def __init__(self, model: Any, chunk: int, backend: str | None = None) -> None:
        super().__init__(model, chunk, backend)
        # FlashInfer has no kernel for the write, so the pin "cuda" holds for attention alone.
        self.write = get_kernel("attention.write_paged_kv", None if backend == "cuda" else backend)
        self.attention = get_kernel("attention.paged_attention", backend)

    def generate(self, prompts: Sequence[list[int]], max_new_tokens: int, *args: Any, **kwargs: Any) -> list[Request]:
        longest = max(map(len, prompts)) + max_new_tokens
        # The shared prefix has a row of its own.
        self._table = torch.zeros(len(prompts) + 1, longest, dtype=torch.int32, device=self.model.device)
        self._rows: dict[int, int] = {}
        self._batch = PagedBatch(self._table, PAGE, len(prompts), max(self.chunk, len(prompts)))
        self._cos_sin = llama.rope_table(self.model, longest)
        return super().generate(prompts, max_new_tokens, *args, **kwargs)

    def _extend(self, batch: list[Request], counts: list[int]) -> Tensor:
        tokens, rows, prefix_lens = self._admit(batch, counts)
        return self._forward(tokens, self._batch.extend(rows, prefix_lens, counts))

    def _decode(self, batch: list[Request]) -> Tensor:
        tokens, rows, prefix_lens = self._admit(batch, [1] * len(batch))
        return self._forward(tokens, self._batch.decode(rows, prefix_lens))

    def _admit(self, batch: list[Request], counts: list[int]) -> tuple[Tensor, list[int], list[int]]:
        """Enter the next tokens' slots in the table. Return the tokens, and each request's row and prefix."""
        for request in batch:
            if id(request) not in self._rows:
                row = self._rows[id(request)] = len(self._rows)
                self._table[row, : request.cached] = self._ints(request.slots(range(request.cached)))
        rows, prefix_lens = [self._rows[id(request)] for request in batch], [request.cached for request in batch]
        tokens, positions, slots = self._advance(batch, counts)
        owners = self._ints(row for row, count in zip(rows, counts, strict=True) for _ in range(count))
        self._table[owners, positions] = slots
        return tokens, rows, prefix_lens

    def _forward(self, tokens: Tensor, step: PagedStep) -> Tensor:
        rope = {"positions": step.positions, "cos_sin": self._cos_sin}
        tables = step.block_tables, step.cu_seqlens_q, step.seq_lens, step.max_seqlen_q

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = (cache[layer].unflatten(0, (-1, PAGE)) for cache in (self._keys, self._values))
            q = self._call(self.write, q, keys, values, step.slots, k=k, v=v, **rope)
            return self._call(self.attention, q, keys, values, *tables)

        return llama.forward(self.model, tokens, None, attend)
