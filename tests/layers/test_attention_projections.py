"""Loading weights, replacing projections, quantised output and LoRA."""

import pytest
import torch
from torch import nn

from kernelcat.ops.paged.quantised import decode
from tests.layers.serving import (
    DIM,
    DTYPE,
    HEADS,
    adapter,
    assert_same,
    formula,
    heads_output,
    latent,
    prompts,
    randn,
    serve,
    standard,
)

STANDARD = ["q_proj", "k_proj", "v_proj", "o_proj"]


class Int8Linear(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.scale = weight.abs().max() / 127
        self.codes = (weight / self.scale).round().to(torch.int8)

    def forward(self, x):
        return x @ (self.codes * self.scale).T


class Dequantise(nn.Module):
    """An output projection that is the identity."""

    def __init__(self, dtype, scale):
        super().__init__()
        self.dtype, self.scale = dtype, scale

    def forward(self, stored, block_scales=None):
        assert stored.dtype == self.dtype
        return decode(stored, torch.float32, self.scale, block_scales)


def test_both_projections_can_be_replaced():
    layer, weights = standard()
    layer.qkv_proj, layer.o_proj = Int8Linear(layer.qkv_proj.weight), Int8Linear(layer.o_proj.weight)
    rounded = [module.codes * module.scale for module in (layer.qkv_proj, layer.o_proj)]
    parts = [*rounded[0].split([len(weights[f"{name}.weight"]) for name in STANDARD[:3]]), rounded[1]]
    want = formula({f"{name}.weight": part for name, part in zip(STANDARD, parts, strict=True)}, prompts())
    assert_same(serve(layer, prompts()), want)
    with pytest.raises(ValueError, match="no place for k_proj"):
        layer.load_weights(weights)


@pytest.mark.parametrize("gate", [False, True], ids=["fused", "gated"])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint8], ids=["fp8", "nvfp4"])
def test_the_output_is_rounded_once_and_after_the_gate(dtype, gate):
    layer, weights = standard(output_gate=gate)
    layer.o_proj = Dequantise(dtype, 1 / 64)
    layer.quantize_output(dtype, 1 / 64)
    got, want = torch.cat(serve(layer, prompts())), torch.cat([heads_output(weights, x, gate=gate) for x in prompts()])
    # Half a step of the format: 1/16 of an e4m3 value, or 1/6 of an NVFP4 block's largest, whose scale is e4m3.
    size = (
        want.abs() / 16
        if dtype != torch.uint8
        else want.abs().unflatten(1, (-1, 16)).amax(2).repeat_interleave(16, 1) / 6 * 17 / 16
    )
    assert ((got - want).abs() <= size + 1e-4 + 8 * torch.finfo(DTYPE).eps).all()


def test_latent_attention_quantises_its_output():
    layer = latent()[0]
    layer.o_proj = nn.Identity()
    want = torch.cat(serve(layer, prompts()))
    layer.o_proj = Dequantise(torch.float8_e4m3fn, 0.5)
    layer.quantize_output(torch.float8_e4m3fn, torch.tensor(0.5))
    assert torch.equal(torch.cat(serve(layer, prompts())), (want.float() * 2).to(torch.float8_e4m3fn).float() / 2)


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda: standard(output_gate=True), STANDARD),
        (latent, ["q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "o_proj"]),
    ],
    ids=["standard", "latent"],
)
def test_each_request_gets_its_own_adapter(make, names):
    layer, weights = make()
    adapters = {2: adapter(weights, names, 4, seed=50), -1: {}, 0: adapter(weights, names[1::2], 3, seed=60)}
    layer.reserve_adapters(slots=3, rank=4)
    layer.load_adapter(0, adapters[2], scaling=9.0)
    for slot in (0, 2):
        layer.load_adapter(slot, {f"x.{name}": tensor for name, tensor in adapters[slot].items()}, "x", scaling=0.5)
    got = serve(layer, prompts(), adapters=[*adapters, 1], padding=1)

    for out, x, tensors in zip(got, prompts(), adapters.values(), strict=True):
        merged = dict(weights)
        for name in names:
            if (down := tensors.get(f"{name}.lora_A.weight")) is not None:
                merged[f"{name}.weight"] = weights[f"{name}.weight"] + 0.5 * tensors[f"{name}.lora_B.weight"] @ down
        layer.load_weights(merged)
        assert_same(out, layer(x))


def test_adapters_that_do_not_fit_are_refused():
    layer, weights = latent()
    layer.reserve_adapters(2, 4)
    good = adapter(weights, ["o_proj"], 4, 0)
    for slot, tensors, prefix, message in [
        (2, good, "", "slot: expected one of the 2"),
        (0, good, "typo", "no name starts with"),
        (0, adapter(weights, ["o_proj"], 5, 0), "", "a rank of at most 4"),
        (0, adapter(weights, ["kv_b_proj"], 4, 0), "", "no place for kv_b_proj"),
        (0, {"o_proj.lora_A.weight": good["o_proj.lora_A.weight"]}, "", "lora_B.weight' is missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer.load_adapter(slot, tensors, prefix, scaling=1.0)
    with pytest.raises(ValueError, match="adapters: expected slots from -1 to 1"):
        layer(prompts()[0], adapters=[2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v_proj.weight": None}, "'v_proj.weight' is missing"),
        ({"q_proj.bias": randn(HEADS * DIM)}, "no place for q_proj.bias"),
        ({"sinks": randn(HEADS)}, "no place for sinks"),
        ({"v_proj.weight": randn(HEADS * DIM, 48)}, r"expected shape \[64, 48\]"),
        ({"v_proj.weight": randn(64, 48).to(torch.float8_e4m3fn)}, "unquantised"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(change, message):
    layer, weights = standard()
    other = {
        name: tensor for name, tensor in ({n: -w for n, w in weights.items()} | change).items() if tensor is not None
    }
    with pytest.raises(ValueError, match=message):
        layer.load_weights(other)
    assert torch.equal(layer.o_proj.weight, weights["o_proj.weight"])
