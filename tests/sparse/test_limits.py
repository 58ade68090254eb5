"""Offsets beyond 32 bits, and more requests than a grid's second axis holds."""

import pytest
import torch

from kernelcat import get_kernel
from tests.far_memory import arena_of, far_apart, wait_for_memory
from tests.support import DEVICE, case, ints


def triton(op):
    return get_kernel(f"attention.{op}", "triton")


def same(got, want):
    results = zip(got, want, strict=True) if isinstance(want, tuple) else [(got, want)]
    return all(a is b or torch.equal(a, b) for a, b in results)


@pytest.mark.parametrize(
    ("op", "argument", "parameters"),
    [
        ("triton_sparse_mla_fwd", "kv", {"slots": 5}),
        ("triton_sparse_mla_fwd", "q_nope", {}),
        ("flash_mla_with_kvcache_sm120", "k_cache", {"batch": 1}),
        ("quantize_fp4_indexer_tensor", "x", {}),
        ("flash_decode_with_topk_idx", "k_cache", {"values": True, "lengths": (70,)}),
        ("flash_prefill_with_topk_index", "q", {"requests": ((100, 5),)}),
    ],
)
def test_rows_beyond_two_billion_elements_are_read(op, argument, parameters):
    call = case(op, **parameters)
    if argument in ("kv", "k_cache"):
        # Append a copy of the row or page that holds the first listed slot, and list that instead.
        lists = call["indices" if "indices" in call else "req_to_token"]
        size = call[argument].shape[1] if op.startswith("flash_mla") else 1
        page, offset = divmod(int(lists[(lists > 0) & (lists < 2**30)][0]), size)
        lists[lists == page * size + offset] = len(call[argument]) * size + offset
        for name in {argument, "v_cache"} & call.keys():
            call[name] = torch.cat([call[name], call[name][page, None]])
    assert same(triton(op)(**call | {argument: far_apart(call[argument])}), triton(op)(**call))


def test_int32_slots_reach_past_two_gibibytes_of_cache():
    call = case("store_fp4_index_k_cache")
    call["loc"] = torch.arange(3 * 64 - 37, 3 * 64, dtype=torch.int32, device=DEVICE)
    far = far_apart(call["cache"])
    triton("store_fp4_index_k_cache")(**call | {"cache": far})
    get_kernel("attention.store_fp4_index_k_cache", "reference")(**call)
    assert torch.equal(far, call["cache"])


def read_last_row(op, cache, q):
    rows = cache.shape[1]
    if op == "sparse_attention":
        return triton(op)(q[:, None], cache, None, ints([[0]]), ints([0, 1]), ints([rows]), 1, ints([[rows - 1]]))[0]
    return triton(op)(q=q[None, None], k_cache=cache, indices=ints([[[rows - 1]]]), head_dim_v=512)[0][0, 0]


@pytest.mark.parametrize(
    ("op", "width", "row_bytes"),
    [
        ("sparse_attention", 576, 656),
        ("sparse_attention", 512, 584),
        ("sparse_attention", 512, 528),
        ("flash_mla_with_kvcache_sm120", 512, 584),
    ],
)
def test_the_largest_page_of_fp8_rows_is_read_and_a_larger_one_is_refused(op, width, row_bytes):
    most, row = (2**31 - 1) // row_bytes, (torch.arange(width, device=DEVICE)[None] % 7 - 3).bfloat16()
    with arena_of((most + 1) * row_bytes) as memory:
        larger = memory.view(1, most + 1, 1, row_bytes)
        triton("write_fp8_rows")(row, larger[:, :most], ints([most - 1]))
        assert torch.equal(read_last_row(op, larger[:, :most], row), row[:, :512])
        with pytest.raises(ValueError, match="pages of less than 2 GiB"):
            read_last_row(op, larger, row)


@pytest.mark.gpu
def test_sparse_mla_writes_more_than_two_billion_elements_for_more_than_65535_tokens():
    wait_for_memory()
    tokens, kv = 66000, torch.randn(300, 1, 576, device=DEVICE).bfloat16()
    q = torch.zeros(1, 64, 576, dtype=torch.bfloat16, device=DEVICE).expand(tokens, -1, -1)
    indices = torch.arange(tokens, dtype=torch.int32, device=DEVICE)[:, None] % 300
    out = triton("triton_sparse_mla_fwd")(q[..., :512], q[..., 512:], kv, indices, 1.0)
    assert torch.equal(out[0, :, -1], kv[indices[:, 0], 0, :512])


@pytest.mark.gpu
def test_selection_for_more_than_65535_requests_with_more_than_two_billion_scores():
    wait_for_memory()
    op, batch = "flash_decode_with_topk_idx", 66000
    call = case(op, lengths=(300,))
    want = triton(op)(**call)[1]
    many = {name: call[name].repeat_interleave(batch, 0) for name in ("q", "seq_lens", "slot_ids")}
    wide = {"req_to_token": torch.nn.functional.pad(call["req_to_token"], (0, 2**17)), "max_seqlen": 2**17}
    assert torch.equal(triton(op)(**call | many | wide)[1], want.expand(-1, batch, -1))
