"""PagedBatch.scratch_bytes, against what the kernels take from the allocator."""

import contextlib

import pytest
import torch

from kernelcat import batch_invariant, get_kernel
from kernelcat.layers import PagedBatch

# New tokens of each request, which all have 32,000 cached.
STEPS = ([1], [1] * 7, [1] * 64, [4] * 8, [16], [40], [200], [1, 1, 1, 100], [1] * 9 + [2048])


@pytest.fixture(params=[contextlib.nullcontext, batch_invariant])
def each_mode(request):
    with request.param():
        yield


@pytest.mark.gpu
@pytest.mark.usefixtures("each_mode")
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "v_dim", "kv_dtype"),
    [(32, 8, 128, 128, torch.bfloat16), (8, 1, 64, 64, torch.float8_e5m2), (128, 1, 576, 512, torch.bfloat16)],
)
def test_the_report_bounds_the_peak_and_is_near_it(heads, kv_heads, dim, v_dim, kv_dtype):
    attend = get_kernel("attention.paged_attention", "triton")
    # The requests share their prefix, and each has room for 2,048 new tokens.
    slots = torch.arange(32000 + 64 * 2048, device="cuda")
    batch = PagedBatch(torch.cat([slots[:32000].expand(64, -1), slots[32000:].view(64, -1)], 1), 16, 64, 4096)
    keys = torch.zeros(len(slots) // 16, 16, kv_heads, dim, dtype=kv_dtype, device="cuda")
    caches, shares = (keys, keys[..., :v_dim] if v_dim < dim else keys.clone()), []
    for counts in STEPS:
        step = batch.extend(range(len(counts)), [32000] * len(counts), counts)
        q, out = (torch.zeros(sum(counts), heads, width, dtype=torch.bfloat16, device="cuda") for width in (dim, v_dim))
        torch.cuda.reset_peak_memory_stats()
        for _ in range(20):  # the last calls are launched from a recording
            attend(q, *caches, step.block_tables, step.cu_seqlens_q, step.seq_lens, step.max_seqlen_q, out=out)
        stats = torch.cuda.memory_stats()
        taken = stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]
        shares.append(taken / batch.scratch_bytes(heads, kv_heads, v_dim, max(counts)))
        assert batch.scratch_bytes(heads, kv_heads, v_dim, max(counts)) <= batch.scratch_bytes(heads, kv_heads, v_dim)
    assert 1 / 8 <= max(shares) <= 1, shares


def test_the_cpu_has_no_kernels_and_so_no_scratch():
    batch = PagedBatch(torch.arange(16)[None], 16, 1, 1)
    assert batch.scratch_bytes(32, 8, 128) == 0
    with pytest.raises(ValueError, match="heads: expected"):
        batch.scratch_bytes(8, 32, 128)
