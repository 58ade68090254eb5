"""What flash-attn computes, for one request at a time in float64. It shares no code with kernelcat."""

import itertools
import math

import torch

from tests.support import DEVICE

HEADS, KV_HEADS, DIM = 4, 2, 32
FP8 = torch.float8_e4m3fn


def randn(*shape, dtype=torch.float16):
    return torch.randn(*shape).to(dtype).to(DEVICE)


def offsets(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)


def attend(
    request,
    q,
    k,
    v,
    *,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    attention_chunk=0,
    sinks=None,
    qv=None,
    q_descale=None,
    k_descale=None,
    v_descale=None,
):
    """The output `[queries, heads, Dv]` and the LSE `[heads, queries]`. `request` picks rows of scales and slopes."""
    group = q.shape[1] // k.shape[1]

    def by_head(rows, descale):
        rows = rows.cpu().double().transpose(0, 1)
        rows = rows if len(rows) == q.shape[1] else rows.repeat_interleave(group, 0)
        return rows if descale is None else rows * descale[request].cpu().repeat_interleave(group)[:, None, None]

    values = by_head(v, v_descale)
    scores, width = by_head(q, q_descale) @ by_head(k, k_descale).mT, q.shape[-1]
    if qv is not None:
        scores, width = scores + by_head(qv, q_descale) @ values.mT, width + qv.shape[-1]
    scores = scores * (width**-0.5 if softmax_scale is None else softmax_scale)
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)

    # The last query stands at the last key.
    key, own = torch.arange(len(k)), torch.arange(len(k) - len(q), len(k))[:, None]
    if alibi_slopes is not None:
        slopes = alibi_slopes if alibi_slopes.dim() == 1 else alibi_slopes[request]
        scores = scores - slopes.cpu()[:, None, None] * (key - own).abs()
    left, right = int(window_size[0]), 0 if causal else int(window_size[1])
    hidden = ((key < own - left) & (left >= 0)) | ((key > own + right) & (right >= 0))
    if attention_chunk:
        hidden |= key // attention_chunk != own // attention_chunk
    scores = scores.masked_fill(hidden, -math.inf)

    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = lse.logaddexp(sinks.cpu().double()[:, None])
    lse = lse.masked_fill(lse == -math.inf, math.inf)
    return ((scores - lse[..., None]).exp() @ values).transpose(0, 1), lse


def rotate(rows, cos, sin, positions, interleaved):
    """Each pair of features is a complex number, turned by its position's angle, and rounded to the rows' dtype."""
    half = cos.shape[1]
    real = slice(0, 2 * half, 2) if interleaved else slice(0, half)
    imaginary = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    result = rows.double()
    turn = torch.complex(cos.double(), sin.double())[list(positions), None]
    turned = torch.complex(result[..., real], result[..., imaginary]) * turn
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result.to(rows.dtype)


def assert_matches(out, lse, expected, fp8=False):
    """Within a few roundings, on outputs of about 1. With `fp8` queries, a softmax weight may be rounded by 2^-4."""
    tolerance = 4 * torch.finfo(out.dtype).eps
    torch.testing.assert_close(out.cpu().double(), expected[0], atol=2**-4 if fp8 else tolerance, rtol=tolerance)
    assert lse.dtype == torch.float32
    torch.testing.assert_close(lse.cpu().double(), expected[1], atol=tolerance, rtol=tolerance)


def options_for(name, requests):
    """The masks and score changes that all three functions take."""
    slopes = torch.linspace(0.02, 0.4, requests * HEADS, device=DEVICE).view(requests, HEADS)
    sinks = torch.linspace(-1, 3, HEADS, device=DEVICE)
    return {
        "plain": {},
        "causal": {"causal": True},
        "two-sided": {"window_size": (5, 3)},
        "only-left": {"window_size": (4, -1), "softmax_scale": 0.3},
        "only-right": {"window_size": (-1, 2), "alibi_slopes": slopes[0]},
        "causal-overrides-right": {"causal": True, "window_size": torch.tensor([6, 9])},
        "cap-then-alibi": {"softcap": 1.5, "alibi_slopes": slopes},
        "chunks": {"attention_chunk": 7},
        "causal-chunks-sinks": {"causal": True, "attention_chunk": 8, "window_size": (5, 0), "sinks": sinks},
    }[name]


OPTIONS = [
    "plain",
    "causal",
    "two-sided",
    "only-left",
    "only-right",
    "causal-overrides-right",
    "cap-then-alibi",
    "chunks",
    "causal-chunks-sinks",
]
