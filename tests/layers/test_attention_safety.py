"""Uses of a layer that could be wrong in silence: they give the right output, or raise."""

import math

import pytest
import torch

from kernelcat import get_kernel
from kernelcat.layers import Attention, KVCache, Rope
from tests.layers.serving import (
    DEVICE,
    DIM,
    DTYPE,
    HEADS,
    HIDDEN,
    KV_HEADS,
    LENGTHS,
    ON,
    adapter,
    assert_same,
    formula,
    latent,
    paged,
    prompts,
    rope,
    serve,
    standard,
)


def test_an_int8_cache_needs_its_scales():
    layer, _ = standard()
    with pytest.raises(ValueError, match="k_scale: expected a scale for an int8 cache"):
        layer.new_cache(2, 16, torch.int8)
    pages = layer.new_cache(2, 16, torch.int8, k_scale=0.1, v_scale=0.1)
    with pytest.raises(ValueError, match="v_scale: expected a scale for an int8 cache"):
        KVCache(pages.k, pages.v, k_scale=0.1)


@pytest.mark.parametrize("table_device", ["meta", "cpu"])
def test_what_no_checkpoint_holds_survives_the_meta_device(table_device):
    slopes = torch.linspace(0.1, 0.8, HEADS)
    usual, weights = standard(rope=rope(), alibi_slopes=slopes, sinks=True)
    table = get_kernel("attention.build_rope_table")(
        {"head_dim": DIM, "rope_theta": 100}, length=64, device=table_device
    )
    layer = Attention(HIDDEN, HEADS, KV_HEADS, DIM, rope=Rope(table), alibi_slopes=slopes, sinks=True, device="meta")
    layer.reserve_adapters(2, 4)
    with pytest.raises(ValueError, match="call to_empty first"):
        layer.load_weights(weights)
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    try:
        layer.to(DTYPE).to_empty(device=DEVICE).to_empty(device=DEVICE)
    finally:
        torch.use_deterministic_algorithms(False)
    layer.load_weights(weights)
    assert_same(serve(layer, prompts(), adapters=[0, 1, -1]), serve(usual, prompts()))


def test_a_table_that_never_had_values_is_refused():
    with pytest.raises(ValueError, match="table: it was made on the meta device"):
        Rope(torch.empty(4, DIM, device="meta")).to_empty(device=DEVICE)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["v_proj.lora_A", "v_proj.lora_B", "o_proj.lora_B"])
def test_a_broken_adapter_reaches_only_its_own_requests(name, value):
    layer, weights = standard()
    layer.reserve_adapters(2, 4)
    tensors = adapter(weights, ["v_proj", "o_proj"], 4, seed=0)
    layer.load_adapter(0, tensors, scaling=1.0)
    batch, cache = paged(layer)
    hidden, step = torch.cat(prompts()), batch.extend([0, 1, 2], [0, 0, 0], LENGTHS)
    before = layer(hidden, step, cache, adapters=[-1, 1, 0]).split(LENGTHS)
    tensors[f"{name}.weight"][1, 2] = value
    layer.load_adapter(1, tensors, scaling=1.0)
    after = layer(hidden, step, cache, adapters=[-1, 1, 0]).split(LENGTHS)
    assert_same([after[0], after[2]], [before[0], before[2]])
    assert not after[1].isfinite().all(1).any()
    layer.load_adapter(1, {}, scaling=1.0)
    assert_same(layer(hidden, step, cache, adapters=[-1, 1, 0]), torch.cat(before))


def test_a_slot_that_does_not_exist_gives_nan_where_the_host_cannot_check_it():
    layer, _ = standard()
    layer.reserve_adapters(2, 4)
    added = layer._adapters["o_proj"](torch.ones(4, HEADS * DIM, **ON), torch.tensor([-2, -1, 1, 2], device=DEVICE))
    assert added.isnan().all(1).tolist() == added.isnan().any(1).tolist() == [True, False, False, True]


@pytest.mark.parametrize("make", [lambda: standard(rope=rope()), latent], ids=["standard", "latent"])
@pytest.mark.filterwarnings("ignore::kernelcat.FallbackWarning")
def test_an_fp32_layer_with_its_own_cache_runs_under_autocast(make):
    layer, inputs = make()[0].float(), [x.float() for x in prompts()]
    want = torch.cat(serve(layer, inputs))
    with torch.autocast(DEVICE, torch.bfloat16):
        cached, alone = torch.cat(serve(layer, inputs)), torch.cat([layer(x) for x in inputs])
    for got in (cached, alone):
        assert got.dtype == torch.bfloat16
        torch.testing.assert_close(got.float(), want, rtol=0, atol=0.03 * want.abs().max().item())


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_raises_and_forward_works(compiled):
    (layer, weights), hidden = standard(), prompts()[0].requires_grad_()
    out = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(hidden)
    assert_same(out.detach(), formula(weights, [hidden.detach()])[0])
    with pytest.raises(RuntimeError, match="computes no gradients"):
        (hidden + out).sum().backward()


def test_backward_to_a_projection_raises_too():
    layer, _ = standard()
    layer.o_proj.requires_grad_()
    with pytest.raises(RuntimeError, match="computes no gradients"):
        layer(prompts()[0]).sum().backward()


def test_a_bias_is_not_dropped_for_a_replaced_projection():
    layer, weights = standard(biased=True)
    layer.o_proj = torch.nn.Linear(HEADS * DIM, HIDDEN, bias=False)
    with pytest.raises(ValueError, match=r"o_proj: expected an nn\.Linear with a bias"):
        layer.load_weights(weights)


def test_a_window_to_the_right():
    layer, weights = standard(causal=False, window_left=3, window_right=2)
    want = formula(weights, prompts(), bias=lambda p, j: (j >= p - 3) & (j <= p + 2))
    assert_same(serve(layer, prompts(), [LENGTHS]), want)
    assert_same([layer(x) for x in prompts()], want)


@pytest.mark.parametrize("make", [standard, latent])
def test_key_bounds_behind_a_cached_prefix(make):
    layer, _ = make()

    def call(hidden, step, cache):
        return layer(hidden, step, cache, key_bounds=torch.stack([step.positions - 2, step.positions + 1], 1))

    assert_same(serve(layer, prompts(), call=call), serve(layer, prompts(), window_left=2))
