"""Attention over listed rows, against answers that follow from the formulas."""

import math
from types import SimpleNamespace

import pytest
import torch

from kernelcat import get_kernel, list_kernels
from tests.support import DEVICE, case, each_spec, ints, pinned

BF16 = {"dtype": torch.bfloat16, "device": DEVICE}


def mla(kernel, kv, indices, q=None):
    q = torch.zeros(len(indices), 4, 80, **BF16) if q is None else q
    return kernel(q[..., :64], q[..., 64:], kv, indices, 1.0, 64)[0]


def numbered_rows(*kept):
    kv = torch.full((10, 1, 80), torch.nan, **BF16)
    for row in kept:
        kv[row] = row
    return kv


@each_spec("triton_sparse_mla_fwd")
def test_fillers_are_skipped_wherever_they_stand_and_repeats_count_twice(kernel):
    out = mla(kernel, numbered_rows(4, 7), ints([[4, -1, 7, -1], [-2, -1, -9, -1], [-2, 4, 4, 7]]))
    assert out.flatten(1).unique(dim=1).tolist() == [[5.5], [0.0], [5.0]]


@each_spec("triton_sparse_mla_fwd")
def test_a_batch_that_fills_the_card_many_times(kernel):
    copies = 700 if DEVICE == "cuda" else 16
    lists = ints([[4] + [-1] * 38 + [7], [-1] * 40, [7] * 40]).repeat(copies, 1)
    assert mla(kernel, numbered_rows(4, 7), lists).flatten(1).unique(dim=1).tolist() == [[5.5], [0.0], [7.0]] * copies


@each_spec("triton_sparse_mla_fwd")
def test_the_rotary_part_scores_but_is_no_value(kernel):
    kv, q = torch.zeros(2, 1, 80, **BF16), torch.zeros(1, 4, 80, **BF16)
    kv[1, 0, 0] = kv[1, 0, 79] = q[0, 0, 79] = 1
    out = mla(kernel, kv, ints([[0, 1]]), q)
    assert out[0, :2, 0].tolist() == pytest.approx([math.e / (1 + math.e), 0.5], abs=4e-3)
    assert not out[..., 1:].any()


@each_spec("triton_sparse_mla_fwd")
def test_an_e4m3_cache_does_not_round_the_query(kernel):
    kv, q = torch.zeros(2, 1, 80, **BF16), torch.zeros(1, 4, 80, **BF16)
    kv[0, 0, 65], kv[1, 0, 64], kv[1, 0, 0], q[..., 64], q[..., 65] = 16, 16, 1, 1.0625, 1
    assert mla(kernel, kv.to(torch.float8_e4m3fn), ints([[0, 1]]), q)[0, 0, 0].item() == pytest.approx(0.731, abs=4e-3)


@each_spec("triton_sparse_mla_fwd")
def test_lists_that_are_refilled_in_place_are_read_again(kernel):
    kv, indices = numbered_rows(2, 4, 7), ints([[4, 7]])
    assert mla(kernel, kv, indices).unique().item() == 5.5
    indices[0, 1] = 2
    assert mla(kernel, kv, indices).unique().item() == 3


