"""Absorbed MLA decode on FlashInfer: one KV head, whose values are the first 512 of each key's 576 entries."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.kernels.cuda.layout import is_vectorised, packed, readable, writable
from kernelcat.kernels.cuda.modules import load
from kernelcat.kernels.cuda.paged import Keys, with_positive_scale

LATENT, ROTARY = 512, 64

# Its planner takes 16384 work items: one for each tile of 64 heads of a request, and a few hundred for splits.
_HEADS_PER_TILE, _TILES_PER_PLAN = 64, 8192


def _backend(device: torch.device) -> str:
    return "fa3" if torch.cuda.get_device_capability(device) == (9, 0) else "fa2"


def load_mla(dtype: torch.dtype, device: torch.device) -> None:
    backend = _backend(device)
    arguments = (dtype, dtype, dtype, torch.int32, LATENT, ROTARY, False)
    load(f"{backend} MLA {str(dtype).removeprefix('torch.')}", "mla", "get_batch_mla_module", backend, *arguments)


def _run(q: Tensor, cache: Tensor, offsets: Tensor, slots: Tensor, out: Tensor, lse: Tensor, scale: float) -> None:
    from flashinfer import mla

    # Each SM may hold two tiles of partial results: 16-bit outputs and an fp32 LSE.
    tiles = 2 * torch.cuda.get_device_properties(q.device).multi_processor_count
    workspace = torch.empty(tiles * _HEADS_PER_TILE * (2 * LATENT + 4) + 256, dtype=torch.uint8, device=q.device)
    wrapper = mla.BatchMLAPagedAttentionWrapper(workspace, backend=_backend(q.device))
    rows = torch.arange(len(offsets), dtype=torch.int32)
    wrapper.plan(
        metadata=mla.MLAPlanMetadata.csr(rows, offsets, slots, offsets.diff()),
        num_heads=q.shape[1],
        head_dim_ckv=LATENT,
        head_dim_kpe=ROTARY,
        page_size=1,
        causal=False,
        sm_scale=scale,
        q_data_type=q.dtype,
        kv_data_type=q.dtype,
        query_layout="split",
        kv_cache_layout="split",
        lse_mode="basee",
    )
    # The plan is copied from pinned memory that dies with the wrapper.
    torch.cuda.current_stream().synchronize()
    query, kv_cache = (tuple(tensor.split([LATENT, ROTARY], dim=2)) for tensor in (q, cache))
    wrapper.run(query=query, kv_cache=kv_cache, out=out, lse=lse, return_lse=True, return_lse_base_on_e=True)


def attend_latent(q: Tensor, keys: Keys, out: Tensor, *, scale: float) -> Tensor:
    """Write `out` for one query of each request, and return the natural-log LSE."""
    cache, _, offsets, slots = keys
    assert slots is not None
    lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
    if not (lengths := offsets.diff()).all():
        out.zero_()
        if lengths.any():
            live = lengths.nonzero()[:, 0].to(q.device)
            part = out[live]
            lse[live] = attend_latent(q[live], keys._replace(offsets=offsets.unique_consecutive()), part, scale=scale)
            out[live] = part
        return lse

    if not is_vectorised(cache):
        cache, slots = packed(cache[slots]), torch.arange(len(slots), device=q.device)
    q, scale = with_positive_scale(q, scale)
    q, result, slots = readable(q), writable(out), slots.int().contiguous()
    step = max(_TILES_PER_PLAN // -(-q.shape[1] // _HEADS_PER_TILE), 1)
    with torch.cuda.device(q.device):
        for first in range(0, len(q), step):
            rows, bounds = slice(first, first + step), offsets[first : first + step + 1]
            listed = slots[int(bounds[0]) : int(bounds[-1])]
            _run(q[rows], cache, bounds - bounds[0], listed, result[rows], lse[rows], scale)
    out.copy_(result)
    return lse
