"""The mappings of docs/migrating.md, each against its formula in plain PyTorch.

All share one step: a decode at the end of 40 tokens, and a prompt of 7. In a formula, `p` are the query positions and
`j` the key positions of request `b`.
"""

import functools
import math

import torch
from torch.testing import assert_close

from kernelcat.ops import attention, build_rope_table, move_paged_kv, paged_attention, write_paged_kv

generator = torch.Generator().manual_seed(0)
randn = functools.partial(torch.randn, generator=generator)

Hq, Hkv, D, page = 8, 2, 64, 16
q, (k, v) = randn(1 + 7, Hq, D), randn(2, 40 + 7, Hkv, D)
block_tables, seq_lens = torch.tensor([[7, 2, 5], [4, 0, 0]]), torch.tensor([40, 7])
cu_seqlens_q, cu_seqlens_k = torch.tensor([0, 1, 8]), torch.tensor([0, 40, 47])
step = block_tables, cu_seqlens_q, seq_lens, 7
slots = torch.cat(
    [(row[:, None] * page + torch.arange(page)).flatten()[:n] for row, n in zip(block_tables, seq_lens, strict=True)]
)
request = torch.repeat_interleave(cu_seqlens_q.diff())
position = torch.arange(len(q)) + (seq_lens - cu_seqlens_q[1:])[request]
slopes, sinks = 2.0 ** -torch.arange(1, Hq + 1), randn(Hq)