def pack(rows, page_size=4, pages=3):
    """A cache in which `rows[slot]` is (the e4m3 value, the first group's exponent, the bf16 value), and all else NaN.

    Each further group's exponent is one higher.
    """
    stride = 584 * page_size + 8
    data = torch.full((pages, stride), 255, dtype=torch.uint8)
    for slot, (code, exponent, plain) in rows.items():
        page, offset = data[slot // page_size], slot % page_size
        page[576 * offset :][:448] = torch.tensor([code]).to(torch.float8_e4m3fn).view(torch.uint8)
        page[576 * offset + 448 :][:128] = torch.full((64,), plain, dtype=torch.bfloat16).view(torch.uint8)
        page[576 * page_size + 8 * offset :][:7] = exponent + torch.arange(7)
    return data.to(DEVICE).as_strided((pages, page_size, 1, 584), (stride, 584, 584, 1))


def as_keywords(spec):
    def run(q, scopes, sink=None):
        names = "k_cache", "indices", "topk_length", "extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"
        given = dict(zip(names, [part for scope in scopes for part in scope], strict=False))
        return pinned(spec)(q=q, head_dim_v=512, softmax_scale=1.0, attn_sink=sink, **given)

    return pytest.param(run, -math.inf, id=f"keywords-{spec.label}")


def as_objects(spec):
    def run(q, scopes, sink=None):
        holders = [
            SimpleNamespace(blocked_k_quantized=cache, blocked_k=cache, indices_in_kvcache=indices, topk_length=length)
            for cache, indices, length in scopes
        ]
        return pinned(spec)(q, *[*holders, None][:2], 1.0, attn_sink=sink)

    return pytest.param(run, math.inf, id=f"objects-{spec.label}")


each_packed_spec = pytest.mark.parametrize(
    ("decode", "empty_lse"),
    [
        *map(as_keywords, list_kernels("attention.flash_mla_with_kvcache_sm120")),
        *map(as_objects, list_kernels("attention.triton_sparse_attn_decode")),
    ],
)


@each_packed_spec
def test_a_packed_row_is_decoded_group_by_group_and_an_empty_query_is_marked(decode, empty_lse):
    scope = pack({6: (-1.5, 126, 7.0)}), ints([[[-2, 6, 2**30]], [[-2, -1, 0]]]), ints([2, 2])
    out, lse = decode(torch.zeros(2, 1, 4, 512, **BF16), [scope])
    assert out[0, 0, 0].view(8, 64).unique(dim=1).flatten().tolist() == [-0.75, -1.5, -3, -6, -12, -24, -48, 7]
    assert not out[1].any()
    assert lse.tolist() == [[[0.0]] * 4, [[empty_lse]] * 4]


@each_packed_spec
def test_two_scopes_share_one_softmax_and_the_sink_stays_out_of_the_lse(decode, empty_lse):
    first = pack({1: (0.0, 127, 1.0), 9: (0.0, 127, 2.0)}), ints([[[9, 1]], [[9, 1]]]), ints([2, 0])
    extra = pack({5: (0.0, 127, 3.0)}, page_size=2), ints([[[5, 0]], [[5, 0]]]), ints([1, 0])
    sink = torch.tensor([0, math.log(3), -math.inf, math.inf], device=DEVICE)
    out, lse = decode(torch.zeros(2, 1, 4, 512, **BF16), [first, extra], sink)
    assert out[:, 0, :, 511].tolist() == [[1.5, 1, 2, 0], [0, 0, 0, 0]]
    assert lse[0].flatten().tolist() == pytest.approx([math.log(3)] * 4)
    assert lse[1].unique().item() == empty_lse


@each_packed_spec
def test_every_query_of_a_request_has_its_own_list_and_lse(decode, empty_lse):
    scope = pack({1: (0.0, 127, 1.0), 2: (0.0, 127, 2.0)}), ints([[[1, 2], [2, 1], [-1, 1]]]), ints([1])
    q = torch.zeros(1, 3, 4, 512, **BF16)
    q[..., 500] = torch.arange(4, device=DEVICE)
    out, lse = decode(q, [scope])
    assert out[0, :, 0, 448].tolist() == [1, 2, 0]
    assert lse[0].tolist() == [pytest.approx([head, 2 * head, empty_lse]) for head in range(4)]


@each_spec("flash_mla_with_kvcache_sm120")
def test_defaults_and_the_keywords_that_flashmla_does_not_read(kernel):
    call = case("flash_mla_with_kvcache_sm120", batch=1)
    plain = {name: value for name, value in call.items() if not name.startswith("extra")}
    want = kernel(**plain | {"softmax_scale": 512**-0.5})
    foreign = {"block_table": torch.zeros(1, device="meta"), "causal": False, "tile_scheduler_metadata": object()}
    got = kernel(**plain | foreign | {"softmax_scale": None})
    assert all(map(torch.equal, got, want))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sm_scale", 9.0),
        ("sinks", torch.zeros(4)),
        ("topk_lenght", None),
        ("causal", True),
        ("is_fp8_kvcache", False),
        ("extra_k_cache", None),
        ("extra_indices_in_kvcache", None),
    ],
)
def test_flashmla_refuses_what_it_would_not_apply(name, value):
    with pytest.raises(ValueError, match=f"sm120: {name}: expected"):
        get_kernel("attention.flash_mla_with_kvcache_sm120")(**case("flash_mla_with_kvcache_sm120") | {name: value})


def test_a_scope_that_is_changed_in_place_is_checked_again():
    decode, call = get_kernel("attention.triton_sparse_attn_decode"), case("triton_sparse_attn_decode")
    decode(**call)
    call["kv_scope"].indices_in_kvcache = call["kv_scope"].indices_in_kvcache[:1]
    with pytest.raises(ValueError, match=r"kv_scope\.indices_in_kvcache"):
        decode(**call)
