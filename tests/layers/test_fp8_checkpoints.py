"""fp8 checkpoints in their usual spellings: the weights' scales, and those of the KV cache."""

import pytest
import torch
import transformers
from torch import nn

from kernelcat.layers import attention_layers
from tests.layers.serving import DEVICE, HIDDEN, KV_HEADS, PAGE, assert_same, latent, prompts, randn, serve, standard
from tests.layers.test_mamba2 import RankOfTwo

E4M3 = torch.float8_e4m3fn


def quantised(weights, block, name="weight_scale_inv"):
    """The checkpoint in fp8 with a scale for each block, and the weights that it stands for."""
    stored, meant = dict(weights), dict(weights)
    for key, weight in weights.items():
        if weight.dim() == 2:
            sizes = [size or length for size, length in zip(block, weight.shape, strict=True)]
            grid = [-(-length // size) for length, size in zip(weight.shape, sizes, strict=True)]
            scale = (randn(*grid).float().abs() + 1) / 256
            spread = scale.repeat_interleave(sizes[0], 0).repeat_interleave(sizes[1], 1)
            spread = spread[: weight.shape[0], : weight.shape[1]]
            stored[key] = (weight / spread).to(E4M3)
            stored[key.replace("weight", name)] = scale if any(block) else scale.reshape(())
            meant[key] = stored[key].float() * spread
    return stored, meant


@pytest.mark.parametrize("make", [standard, latent])
@pytest.mark.parametrize(
    ("block", "name"), [((32, 32), "weight_scale_inv"), ((1, None), "weight_scale"), ((None, None), "weight_scale")]
)
def test_matrices_are_dequantised(make, block, name):
    (layer, weights), (plain, _) = make(), make()
    stored, meant = quantised(weights, block, name)
    unneeded = dict.fromkeys(("o_proj.input_scale", "o_proj.activation_scale"), torch.tensor(0.1))
    layer.load_weights(stored | unneeded | dict.fromkeys(("k_zero_point", "o_proj.weight_zero_point"), torch.zeros(1)))
    plain.load_weights(meant)
    torch.testing.assert_close(layer.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_mxfp8s_scales_are_exponents():
    layer, weights = standard()
    exponents = torch.tensor([127, 124] * 4, dtype=torch.uint8).repeat(HIDDEN, 1)
    stored = {"o_proj.weight": torch.full((HIDDEN, 256), 3.0).to(E4M3), "o_proj.weight_scale_inv": exponents}
    layer.load_weights(weights | stored)
    assert layer.o_proj.weight[0].tolist() == ([3.0] * 32 + [0.375] * 32) * 4


def test_a_block_size_that_the_config_states_decides():
    config = transformers.LlamaConfig(hidden_size=48, num_attention_heads=2, num_hidden_layers=1)
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [24, 24]}
    layer = attention_layers(config, device=DEVICE)[0]
    stored, meant = quantised({f"{name}_proj.weight": randn(48, 48, scale=0.1) for name in "qkvo"}, (24, 24))
    layer.load_weights(stored)
    assert torch.equal(layer.o_proj.weight, meant["o_proj.weight"])


def test_replaced_projections_are_left_alone_while_kv_b_proj_and_the_kv_scale_load():
    layer, weights = latent()
    stored, meant = quantised(weights, (32, 32))
    layer.qkv_proj = layer.q_b_proj = layer.o_proj = nn.Identity()
    layer.load_weights(stored | {"k_proj.k_scale": torch.tensor(0.02), "v_proj.v_scale": torch.tensor(0.5)})
    assert torch.equal(layer.kv_b_weight.flatten(0, 1), meant["kv_b_proj.weight"].to(layer.kv_b_weight.dtype))
    cache = layer.new_cache(2, PAGE, E4M3)
    assert cache.k_scale.item() == pytest.approx(0.02) and cache.v_scale is None


@pytest.mark.parametrize(
    "names", [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale"), ("kv_scale", "kv_scale")]
)
def test_an_fp8_cache_takes_the_checkpoints_scales_even_if_it_is_older(names):
    layer, weights = standard(value_scale=0.5)
    scales = {name: torch.full((KV_HEADS, 1, 1), 0.01 + 0.003 * index) for index, name in enumerate(names)}
    given = {"k_scale": scales[names[0]].flatten().to(DEVICE), "v_scale": scales[names[1]].flatten().to(DEVICE)}
    want, unquantised = serve(layer, prompts(), cache={"dtype": E4M3, **given}), serve(layer, prompts())

    def load_then_call(*arguments):
        layer.load_weights(weights | scales)
        return layer(*arguments)

    assert torch.equal(torch.cat(serve(layer, prompts(), call=load_then_call, cache={"dtype": E4M3})), torch.cat(want))
    assert_same(serve(layer, prompts()), unquantised)
    assert (torch.cat(want) - torch.cat(unquantised)).norm() < 0.1 * torch.cat(unquantised).norm()
    assert layer.new_cache(2, PAGE, E4M3, k_scale=3.0).k_scale == 3.0


def test_a_rank_takes_its_heads_of_the_scales_that_new_cache_is_given():
    scales = torch.tensor([[0.01, 0.03], [0.05, 0.02]], device=DEVICE)
    form = {"dtype": E4M3, "k_scale": scales[0], "v_scale": scales[1]}
    cache = standard(parallel=RankOfTwo(1))[0].new_cache(2, PAGE, **form)
    assert torch.equal(torch.stack([cache.k_scale, cache.v_scale]), scales[:, 1:])


def test_the_kv_scales_of_a_fused_projection():
    layer, weights = standard()
    fused = torch.cat([weights.pop(f"{name}_proj.weight") for name in "qkv"])
    scales = {f"qkv_proj.{name}_scale": torch.tensor(scale) for name, scale in zip("qkv", (1.0, 0.5, 2.0), strict=True)}
    layer.load_weights(weights | scales | {"qkv_proj.weight": fused})
    assert (layer.k_scale.item(), layer.v_scale.item()) == (0.5, 2.0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"o_proj.weight_scale_inv": torch.ones(3)}, "for each row or for each block"),
        ({"k_zero_point": torch.ones(1)}, "no place for k_zero_point"),
        ({"o_proj.weight_scale_inv": torch.ones(5, 8)}, "for each row or for each block"),
        ({"o_proj.weight_scale": torch.ones(())}, "an fp8 matrix and its scale"),
        ({"o_proj.weight": torch.zeros(HIDDEN, 256)}, "no place for o_proj.weight_scale_inv"),
        ({"k_scale": torch.zeros(())}, "a positive number"),
        ({"k_scale": torch.ones(3)}, "one for each of 2 KV heads"),
        ({"k_scale": torch.ones(()), "kv_scale": torch.ones(())}, "only one of"),
    ],
)
def test_scales_that_do_not_fit_change_nothing(change, message):
    layer, weights = standard()
    with pytest.raises(ValueError, match=message):
        layer.load_weights({"v_scale": torch.ones(())} | quantised(weights, (32, 32))[0] | change)
    assert torch.equal(layer.o_proj.weight, weights["o_proj.weight"]) and layer.v_scale is None
