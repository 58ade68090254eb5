"""`flash_attn_func` and `flash_attn_varlen_func`."""

import math

import pytest
import torch

from kernelcat import flash_attn
from kernelcat.flash_attn import flash_attn_func, flash_attn_varlen_func
from tests.flash_attn.oracle import (
    DIM,
    FP8,
    HEADS,
    KV_HEADS,
    OPTIONS,
    assert_matches,
    attend,
    offsets,
    options_for,
    randn,
)
from tests.support import DEVICE, ints

pytestmark = pytest.mark.usefixtures("backend")

# A decode, a request with no queries, one with no keys, one with more queries than keys, and a prefill after a prefix.
QUERIES, KEYS = [1, 0, 2, 9, 12], [19, 4, 0, 3, 21]


def padded(queries, keys, dim=DIM, value_dim=DIM, dtype=torch.float16):
    shapes = (queries, HEADS, dim), (keys, KV_HEADS, dim), (keys, KV_HEADS, value_dim)
    return [randn(2, *shape, dtype=dtype) for shape in shapes]


def check_padded(q, k, v, qv=None, **options):
    out, lse, _ = flash_attn_func(q, k, v, qv=qv, return_attn_probs=True, **options)
    for i in range(len(q)):
        expected = attend(i, q[i], k[i], v[i], qv=None if qv is None else qv[i], **options)
        assert_matches(out[i], lse[i], expected, fp8=q.dtype == FP8)
    return out, lse


def packed(dtype=torch.float16):
    return randn(sum(QUERIES), HEADS, DIM, dtype=dtype), *randn(2, sum(KEYS), KV_HEADS, DIM, dtype=dtype)


def check_packed(result, q, k, v, used_q=QUERIES, used_k=KEYS, **options):
    outs, lses = result[0].split(QUERIES), result[1].split(QUERIES, 1)
    for i, (rows, keys, values) in enumerate(zip(q.split(QUERIES), k.split(KEYS), v.split(KEYS), strict=True)):
        m, n = used_q[i], used_k[i]
        assert_matches(outs[i][:m], lses[i][:, :m], attend(i, rows[:m], keys[:n], values[:n], **options))
        assert not outs[i][m:].any()


def varlen(q, k, v, **options):
    batch = offsets(QUERIES), offsets(KEYS), max(QUERIES), max(KEYS)
    return flash_attn_varlen_func(q, k, v, *batch, return_attn_probs=True, **options)


def descales(requests):
    return {f"{name}_descale": 0.5 + torch.rand(requests, KV_HEADS).to(DEVICE) for name in "qkv"}


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(("queries", "keys"), [(11, 23), (13, 6)])
def test_padded(name, queries, keys):
    check_padded(*padded(queries, keys), **options_for(name, 2))


@pytest.mark.parametrize("name", OPTIONS)
def test_packed(name):
    tensors, options = packed(), options_for(name, len(KEYS))
    check_packed(varlen(*tensors, **options), *tensors, **options)


def test_a_query_that_sees_no_key_has_the_output_0_and_an_infinite_lse():
    out, lse = check_padded(*padded(5, 2), causal=True)
    assert not out[:, :3].any()
    assert (lse[..., :3] == math.inf).all()
    assert lse[..., 3:].isfinite().all()


@pytest.mark.parametrize(("dim", "value_dim"), [(59, 59), (192, 128), (64, 256)])
def test_head_sizes(dim, value_dim):
    check_padded(*padded(3, 18, dim, value_dim), causal=True)


def test_qv_joins_the_scores_and_the_default_scale():
    check_padded(*padded(2, 18, 64, 256), qv=randn(2, 2, HEADS, 256), causal=True)


def test_strided_tensors():
    q, k, v = padded(5, 16)
    check_padded(q.transpose(1, 2).contiguous().transpose(1, 2), k[:1].expand_as(k), v.mT.contiguous().mT)


def test_fp8_has_a_scale_for_each_request_and_kv_head_and_gives_bfloat16():
    out, _ = check_padded(*padded(5, 18, dtype=FP8), causal=True, **descales(2))
    assert out.dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["causal", "cap-then-alibi"])
@pytest.mark.parametrize("limited", ["q", "k", "qk"])
def test_seqused_leaves_out_the_last_rows_of_a_request(limited, name):
    used = {side: {"q": [1, 0, 1, 0, 7], "k": [11, 4, 0, 2, 17]}[side] for side in limited}
    tensors, options = packed(), options_for(name, len(KEYS)) | descales(len(KEYS))
    for rows, length in zip(tensors[2].split(KEYS), used.get("k", KEYS), strict=True):
        rows[length:] = math.nan
    result = varlen(*tensors, **{f"seqused_{side}": ints(counts) for side, counts in used.items()}, **options)
    check_packed(result, *tensors, used.get("q", QUERIES), used.get("k", KEYS), **options)


@pytest.mark.parametrize("table_name", ["block_table", "page_table"])
def test_packed_queries_on_pages(table_name):
    (q, k, v), page, width = packed(), 8, 3
    table = torch.randperm(len(KEYS) * width).view(-1, width).int().to(DEVICE)
    pools = torch.full((2, table.numel(), page, KV_HEADS, DIM), math.nan, dtype=q.dtype, device=DEVICE)
    for pages, rows in zip(table, torch.stack([k, v]).split(KEYS, 1), strict=True):
        place = torch.arange(rows.shape[1], device=DEVICE)
        pools[:, pages[place // page], place % page] = rows
    # FlashAttention 2 takes the lengths from the offsets, and FlashAttention 3 from seqused_k.
    cu_seqlens_k, used = (offsets(KEYS), None) if table_name == "block_table" else (None, ints(KEYS))
    batch = offsets(QUERIES), cu_seqlens_k, max(QUERIES), max(KEYS)
    keywords = {table_name: table, "seqused_k": used, "causal": True, "return_softmax_lse": True}
    check_packed(flash_attn_varlen_func(q, *pools, *batch, **keywords), q, k, v, causal=True)


def test_the_stacked_forms_equal_the_plain_ones():
    qkv, batch = randn(2, 6, 3, HEADS, DIM), offsets([6, 6])
    rows, options = qkv.flatten(0, 1), (0.0, 0.2, True)
    want, _ = check_padded(*qkv.unbind(2), softmax_scale=0.2, causal=True)
    for got in (
        flash_attn.flash_attn_qkvpacked_func(qkv, *options),
        flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *options),
        flash_attn.flash_attn_varlen_qkvpacked_func(rows, batch, 6, *options).view_as(want),
        flash_attn.flash_attn_varlen_kvpacked_func(rows[:, 0], rows[:, 1:], batch, batch, 6, 6, *options).view_as(want),
    ):
        torch.testing.assert_close(got, want, atol=2e-3, rtol=2e-3)
