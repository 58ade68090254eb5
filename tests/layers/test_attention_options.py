"""Each option of the layers against the formula, over prefill, a mixed step and decode."""

import math

import pytest
import torch
import transformers

from kernelcat import use_backend
from kernelcat.layers import Attention, KVCache, PagedBatch, QKNorm, Rope, attention_layers
from tests.layers.serving import (
    DEVICE,
    DIM,
    HEADS,
    HIDDEN,
    LENGTHS,
    ON,
    assert_same,
    formula,
    latent,
    paged,
    prompts,
    randn,
    rope,
    serve,
    standard,
)

SLOPES = randn(HEADS, seed=3).abs()
BUCKETS = randn(HEADS, 8, seed=4)


def causal(bias):
    return lambda p, j: bias(p, j).double().masked_fill(j > p, -torch.inf)


def t5(p, j):
    """Of 8 buckets, 4 are exact, and the rest grow logarithmically up to a distance of 11."""
    distance = (p - j).clamp_min(0)
    far = 4 + (4 * (distance.clamp_min(4) / 4).log() / math.log(11 / 4)).long()
    return BUCKETS[:, distance.where(distance < 4, far.clamp_max(7))]


OPTIONS = {
    "multi_query": ({"kv_heads": 1}, {}),
    "multi_head": ({"kv_heads": HEADS}, {}),
    "q_scaling": ({"q_scaling": 0.25}, {"scale": 4 * DIM**-0.5}),
    "gate": ({"output_gate": True}, {"gate": True}),
    "window": ({"window_left": 3}, {"bias": lambda p, j: (j <= p) & (j >= p - 3)}),
    "chunks": ({"chunk_size": 5}, {"bias": lambda p, j: (j <= p) & (j // 5 == p // 5)}),
    "alibi": ({"alibi_slopes": SLOPES}, {"bias": causal(lambda p, j: SLOPES[:, None, None] * (j - p))}),
    "buckets": ({"relative_bias": BUCKETS, "relative_max_distance": 11}, {"bias": causal(t5)}),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_of_the_layer(name):
    layer, weights = standard(**OPTIONS[name][0])
    assert_same(serve(layer, prompts(), padding=2), formula(weights, prompts(), **OPTIONS[name][1]))


def test_a_full_mask_with_and_without_a_cache():
    layer, weights = standard(causal=False)
    want = formula(weights, prompts(), bias=lambda p, j: p + j >= 0)
    assert_same(serve(layer, prompts(), [LENGTHS]), want)
    assert_same(layer(prompts()[0]), want[0])


def test_a_custom_mask_and_a_bias_table_for_each_call():
    (layer, weights), table = standard(), randn(HEADS, 14, 14, seed=5)
    mask = (randn(14, 14, seed=6) > 0) | torch.eye(14, dtype=torch.bool, device=DEVICE)

    def call(hidden, step, cache):
        first = step.seq_lens - step.cu_seqlens_q.diff()
        rows = (first[:, None] + torch.arange(step.max_seqlen_q, device=DEVICE)).clamp_max(13)
        return layer(hidden, step, cache, custom_mask=mask[rows][:, None], relative_bias=table[:, rows].transpose(0, 1))

    want = formula(weights, prompts(), bias=causal(lambda p, j: table[:, p, j].masked_fill(~mask[p, j], -torch.inf)))
    assert_same(serve(layer, prompts(), call=call), want)


def test_a_cyclic_cache_keeps_the_window_and_the_sink_tokens():
    layer, weights = standard(window_left=2, sink_tokens=1)
    got = serve(layer, prompts(), cache={"cyclic": {"cache_capacity": 10, "sink_tokens": 1}})
    assert_same(got, formula(weights, prompts(), bias=lambda p, j: (j <= p) & ((j >= p - 2) | (j < 1))))


@pytest.mark.parametrize("make", [lambda: standard(rope=rope()), latent], ids=["standard", "latent"])
def test_each_path_of_a_draft_tree_is_a_request_of_its_own(make):
    layer, x = make()[0], prompts([9])[0]
    batch, cache = paged(layer, 1)
    layer(x[:5], batch.extend([0], [0], [5]), cache)
    tree = layer(x[5:], batch.verify([0], [5], 4, [-1, 0, 0, 2]), cache)
    for path in ([0, 1], [0, 2, 3]):
        assert_same(tree[path], layer(torch.cat([x[:5], x[5:][path]]))[5:])


@pytest.mark.parametrize("options", [{"sinks": SLOPES, "logit_cap": 1.0}, {"window_left": 3}], ids=["sinks", "window"])
def test_absorbed_and_expanded_latent_attention_agree(options):
    layer = latent(**options)[0]
    assert_same(serve(layer, prompts(), padding=2), [layer(x) for x in prompts()])


def test_a_quantised_cache_in_the_other_layout():
    (layer, weights), form = standard(), {"kv_layout": "HND", "k_scale": 0.25, "v_scale": 0.25}
    # Keys and values are multiples of 1/2, which int8 holds exactly at this scale.
    for name in ("k_proj.weight", "v_proj.weight"):
        weights[name] = (weights[name] * 3).round() / 2
    layer.load_weights(weights)
    inputs = [x.round() for x in prompts()]
    assert_same(serve(layer, inputs, cache={"dtype": torch.int8, **form}), formula(weights, inputs))


@pytest.mark.parametrize("make", [standard, latent], ids=["standard", "latent"])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float8_e4m3fn, 0.08), (torch.uint8, 0.25)], ids=["fp8", "nvfp4"])
def test_a_narrow_cache_costs_only_its_rounding(make, dtype, error):
    layer = make()[0]
    scales = {"k_scale": 0.25} | ({"v_scale": 4.0} if make is standard else {})
    got, want = (torch.cat(serve(layer, prompts(), cache=c)).float() for c in ({"dtype": dtype, **scales}, None))
    assert 1e-3 < (got - want).norm() / want.norm() < error


@pytest.mark.parametrize("make", [lambda: standard(rope=rope(), qk_norm=QKNorm()), latent], ids=["standard", "latent"])
def test_a_step_without_tokens(make):
    layer = make()[0]
    batch, cache = paged(layer)
    assert layer(randn(0, HIDDEN), batch.extend([], [], []), cache).shape == (0, HIDDEN)
    assert layer(randn(0, HIDDEN)).shape == (0, HIDDEN)


def test_casting_a_layer_leaves_its_tables_precise():
    table, slopes = rope().table, torch.rand(HEADS, device=DEVICE)
    layer = Attention(HIDDEN, HEADS, head_dim=DIM, rope=Rope(table), alibi_slopes=slopes).to(DEVICE, torch.bfloat16)
    assert torch.equal(layer.rope.table, table) and torch.equal(layer.alibi_slopes, slopes)
    assert layer.qkv_proj.weight.dtype == layer.new_cache(1, 1).k.dtype == torch.bfloat16


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["LlamaConfig", "DeepseekV3Config"])
def test_layers_of_real_sizes_match_the_references(model):
    config = getattr(transformers, model)(**{"num_key_value_heads": 8} if model == "LlamaConfig" else {})
    layer = attention_layers(config, [0], length=1024, device=DEVICE, dtype=torch.bfloat16)[0]
    batch = PagedBatch(torch.arange(3072, device=DEVICE).view(3, -1), 16, 3, 1024)
    caches, done = [layer.new_cache(192, 16) for _ in range(2)], torch.zeros(3, dtype=torch.int64)
    for counts in torch.tensor([[500, 3, 200], [1, 300, 130], [1, 1, 1]]):
        step, hidden = batch.extend([0, 1, 2], done, counts), 3 * randn(int(counts.sum()), layer.hidden_size).bfloat16()
        with use_backend("reference"):
            want = layer(hidden, step, caches[0]).float()
        got, done = layer(hidden, step, caches[1]).float(), done + counts
        assert ((got - want).norm(dim=1) / want.norm(dim=1)).max() < 0.03


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_kv_heads": 3}, "num_kv_heads: expected a divisor"),
        ({"num_heads": 5}, "head_dim: expected a size"),
        ({"head_dim": 0}, "head_dim: expected a positive integer"),
        ({"q_scaling": 0}, "q_scaling"),
        ({"qk_norm": True}, "qk_norm: expected a QKNorm"),
        ({"rope": torch.ones(8, DIM)}, "rope: expected a Rope"),
        ({"parallel": "tp"}, "parallel: expected a Scheme"),
        ({"custom_mask": torch.ones(HEADS, HEADS).bool()}, "custom_mask: expected shape"),
        ({"sliding_window": 4}, "unknown option 'sliding_window'"),
        ({"alibi_slopes": torch.ones(HEADS + 1)}, "alibi_slopes: expected all 8 heads"),
    ],
)
def test_a_layer_that_makes_no_sense_is_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Attention(**{"hidden_size": HIDDEN, "num_heads": HEADS, **arguments}, **ON)


