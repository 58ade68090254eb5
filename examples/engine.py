"""A small serving engine: a paged KV cache, a shared prefix, chunked prefill and batched decode."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import llama
import torch
from torch import Tensor

from kernelcat import get_kernel

PAGE = 16
KV_SPLITS = 8


@dataclass
class Request:
    """A prompt and its answer so far. The keys and values of the first `cached` tokens are in `pages`."""

    tokens: list[int]
    pages: list[int] = field(default_factory=list)
    cached: int = 0
    logits: list[Tensor] = field(default_factory=list)

    @property
    def answer(self) -> list[int]:
        return self.tokens[len(self.tokens) - len(self.logits) :]

    def slots(self, positions: range) -> list[int]:
        return [self.pages[p // PAGE] * PAGE + p % PAGE for p in positions]


def shared_length(prompts: Sequence[Sequence[int]]) -> int:
    """The tokens in the whole pages that all prompts start with. Each prompt keeps at least one of its own."""
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    return len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns))) // PAGE * PAGE


class Engine:
    """Serves one batch of prompts greedily. `calls` counts attention calls by op and by the kernel that ran."""

    def __init__(self, model: Any, chunk: int, backend: str | None = None) -> None:
        self.model, self.chunk = model, chunk
        self.extend_attention = get_kernel("attention.extend_attention_fwd", backend)
        self.decode_attention = get_kernel("attention.decode_attention_fwd", backend)
        self.calls: collections.Counter[tuple[str, str]] = collections.Counter()

    @torch.inference_mode()
    def generate(
        self,
        prompts: Sequence[list[int]],
        max_new_tokens: int,
        stop_tokens: Collection[int] = (),
        on_step: Callable[[int], object] = lambda step: None,
    ) -> list[Request]:
        shared = shared_length(prompts)
        own_pages = (math.ceil((len(prompt) - shared + max_new_tokens) / PAGE) for prompt in prompts)
        self._allocate(shared // PAGE + sum(own_pages))

        prefix = Request(prompts[0][:shared])
        self._prefill([prefix])
        requests = [Request(list(prompt), list(prefix.pages), shared) for prompt in prompts]
        running, hidden = requests, torch.stack(self._prefill(requests))

        for step in range(1, max_new_tokens + 1):
            logits = self.model.lm_head(hidden)
            for request, row, token in zip(running, logits, logits.argmax(-1).tolist(), strict=True):
                request.logits.append(row)
                request.tokens.append(token)
            on_step(step)
            running = [request for request in running if request.tokens[-1] not in stop_tokens]
            if not running or step == max_new_tokens:
                break
            hidden = self._decode(running)
        return requests

    def _allocate(self, pages: int) -> None:
        config = self.model.config
        shape = (2, config.num_hidden_layers, pages * PAGE, config.num_key_value_heads, config.head_dim)
        self._keys, self._values = torch.empty(shape, dtype=self.model.dtype, device=self.model.device)
        self._free_pages = list(range(pages))

    def _prefill(self, requests: list[Request]) -> list[Tensor]:
        """Cache every token, `chunk` of them a step. Return the hidden state of each request's last token."""
        last: list[Tensor] = []
        while waiting := [request for request in requests if request.cached < len(request.tokens)]:
            counts: list[int] = []
            for request in waiting:
                if room := self.chunk - sum(counts):
                    counts.append(min(room, len(request.tokens) - request.cached))
            batch = waiting[: len(counts)]
            for request, rows in zip(batch, self._extend(batch, counts).split(counts), strict=True):
                if request.cached == len(request.tokens):
                    last.append(rows[-1])
        return last

    def _extend(self, batch: list[Request], counts: list[int]) -> Tensor:
        """Each request's next `counts` tokens attend to its cached tokens and to each other."""
        kv_indptr, kv_indices = self._cached_slots(batch)
        qo_indptr = self._ints(itertools.accumulate(counts, initial=0))
        tokens, positions, slots = self._advance(batch, counts)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            out, keys, values = torch.empty_like(q), self._keys[layer], self._values[layer]
            tensors = q, k, v, out, keys, values, qo_indptr, kv_indptr, kv_indices
            causal = {"custom_mask": None, "mask_indptr": None, "is_causal": True}
            self._run(self.extend_attention, *tensors, **causal, max_len_extend=max(counts))
            keys[slots], values[slots] = k, v
            return out

        return llama.forward(self.model, tokens, positions, attend)

    def _decode(self, batch: list[Request]) -> Tensor:
        """Each request's newest token is cached first, and then attends to all that the request has cached."""
        tokens, positions, slots = self._advance(batch, [1] * len(batch))
        kv_indptr, kv_indices = self._cached_slots(batch)
        heads, dim = self.model.config.num_attention_heads, self.model.config.head_dim
        partial_out = torch.empty(len(batch), heads, KV_SPLITS, dim, device=self.model.device)
        partial_lse = torch.empty(len(batch), heads, KV_SPLITS, device=self.model.device)
        splits = self._ints([KV_SPLITS] * len(batch))

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            out, keys, values = torch.empty_like(q), self._keys[layer], self._values[layer]
            keys[slots], values[slots] = k, v
            tensors = q, keys, values, out, kv_indptr, kv_indices, partial_out, partial_lse, splits
            self._run(self.decode_attention, *tensors, max_kv_splits=KV_SPLITS, sm_scale=dim**-0.5)
            return out

        return llama.forward(self.model, tokens, positions, attend)

    def _run(self, kernel: Any, *tensors: Tensor, **options: Any) -> None:
        self._call(kernel, *tensors, **options, k_scale=1.0, v_scale=1.0)  # the cache is not quantised

    def _call(self, kernel: Any, *args: Any, **options: Any) -> Any:
        self.calls[kernel.op.name, kernel.select(*args, **options).label] += 1
        return kernel(*args, **options)

    def _advance(self, batch: list[Request], counts: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Find room for each request's next tokens. Return the tokens, their positions and their slots, packed."""
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        for request, count in zip(batch, counts, strict=True):
            new = range(request.cached, request.cached + count)
            while len(request.pages) * PAGE < new.stop:
                request.pages.append(self._free_pages.pop())
            tokens += request.tokens[new.start : new.stop]
            positions += new
            slots += request.slots(new)
            request.cached = new.stop
        return self._ints(tokens), self._ints(positions), self._ints(slots)

    def _cached_slots(self, batch: list[Request]) -> tuple[Tensor, Tensor]:
        """`kv_indptr` and `kv_indices`: where each request's list starts, and all the lists end to end."""
        starts = itertools.accumulate((request.cached for request in batch), initial=0)
        return self._ints(starts), self._ints(slot for r in batch for slot in r.slots(range(r.cached)))

    def _ints(self, values: Iterable[int]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=self.model.device)
