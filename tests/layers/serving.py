"""A tiny engine for one layer, random checkpoints, and the layer's formula in float64."""

import torch

from kernelcat import get_kernel
from kernelcat.layers import Attention, LatentAttention, PagedBatch, Rope
from tests.support import DEVICE

DTYPE = torch.float16 if DEVICE == "cuda" else torch.float32
ON = {"device": DEVICE, "dtype": DTYPE}
HIDDEN, HEADS, KV_HEADS, DIM, PAGE = 48, 8, 2, 32, 4
LATENT = {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}

# Each request's new tokens in each step: a prefill, a mixed step behind prefixes, and two decode steps.
SCHEDULE = [[7, 0, 1], [5, 6, 0], [1, 1, 1], [1, 1, 1]]
LENGTHS = [14, 8, 3]


def randn(*shape, seed=0, scale=1.0):
    """The same values on every rank, which `DTYPE` holds exactly."""
    values = torch.randn(*shape, generator=torch.Generator().manual_seed(seed)) * scale
    return values.to(**ON)


def prompts(lengths=LENGTHS, seed=0):
    return list(randn(sum(lengths), HIDDEN, seed=seed).split(lengths))


def assert_same(got, want):
    got, want = (torch.cat(x) if isinstance(x, list) else x for x in (got, want))
    tolerance = (1e-2 if DEVICE == "cuda" else 2e-5) * float(want.abs().max()) if want.numel() else 0
    torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=tolerance)


def rope(dim=DIM, **arguments):
    config = {"head_dim": dim, "max_position_embeddings": 64, "rope_theta": 100.0}
    return Rope(get_kernel("attention.build_rope_table")(config, device=DEVICE), **arguments)


def checkpoint(shapes, biased=(), vectors=None):
    """Weights for linear layers of `shapes`, and further `vectors` of the given sizes."""
    weights = {f"{name}.weight": (shape, shape[1] ** -0.5) for name, shape in shapes.items()}
    weights |= {f"{name}.bias": (shapes[name][:1], 0.5) for name in biased}
    weights |= {name: ((size,), 1.0) for name, size in (vectors or {}).items()}
    return {name: randn(*shape, seed=i, scale=scale) for i, (name, (shape, scale)) in enumerate(weights.items(), 1)}


def standard(kv_heads=KV_HEADS, biased=False, **arguments):
    """A loaded `Attention` and its checkpoint."""
    q_rows = HEADS * DIM * (2 if arguments.get("output_gate") else 1)
    shapes = {"q_proj": (q_rows, HIDDEN), "o_proj": (HIDDEN, HEADS * DIM)}
    shapes |= dict.fromkeys(("k_proj", "v_proj"), (kv_heads * DIM, HIDDEN))
    vectors = {"sinks": HEADS} if arguments.get("sinks") is True else {}
    vectors |= {"q_norm.weight": DIM, "k_norm.weight": DIM} if "qk_norm" in arguments else {}
    weights = checkpoint(shapes, shapes if biased else (), vectors)
    layer = Attention(HIDDEN, HEADS, kv_heads, DIM, qkv_bias=biased, out_bias=biased, **ON, **arguments)
    layer.load_weights(weights)
    return layer, weights


def latent(**arguments):
    """A loaded `LatentAttention` and its checkpoint."""
    rank, plain, rotary, v_dim = LATENT.values()
    shapes = {
        "q_a_proj": (24, HIDDEN),
        "kv_a_proj_with_mqa": (rank + rotary, HIDDEN),
        "o_proj": (HIDDEN, HEADS * v_dim),
    }
    inner = {"q_b_proj": (HEADS * (plain + rotary), 24), "kv_b_proj": (HEADS * (plain + v_dim), rank)}
    weights = checkpoint(shapes | inner, shapes, {"q_a_layernorm.weight": 24, "kv_a_layernorm.weight": rank})
    layer = LatentAttention(HIDDEN, HEADS, q_lora_rank=24, **LATENT, rope=rope(rotary), bias=True, **ON, **arguments)
    layer.load_weights(weights)
    return layer, weights


