"""Calls of either attention op, made from packed tensors."""

import pytest
import torch

from kernelcat import list_kernels
from tests.attention.calls import offsets
from tests.support import ints, pinned

SPECS = [spec for op in ("paged_attention", "attention") for spec in list_kernels(f"attention.{op}")]
each_spec_of_both = pytest.mark.parametrize(
    "kernel", [pytest.param(pinned(spec), id=f"{spec.op.removeprefix('attention.')}-{spec.label}") for spec in SPECS]
)


def paged_call(q, k, v, requests, page=16):
    """`requests` holds (keys, queries). Pages lie in reverse order, and all that is unused is NaN or out of range."""
    lengths, new = zip(*requests, strict=True)
    counts = [-(-length // page) for length in lengths]
    table, slots, free = [], [], sum(counts)
    for length, count in zip(lengths, counts, strict=True):
        table.append([free - column for column in range(count)] + [2**30] * (max(counts) + 1 - count))
        slots += [table[-1][place // page] * page + place % page for place in range(length)]
        free -= count

    def cache(rows):
        pool = torch.full(((sum(counts) + 1) * page, *rows.shape[1:]), torch.nan, dtype=torch.float64, device=q.device)
        pool[slots] = rows.double()
        return pool.to(rows.dtype).unflatten(0, (-1, page))

    tables = {"block_tables": ints(table), "cu_seqlens_q": offsets(new), "seq_lens": ints(lengths)}
    return {"q": q, "k_cache": cache(k), "v_cache": cache(v), **tables, "max_seqlen_q": max(new)}


def call_for(spec, q, k, v, requests):
    if spec.op == "attention.paged_attention":
        return paged_call(q, k, v, requests)
    lengths, new = zip(*requests, strict=True)
    k, v = (torch.cat([t.float(), t.new_full((3, *t.shape[1:]), torch.nan).float()]).to(t.dtype) for t in (k, v))
    return {
        "q": q,
        "k": k,
        "v": v,
        "cu_seqlens_q": offsets(new),
        "cu_seqlens_k": offsets(lengths),
        "max_seqlen_q": max(new),
    }
