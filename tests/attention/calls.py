"""Small attention calls written out by hand, whose answers can be worked out on paper."""

import itertools

import torch

from tests.support import DEVICE, ints

DIM = 64
BF16 = torch.bfloat16


def offsets(lengths):
    return ints(itertools.accumulate(lengths, initial=0))


def rows(levels, heads=1, dim=DIM, dtype=BF16):
    """`[len(levels), heads, dim]`, with every element of a row at its level."""
    levels = torch.as_tensor(levels, dtype=torch.float32, device=DEVICE)
    return levels[:, None, None].repeat(1, heads, dim).to(dtype)


def nan(*shape, dtype=BF16):
    return torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)


def decode_call(values, lengths=None, **overrides):
    """With q and K left at 0 all scores tie, so a request's output is the mean of its `values`."""
    v = values if isinstance(values, torch.Tensor) else rows(values)
    lengths = [len(v)] if lengths is None else lengths
    q = overrides.get("q", rows([0] * len(lengths), v.shape[1]))
    batch, heads, dim = q.shape
    splits = overrides.get("max_kv_splits", 1)
    return {
        "q": q,
        "k_buffer": overrides["k_buffer"] if "k_buffer" in overrides else rows([0] * len(v), v.shape[1], dim, v.dtype),
        "v_buffer": v,
        "o": nan(batch, heads, v.shape[2], dtype=q.dtype),
        "kv_indptr": offsets(lengths),
        "kv_indices": ints(range(sum(lengths))),
        "attn_logits": nan(batch, heads, splits, v.shape[2], dtype=torch.float32),
        "attn_lse": torch.full((batch, heads, splits), -torch.inf, device=DEVICE),
        "num_kv_splits": ints([splits] * batch),
        "max_kv_splits": splits,
        "sm_scale": dim**-0.5,
        "k_scale": 1.0,
        "v_scale": 1.0,
    } | overrides


def extend_call(cached, new, kv_dtype=BF16, dim=DIM, **overrides):
    """One causal request with q and K at 0, and the given levels of cached and new values."""
    return {
        "q_extend": rows([0] * len(new), dim=dim),
        "k_extend": rows([0] * len(new), dim=dim),
        "v_extend": rows(new, dim=dim),
        "o_extend": nan(len(new), 1, dim),
        "k_buffer": rows([0] * len(cached), dim=dim, dtype=kv_dtype),
        "v_buffer": rows(cached, dim=dim, dtype=kv_dtype),
        "qo_indptr": offsets([len(new)]),
        "kv_indptr": offsets([len(cached)]),
        "kv_indices": ints(range(len(cached))),
        "custom_mask": None,
        "is_causal": True,
        "mask_indptr": None,
        "max_len_extend": len(new),
        "k_scale": 1.0,
        "v_scale": 1.0,
        "lse_extend": nan(len(new), 1, dtype=torch.float32),
    } | overrides


def assert_levels(tensor, levels, slack=0.0):
    """Every element of row `i` is `levels[i]`, to the tensor's precision."""
    want = torch.as_tensor(levels, dtype=torch.float32, device=tensor.device)
    want = want.reshape(*want.shape, *[1] * (tensor.dim() - want.dim())).expand(tensor.shape)
    torch.testing.assert_close(tensor.float(), want, rtol=5e-3 if tensor.itemsize == 2 else 1e-4, atol=1e-6 + slack)
