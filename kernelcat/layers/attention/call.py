"""A layer's attention step as a value, which a hook may run as it is, run on fewer keys, or replace."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.guards.indices import report_offsets, report_outside
from kernelcat.layers.attention.steps import requests_of
from kernelcat.layers.options import refuse_positional
from kernelcat.layers.paged_step import PagedStep
from kernelcat.layers.parallel.scheme import Scheme

_attention = get_kernel("attention.attention")
_paged_attention = get_kernel("attention.paged_attention")


def _by_slot(pages: Tensor, layout: str) -> Tensor:
    """A view of a cache as pages of one token."""
    if layout != "NHD" or (pages.shape[1] > 1 and pages.stride(0) != pages.shape[1] * pages.stride(1)):
        raise ValueError("run_on: expected an NHD cache whose pages follow each other without gaps")
    return pages.flatten(0, 1)[:, None]


@dataclass(frozen=True, eq=False)
class AttentionCall:
    """What a layer's `hook` is given. The hook returns what `run` would: `[T, H, Dv]`, and under Helix the LSE too.

    Attributes:
        hidden: the layer's input.
        q: `[T, H, D]`, this rank's query heads after norm and RoPE.
        k: the key pages, which already hold the step's tokens; in a call without a cache, `[T, Hkv, D]`.
        v: the values, likewise.
        step: the requests. In a call without a cache it has no pages.
        options: the op's keywords: the scale, the masks, the cache's format.
    """

    hidden: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    step: PagedStep
    options: dict[str, Any]
    _scheme: Scheme = field(repr=False)

    def run(self, **options: Any) -> Any:
        """Attend, with further keywords of `attention.paged_attention`, such as `custom_mask` or `block_sparse`.

        They go to the op as they are, so under a parallel scheme they describe the heads of `q` only.
        """
        options, step = self._scheme._admit({**self.options, **options}), self.step
        if self.k.dim() == 4:
            return self._scheme._attend(self.q, self.k, self.v, step, options)
        packed = {"cu_seqlens_q": step.cu_seqlens_q, "cu_seqlens_k": step.cu_seqlens_q}
        return _attention(self.q, self.k, self.v, **packed, max_seqlen_q=step.max_seqlen_q, **options)

    def run_on(self, keys: Tensor) -> Any:
        """Let each token read only the positions of its request that `keys [T, n]` lists. No other key is loaded.

        Negative entries are skipped, as are those past the request's end or, in a causal layer, past the token.
        A position that is listed twice counts twice.
        """
        step, options, tokens = self.step, dict(self.options), self.q.shape[0]
        refuse_positional(options, "on a list of keys; leave out the hidden keys instead")
        if keys.dim() != 2 or keys.shape[0] != tokens or keys.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"keys: expected integers [{tokens}, n], got {keys.dtype} {list(keys.shape)}")
        requests, bad = requests_of(step)
        if self.k.dim() == 3:
            bad = bad | report_offsets("PagedStep", "cu_seqlens_q", step.cu_seqlens_q, tokens)
        name, ends = "positions", step.positions
        if not options.get("causal", True):
            name, ends = "seq_lens", step.seq_lens[requests] - 1
        room = tokens if self.k.dim() == 3 else step.block_tables.shape[1] * step.page_size
        # Positions follow from the offsets, and a second report would replace the one that names the cause.
        bad = bad | report_outside("PagedStep", name, ends, room, used=(step.slots >= 0) & ~bad)
        keys = torch.where((keys <= ends[:, None]) & ((step.slots >= 0) & ~bad)[:, None], keys, -1)

        if self.k.dim() == 3:
            k, v, slots = self.k[:, None], self.v[:, None], keys + step.cu_seqlens_q[requests, None]
        else:
            k, v = (_by_slot(pages, options["kv_layout"]) for pages in (self.k, self.v))
            for name in ("k_block_scales", "v_block_scales"):
                if name in options:
                    options[name] = _by_slot(options[name], "NHD")
            size = step.page_size
            pages = step.block_tables[requests[:, None], keys.clamp_min(0) // size]
            bad = bad | report_outside("PagedStep", "block_tables", pages, self.k.shape[0], used=keys >= 0).any(1)
            slots = self._scheme._own_slots(pages.long() * size + keys % size)

        tables = torch.where((keys >= 0) & ~bad[:, None], slots, -1).sort(1, descending=True).values
        each = torch.arange(tokens + 1, dtype=tables.dtype, device=tables.device)
        result = _paged_attention(self.q, k, v, tables, each, (tables >= 0).sum(1, dtype=tables.dtype), 1, **options)
        if isinstance(result, Tensor):
            return result.masked_fill(bad[:, None, None], torch.nan)
        return result[0].masked_fill(bad[:, None, None], torch.nan), result[1].masked_fill(bad[:, None], torch.nan)
