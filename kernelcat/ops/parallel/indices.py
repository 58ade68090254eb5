"""Index bookkeeping for context parallelism."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.ops.common.checks import Checker, check_offsets, check_range, fail
from kernelcat.ops.common.dtypes import INDICES
from kernelcat.ops.metadata.bounds import INT32_MAX
from kernelcat.ops.metadata.declare import declare
from kernelcat.ops.metadata.ragged import count_up, locate, put, scan, take
from kernelcat.registry.op import Arguments


def create_dcp_kv_indices(
    kv_indptr: Tensor,
    extend_lens_ptr: Tensor,
    extend_cu_lens_ptr: Tensor,
    extend_prefix_lens_ptr: Tensor,
    extend_cu_prefix_lens_ptr: Tensor,
    kv_indices_ptr: Tensor,
    extend_prefix_lens_sum: int,
    dcp_world_size: int,
) -> None:
    """Index a buffer that holds all requests' prefixes and then all their new tokens, for context-parallel prefill.

    From `kv_indices_ptr[kv_indptr[b]]` on, request `b` gets `extend_prefix_lens_ptr[b]` consecutive indices from
    `extend_cu_prefix_lens_ptr[b]`, then `extend_lens_ptr[b]` from `extend_prefix_lens_sum + extend_cu_lens_ptr[b]`.
    Nothing else is written. `dcp_world_size` has no effect. The op also takes a launch grid, `op[(batch,)](...)`.
    """
    owner, place, live = locate(extend_prefix_lens_ptr.long() + extend_lens_ptr, len(kv_indices_ptr))
    offset, prefix, prefix_start, new_start = (
        take(values, owner, live=live).long()
        for values in (kv_indptr, extend_prefix_lens_ptr, extend_cu_prefix_lens_ptr, extend_cu_lens_ptr)
    )
    index = place + prefix_start.where(place < prefix, extend_prefix_lens_sum + new_start - prefix)
    put(kv_indices_ptr, offset + place, index, live)


def _dealt(lengths: Tensor, cp_size: int, cp_rank: int) -> Tensor:
    """How many of each request's tokens fall to `cp_rank`."""
    return ((scan(lengths) + (cp_size - 1 - cp_rank)) // cp_size).diff()


def dsa_cp_interleave_q_seqs_kernel(
    in_seqs_ptr: Tensor, out_seqs_ptr: Tensor, bs_idx_ptr: Tensor, tokens: int, cp_size: int, cp_rank: int
) -> None:
    """Count each request's tokens on one rank, when token `g` of a packed batch goes to rank `g % cp_size`.

    `in_seqs_ptr` holds the lengths of `tokens` requests. The k-th request that has any token on `cp_rank` writes
    their number to `out_seqs_ptr[k]` and its own index to `bs_idx_ptr[k]`; later entries are untouched. The op also
    takes a launch grid, `op[(1,)](...)`.
    """
    counts = _dealt(in_seqs_ptr[:tokens], cp_size, cp_rank)
    present = counts > 0
    place = scan(present)[:-1]
    for target, values in ((out_seqs_ptr, counts), (bs_idx_ptr, count_up(tokens, counts))):
        put(target, place, values, present & (place < len(target)))


def _check_indices(arguments: Arguments) -> None:
    c = Checker(arguments)
    c.tensor("extend_lens_ptr", "batch", INDICES)
    c.tensor("extend_prefix_lens_ptr", "batch", INDICES)
    c.tensor("extend_cu_lens_ptr", ">=batch", INDICES)
    c.tensor("extend_cu_prefix_lens_ptr", ">=batch", INDICES)
    c.tensor("kv_indptr", ">=batch+1", INDICES)
    c.tensor("kv_indices_ptr", "_", INDICES, written=True)
    c.integer("extend_prefix_lens_sum", 0)
    c.integer("dcp_world_size", 1)


def _check_starts(a: Arguments, name: str, sizes: Tensor, shift: int) -> None:
    """Check that the runs of indices from `shift` + each start are not negative, and fit the result's dtype."""
    starts, sizes = getattr(a, name)[: len(sizes)][sizes > 0].long(), sizes[sizes > 0]
    check_range(name, starts, 0, None)
    if (starts > torch.iinfo(a.kv_indices_ptr.dtype).max - shift - (sizes - 1)).any():
        fail(name, f"indices that fit in {a.kv_indices_ptr.dtype}", f"some from {shift + int(starts.max())}")


def _check_index_values(a: Arguments) -> None:
    check_range("extend_lens_ptr", a.extend_lens_ptr, 0, None)
    check_range("extend_prefix_lens_ptr", a.extend_prefix_lens_ptr, 0, None)
    prefixes, new = a.extend_prefix_lens_ptr.long(), a.extend_lens_ptr.long()
    offsets = a.kv_indptr[: len(new) + 1].long()
    check_offsets("kv_indptr", offsets, None)
    # Lengths are subtracted one at a time, since their sum may overflow.
    left = offsets.diff() - prefixes
    if (short := (left < new).nonzero()).numel():
        fail("kv_indptr", "room for each request's prefix and new tokens", f"too little for request {int(short[0])}")
    sizes = prefixes + new
    if sizes.any() and (end := int((offsets[:-1] + sizes)[sizes > 0].max())) > len(a.kv_indices_ptr):
        fail("kv_indices_ptr", f"at least {end} entries", len(a.kv_indices_ptr))
    _check_starts(a, "extend_cu_prefix_lens_ptr", prefixes, 0)
    _check_starts(a, "extend_cu_lens_ptr", new, a.extend_prefix_lens_sum)


def _check_interleave(arguments: Arguments) -> None:
    c = Checker(arguments)
    c["tokens"] = c.integer("tokens", 0)
    c.integer("cp_rank", 0, c.integer("cp_size", 1) - 1)
    c.tensor("in_seqs_ptr", ">=tokens", INDICES)
    c.tensor("out_seqs_ptr", "_", INDICES, written=True)
    c.tensor("bs_idx_ptr", "_", INDICES, written=True)


def _check_interleave_values(a: Arguments) -> None:
    check_range("in_seqs_ptr", a.in_seqs_ptr[: a.tokens], 0, INT32_MAX)
    present = int((_dealt(a.in_seqs_ptr[: a.tokens], a.cp_size, a.cp_rank) > 0).sum())
    for name in ("out_seqs_ptr", "bs_idx_ptr"):
        if len(getattr(a, name)) < present:
            fail(name, f"at least {present} entries", len(getattr(a, name)))


declare(
    create_dcp_kv_indices,
    "One launch; several programs share a long request",
    check=_check_indices,
    check_values=_check_index_values,
    writes=("kv_indices_ptr",),
    grid=lambda a: (len(a.extend_lens_ptr),),
)
declare(
    dsa_cp_interleave_q_seqs_kernel,
    "One program, any batch size",
    check=_check_interleave,
    check_values=_check_interleave_values,
    writes=("out_seqs_ptr", "bs_idx_ptr"),
    grid=lambda _: (1,),
)