INTS = torch.zeros(3, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hidden": randn(1, 3, HIDDEN)}, "hidden: expected shape"),
        ({"hidden": randn(2, HIDDEN)}, "the step's 3 tokens"),
        ({"cache": None}, "step and cache"),
        ({"cache": tuple(randn(2, 4, 4, 2, DIM))}, "cache: expected a KVCache"),
        ({"cache": KVCache(*randn(2, 4, 8, 2, DIM))}, "the step's pages of 4 tokens"),
        ({"cu_seqlens": INTS, "max_seqlen": 1}, "step and cache"),
        ({"positions": INTS}, "no RoPE"),
        ({"position_deltas": INTS}, "no RoPE"),
        ({"adapters": INTS}, "reserve_adapters"),
        ({"token_counts": [3]}, "does not divide its tokens"),
        ({"dropout": 0.1}, "unknown option 'dropout'"),
    ],
)
def test_a_call_that_makes_no_sense_writes_nothing(arguments, message):
    layer = standard()[0]
    batch, cache = paged(layer)
    call = {"hidden": randn(3, HIDDEN), "step": batch.decode([0, 1, 2], [0, 0, 0]), "cache": cache}
    with pytest.raises((ValueError, TypeError), match=message):
        layer(**call | arguments)
    assert cache.k.isnan().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cu_seqlens": [0, 1, 3]}, "cu_seqlens: expected a Tensor or None, got list"),
        ({"cu_seqlens": INTS.float()}, "cu_seqlens: expected int32 or int64"),
        ({"cu_seqlens": INTS[None]}, r"cu_seqlens: expected .* got torch.int32 \[1, 3\]"),
        ({"cu_seqlens": INTS[:0]}, r"cu_seqlens: expected .* got torch.int32 \[0\]"),
        ({"cu_seqlens": INTS.to("meta")}, "cu_seqlens: expected .* on meta"),
        ({"positions": [0, 1, 2]}, "positions: expected a Tensor or None, got list"),
    ],
)
def test_a_packing_that_makes_no_sense_is_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        standard()[0](randn(3, HIDDEN), **{"cu_seqlens": INTS, "max_seqlen": 2} | arguments)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint8])
def test_quantised_output_for_the_plain_projection_is_refused_before_anything_is_written(dtype):
    layer = standard()[0]
    batch, cache = paged(layer)
    layer.quantize_output(dtype)
    with pytest.raises(TypeError, match=f"o_proj: expected a module that takes {dtype}"):
        layer(randn(1, HIDDEN), batch.decode([0], [0]), cache)
    assert cache.k.isnan().all()


def test_a_hook_on_the_plain_projection_may_take_quantised_output():
    layer, x = standard()[0], randn(3, HIDDEN)
    want = layer(x)
    layer.quantize_output(torch.float8_e4m3fn)
    layer.o_proj.register_forward_pre_hook(lambda _, inputs: inputs[0].to(x.dtype))
    assert (layer(x) - want).norm() < 2**-4 * want.norm()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"window_left": 5}, "at least 9"), ({"window_left": 20, "chunk_size": 6}, "at least 9"), ({}, "is cyclic")],
)
def test_a_step_too_long_for_a_cyclic_cache_overwrites_nothing(options, message):
    layer = standard(**options)[0]
    batch, cache = paged(layer, cyclic={"cache_capacity": 8})
    with pytest.raises(ValueError, match=message):
        layer(randn(4, HIDDEN), batch.extend([0], [20], [4]), cache)
    assert cache.k.isnan().all()
    if options:
        layer(randn(3, HIDDEN), batch.extend([0], [0], [3]), cache)


def test_a_cache_in_an_unknown_layout_is_refused():
    with pytest.raises(ValueError, match="kv_layout"):
        standard()[0].new_cache(2, 4, kv_layout="hnd")