def expected(sees=lambda b, p, j: j <= p, score=lambda s, p, j: s / math.sqrt(D), q=q, k=k, v=v, sinks=None):
    """The output, and the LSE in natural log. `score` gets the dot products as [heads, queries, keys]."""
    outs, lses = [], []
    for b, (queries, keys, values) in enumerate(zip(q.split([1, 7]), k.split([40, 7]), v.split([40, 7]), strict=True)):
        keys, values = (x.repeat_interleave(Hq // x.shape[1], 1) for x in (keys, values))
        j = torch.arange(len(keys))
        p = j[-len(queries) :, None]
        s = score(torch.einsum("ihd,jhd->hij", queries, keys), p, j).masked_fill(~sees(b, p, j), -math.inf)
        lse = s.logsumexp(2) if sinks is None else s.logsumexp(2).logaddexp(sinks[:, None])
        outs.append(torch.einsum("hij,jhd->ihd", (s - lse[..., None]).exp(), values))
        lses.append(lse.T)
    return torch.cat(outs), torch.cat(lses)


def filled_caches():
    caches = torch.zeros(10, Hkv, page, 2 * D).transpose(1, 2).split(D, -1)
    write_paged_kv(None, *caches, slots, k=k, v=v)
    return caches


def test_vllm_cache_and_batch():
    padded_q, padded_k, padded_v = (torch.cat([x, x[:3]]) for x in (q, k, v))  # as for a CUDA graph
    for kv_cache in (torch.zeros(10, Hkv, page, 2 * D), torch.zeros(10, page, Hkv, 2 * D).transpose(1, 2)):
        caches = kv_cache.transpose(1, 2).split(D, -1)
        write_paged_kv(None, *caches, slots, k=padded_k, v=padded_v)
        assert_close(kv_cache[2, :, 3], torch.cat([k[page + 3], v[page + 3]], -1))

        out, lse = paged_attention(padded_q, *kv_cache.split(D, -1), *step, kv_layout="HND", return_lse=True)
        assert_close((out[:8], lse[:8]), expected())
        assert not out[8:].any()

    move_paged_kv(*caches, torch.tensor([7]), torch.tensor([9]), whole_pages=True)
    assert_close(kv_cache[9, :, :, :D], k[:page].transpose(0, 1))


def test_vllm_masks_and_scores():
    caches = filled_caches()

    def capped_with_alibi(s, p, j):
        return 5 * torch.tanh(0.2 * s / 5) - slopes[:, None, None] * (p - j)

    out = paged_attention(q, *caches, *step, sm_scale=0.2, logit_cap=5.0, alibi_slopes=slopes, sinks=sinks)
    assert_close(out, expected(score=capped_with_alibi, sinks=sinks)[0])

    N = 3
    out = paged_attention(q, *caches, *step, window_left=N - 1)
    assert_close(out, expected(lambda b, p, j: (j <= p) & (p - j < N))[0])

    both_ways = {"causal": False, "window_left": N - 1, "window_right": N - 1}
    want = expected(lambda b, p, j: (p - j).abs() < N)[0]
    assert_close(paged_attention(q, *caches, *step, **both_ways), want)
    packing = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "max_seqlen_q": 7}
    assert_close(attention(q, k, v, **packing, **both_ways), want)

    out = paged_attention(q, *caches, *step, chunk_size=4)
    assert_close(out, expected(lambda b, p, j: (j <= p) & (j // 4 == p // 4))[0])


def test_vllm_masks_as_key_bounds():
    caches, N = filled_caches(), 3
    causal = torch.tensor([True, False])
    end = torch.where(causal[request], position + 1, seq_lens[request])
    out = paged_attention(q, *caches, *step, causal=False, key_bounds=torch.stack([0 * end, end], 1))
    assert_close(out, expected(lambda b, p, j: (j <= p) | ~causal[b])[0])

    first, last = torch.tensor([(-1, -1)] * 2 + [(1, 5)] * 5 + [(-1, -1)]).T  # tokens 1 to 5 of the prompt are an image
    start = torch.where(first < 0, position - (N - 1), first.minimum(position - (N - 1)))
    out = paged_attention(
        q, *caches, *step, causal=False, key_bounds=torch.stack([start, position.maximum(last) + 1], 1)
    )

    def window_or_image(b, p, j):
        return ((j <= p) & (p - j < N)) | ((b == 1) & (p >= 1) & (p <= 5) & (j >= 1) & (j <= 5))

    assert_close(out, expected(window_or_image)[0])


def test_vllm_quantisation():
    caches = filled_caches()
    fp8 = torch.float8_e4m3fn
    _q_scale, _k_scale, _v_scale = torch.tensor([[0.02, 0.05], [0.03, 0.01], [0.04, 0.02]])
    of_query_heads = _q_scale.repeat_interleave(Hq // Hkv)[:, None]
    q8, k8, v8 = (q / of_query_heads).to(fp8), (k / _k_scale[:, None]).to(fp8), (v / _v_scale[:, None]).to(fp8)

    kv_cache = torch.zeros(10, Hkv, page, 2 * D, dtype=torch.uint8)
    caches8 = kv_cache.view(fp8).transpose(1, 2).split(D, -1)
    write_paged_kv(None, *caches8, slots, k=k, v=v, k_scale=_k_scale, v_scale=_v_scale)
    want = expected(q=q8.float() * of_query_heads, k=k8.float() * _k_scale[:, None], v=v8.float() * _v_scale[:, None])[
        0
    ]

    scales = {"q_scale": _q_scale, "k_scale": _k_scale, "v_scale": _v_scale}
    descales = {name: scale.expand(2, Hkv) for name, scale in scales.items()}
    for given in (scales, descales):
        assert_close(paged_attention(q8, *caches8, *step, **given, out_dtype=torch.float32), want)

    out = paged_attention(q, *caches, *step, out_dtype=fp8, out_scale=0.02)
    assert_close(out.float() * 0.02, expected()[0], rtol=2**-4, atol=1e-4)

    output_scale, output_block_scale = 100.0, torch.zeros(128, Hq * D // 16, dtype=fp8)
    nvfp4 = {"out_scale": 1 / output_scale, "out_block_scales": output_block_scale, "out_scales_swizzled": True}
    paged_attention(q, *caches, *step, **nvfp4)
    unswizzled = output_block_scale.float().view(-1, 32, 4, 4).permute(2, 1, 0, 3).reshape(128, -1)
    largest = expected()[0].view(len(q), -1, 16).abs().amax(2)
    assert_close(unswizzled[: len(q)], largest / 6 * output_scale, rtol=2**-4, atol=0)


def test_vllm_mla():
    torch.manual_seed(0)
    latent, (q_nope, q_pe) = torch.randn(40 + 7, 1, 576), torch.randn(len(q), Hq, 576).split([512, 64], -1)
    pool = torch.zeros(10, page, 576)
    pool.view(-1, 1, 576)[slots] = latent
    pool, joined, scale = pool[:, :, None], torch.cat([q_nope, q_pe], -1), 192**-0.5

    want = expected(score=lambda s, p, j: s * scale, q=joined, k=latent, v=latent[..., :512])[0]
    assert_close(paged_attention(joined, pool, pool[..., :512], *step, sm_scale=scale), want)
    assert_close(paged_attention(q_pe, pool[..., 512:], pool[..., :512], *step, sm_scale=scale, qv=q_nope), want)


def test_flashinfer():
    torch.manual_seed(0)
    indptr, indices, last_page_len = torch.tensor([0, 3, 4]), torch.tensor([7, 2, 5, 4]), torch.tensor([8, 7])
    paged_kv_cache = torch.zeros(10, 2, page, Hkv, D)
    caches = paged_kv_cache.unbind(1)
    write_paged_kv(None, *caches, slots, k=k, v=v)

    counts = indptr.diff()
    lengths = torch.where(counts > 0, (counts - 1) * page + last_page_len, 0)
    tables = indices[(indptr[:-1, None] + torch.arange(int(counts.max()))).clamp_max(len(indices) - 1)]
    out, lse = paged_attention(
        q, *caches, tables, cu_seqlens_q, lengths, 7, causal=False, window_left=2, return_lse=True
    )
    assert_close((out, lse), expected(lambda b, p, j: j >= p - 2))

    bmm1_scale, bmm2_scale = 0.125 * 0.5, 3.0 / 2.0
    out = paged_attention(q, *caches, *step, sm_scale=0.125, k_scale=0.5, v_scale=3.0, out_scale=2.0)
    assert_close(out, expected(score=lambda s, p, j: s * bmm1_scale)[0] * bmm2_scale)

    flat = torch.rand(1 * 40 + 7 * 7) < 0.8
    masks = [
        part.view(-1, n)
        for part, n in zip(flat.split((cu_seqlens_q.diff() * seq_lens).tolist()), seq_lens, strict=True)
    ]
    custom_mask = torch.zeros(2, 1, 7, 40, dtype=torch.bool)
    for padded, mask in zip(custom_mask, masks, strict=True):
        padded[0, : mask.shape[0], : mask.shape[1]] = mask
    out = paged_attention(q, *caches, *step, causal=False, custom_mask=custom_mask)
    assert_close(out, expected(lambda b, p, j: masks[b])[0])

    # As drafts, each token of the prompt sees the first and itself.
    drafts = torch.tensor([[1, 0]] + [[1 | 1 << t, 0] for t in range(7)]).to(torch.uint16)
    out = paged_attention(q, *caches, *step, tree_mask=drafts.view(torch.int32))
    assert_close(out, expected(lambda b, p, j: (b == 0) | (j == 0) | (j == p))[0])

    def rotated(x, positions):
        turns = torch.polar(torch.ones(()), positions[:, None, None] * 1e4 ** (-torch.arange(0, D, 2) / D))
        pairs = torch.complex(*x.chunk(2, -1)) * turns
        return torch.cat([pairs.real, pairs.imag], -1)

    table = build_rope_table({"head_dim": D, "max_position_embeddings": 64, "rope_theta": 1e4})
    key_position = torch.cat([torch.arange(n) for n in seq_lens])
    out = paged_attention(q, *caches, *step, shift_cos_sin=table)
    assert_close(out, expected(q=rotated(q, position), k=rotated(k, key_position))[0])


def test_tensorrt_llm():
    torch.manual_seed(0)
    pool = torch.zeros(10, 2, Hkv, page, D)
    caches = pool.unbind(1)
    write_paged_kv(None, *caches, slots, k=k, v=v, kv_layout="HND")

    N, S, sm_scale = 6, 2, 1 / (2.0 * math.sqrt(D))  # q_scaling is 2
    streaming = {"sink_tokens": S, "window_left": N - S - 1, "sm_scale": sm_scale, "alibi_slopes": slopes * sm_scale}
    out = paged_attention(q, *caches, *step, kv_layout="HND", **streaming)
    want = expected(
        lambda b, p, j: (j <= p) & ((j < S) | (p - j < N - S)),
        lambda s, p, j: (s + slopes[:, None, None] * (j - p)) * sm_scale,
    )
    assert_close(out, want[0])

    out = paged_attention(q, *caches, *step, kv_layout="HND", logn_length=4)
    assert_close(out, expected(score=lambda s, p, j: s / math.sqrt(D) * ((p + 1).log() / math.log(4)).clamp_min(1))[0])

    bias = torch.randn(Hq, 40, 40)  # [Hq, max_len, max_len]
    rows = torch.stack([bias[:, [39] * 7], bias[:, :7]])
    out = paged_attention(q, *caches, *step, kv_layout="HND", relative_bias=rows)
    assert_close(out, expected(score=lambda s, p, j: s / math.sqrt(D) + bias[:, p, j])[0])

    prompts = torch.tensor([30, 5])
    bounds = torch.stack([0 * position, (position + 1).maximum(prompts[request])], 1)
    out = paged_attention(q, *caches, *step, kv_layout="HND", causal=False, key_bounds=bounds)
    assert_close(out, expected(lambda b, p, j: (j <= p) | (j < prompts[b]))[0])

    unpaged = torch.zeros(2, 2, Hkv, 100, D)  # [B, 2, Hkv, max_len, D]
    for row, tokens in zip(unpaged, torch.stack([k, v]).split([40, 7], 1), strict=True):
        row[:, :, : tokens.shape[1]] = tokens.transpose(1, 2)
    out = paged_attention(q, *unpaged.unbind(1), torch.arange(2)[:, None], *step[1:], kv_layout="HND")
    assert_close(out, expected()[0])