def adapter(weights, names, rank, seed):
    """A LoRA adapter of the projections `names`."""
    tensors = {}
    for i, name in enumerate(names):
        rows, columns = weights[f"{name}.weight"].shape
        tensors[f"{name}.lora_A.weight"] = randn(rank, columns, seed=seed + 2 * i, scale=columns**-0.5)
        tensors[f"{name}.lora_B.weight"] = randn(rows, rank, seed=seed + 2 * i + 1, scale=0.3)
    return tensors


def paged(layer, requests=3, dtype=None, cyclic=None, **form):
    """A batch over shuffled pages, and a cache full of NaN."""
    pages = torch.randperm(requests * 8, generator=torch.Generator().manual_seed(0))
    table = (pages[:, None] * PAGE + torch.arange(PAGE)).view(requests, -1).to(DEVICE, torch.int32)
    cache = layer.new_cache(len(pages), PAGE, dtype, **form)
    for tensor in (cache.k, cache.v, cache.k_block_scales, cache.v_block_scales):
        if tensor is not None:
            tensor.view(torch.uint8).fill_(255)
    return PagedBatch(table, PAGE, requests + 2, 64, **cyclic or {}), cache


def serve(layer, inputs, schedule=SCHEDULE, *, call=None, padding=0, by_token=None, cache=None, **arguments):
    """Each request's outputs.

    `by_token` maps keywords to a tensor for each request, whose last axis counts its tokens. `cache` holds the
    arguments of `paged`, and `call` stands in for the layer's own call.
    """
    batch, cache = paged(layer, len(inputs), **cache or {})
    rows, done, outputs = list(range(len(inputs))), [0] * len(inputs), [[] for _ in inputs]
    for counts in schedule:
        if set(counts) == {1}:
            step = batch.decode(rows, done, pad_requests=len(rows) + padding)
        else:
            padded = {"pad_requests": len(rows) + padding, "pad_tokens": sum(counts) + padding} if padding else {}
            step = batch.extend(rows, done, counts, **padded)
        spans = [slice(start, start + count) for start, count in zip(done, counts, strict=True)]
        hidden = torch.cat(
            [*(x[span] for x, span in zip(inputs, spans, strict=True)), inputs[0].new_ones(padding, layer.hidden_size)]
        )
        for name, values in (by_token or {}).items():
            arguments[name] = torch.cat([x[..., span] for x, span in zip(values, spans, strict=True)], -1)
        out = (call or layer)(hidden, step, cache, **arguments)
        assert out.isfinite().all()
        for parts, part in zip(outputs, out[: sum(counts)].split(counts), strict=True):
            parts.append(part)
        done = [span.stop for span in spans]
    return [torch.cat(parts) for parts in outputs]


def heads_output(weights, x, *, bias=None, scale=DIM**-0.5, gate=False):
    """Attention without RoPE over one request, before `o_proj`. `bias(p, j)` is added to the scores, or is a mask."""

    def project(name):
        return (x.double() @ weights[f"{name}.weight"].double().T).unflatten(1, (-1, DIM))

    q, k, v = project("q_proj"), project("k_proj"), project("v_proj")
    q, gates = (q[:, 0::2], q[:, 1::2].sigmoid()) if gate else (q, 1)
    k, v = (each.repeat_interleave(HEADS // each.shape[1], 1) for each in (k, v))
    place = torch.arange(len(x), device=DEVICE)
    added = (bias or (lambda p, j: j <= p))(place[:, None], place)
    scores = torch.einsum("phd,jhd->hpj", q, k) * scale
    scores = scores.masked_fill(~added, -torch.inf) if added.dtype == torch.bool else scores + added
    return (torch.einsum("hpj,jhd->phd", scores.softmax(-1), v) * gates).flatten(1)


def formula(weights, inputs, **arguments):
    return [heads_output(weights, x, **arguments) @ weights["o_proj.weight"].double().T for x in inputs]
