"""Whole model steps under `batch_invariant()`: tables, metadata, RoPE, cache writes, attention and merges."""

import pytest
import torch

from kernelcat import NoKernelError, batch_invariant, get_kernel
from kernelcat.layers import PagedBatch
from tests.support import DEVICE, case

HEADS, KV_HEADS, DIM, PAGE, ROOM = 4, 2, 64, 16, 3072
WATCHED = 17


def op(name):
    return get_kernel(f"attention.{name}")


def serve(rows):
    """What each step gives the watched request, in a batch of these pool rows: two chunks of prefill, then decodes."""
    k_cache, v_cache = torch.zeros(2, 64 * ROOM // PAGE, PAGE, KV_HEADS, DIM, dtype=torch.bfloat16, device=DEVICE)
    slots = torch.arange(64 * ROOM, dtype=torch.int32, device=DEVICE).view(64, ROOM)
    batch, cached, seen = PagedBatch(slots, PAGE, 64, 8192), dict.fromkeys(rows, 0), []
    table = op("build_rope_table")({"head_dim": DIM, "rope_theta": 1e4}, length=ROOM, device=DEVICE)
    for number, watched in enumerate((2000, 1000, 1, 1)):
        counts = [watched if row == WATCHED else (row * 7 + number) % 5 * 20 + 1 for row in rows]
        step = batch.extend(rows, list(cached.values()), counts)
        width, source = (HEADS + 2 * KV_HEADS) * DIM, torch.Generator(DEVICE)
        qkv = torch.cat(
            [
                torch.randn(count, width, device=DEVICE, generator=source.manual_seed(100 * number + row)).bfloat16()
                for row, count in zip(rows, counts, strict=True)
            ]
        )
        q = op("write_paged_kv")(qkv, k_cache, v_cache, step.slots, positions=step.positions, cos_sin=table)
        paged = q, k_cache, v_cache, step.block_tables, step.cu_seqlens_q, step.seq_lens, step.max_seqlen_q
        state = op("paged_attention")(*paged, return_lse=True)
        out, lse = op("merge_state_triton")(*state, q, state[1].flip(1))
        start = sum(counts[: rows.index(WATCHED)])
        seen += (result[start : start + watched] for result in (out, lse))
        cached = {row: cached[row] + count for row, count in zip(rows, counts, strict=True)}
    return seen


@pytest.mark.gpu
def test_a_request_gets_the_same_bits_alone_and_in_any_batch():
    with batch_invariant():
        alone, *batches = serve([WATCHED]), serve(list(range(64))), serve([40, WATCHED, 3])
    assert all(result.isfinite().all() for result in alone)
    for together in batches:
        assert list(map(torch.equal, together, alone)) == [True] * len(alone)


@pytest.mark.parametrize("name", ["build_rope_table", "precompute_freqs_cis"])
def test_tables_have_no_batch_and_so_are_built_in_the_mode(name):
    outside = op(name)(**case(name))
    with batch_invariant():
        assert torch.equal(op(name)(**case(name)), outside)


def test_an_op_whose_result_depends_on_the_batch_is_refused():
    with batch_invariant(), pytest.raises(NoKernelError, match="is not batch-invariant"):
        op("get_num_kv_splits_triton")(**case("get_num_kv_splits_triton"))
