"""The Gated DeltaNet and KDA layers, against transformers' own modules."""

import pytest
import torch
from transformers import AutoConfig
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextForgetGate

from kernelcat.layers import GatedDeltaNet, attention_layers
from tests.layers.oracle import SMALL, check_mixers, loaded, observe, random_model
from tests.layers.serving import DTYPE, ON, assert_same, randn
from tests.layers.test_indexed import EXPERTS, GLM5_NEXT, LATENT, QWEN4
from tests.layers.test_mamba2 import RankOfTwo
from tests.support import needs_transformers_5_27

HIDDEN = 32
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "rms_norm_eps": 1e-3}
INDEXED = HYBRID | {"layer_types": ["linear_attention", "indexed_attention"]}
GDN = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 8}
KDA = {"linear_num_heads": 4, "linear_head_dim": 16, "linear_conv_kernel_dim": 3}
QWEN = {key: QWEN4[key] for key in ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")}
QWEN3_5 = QWEN | GDN | HYBRID | {"rope_parameters": QWEN4["rope_parameters"], "partial_rotary_factor": 0.5}
SETTINGS = {
    "qwen3_next": QWEN | GDN | HYBRID | EXPERTS,
    "qwen3_5_text": QWEN3_5 | {"linear_conv_kernel_dim": 3},
    "qwen3_5_moe_text": QWEN3_5 | EXPERTS,
    "qwen4_text": QWEN4 | GDN | INDEXED | {"output_gate_type": "sigmoid"},
    "qwen4_moe_text": QWEN4 | GDN | INDEXED | EXPERTS,
    "qwen4_exp_text": QWEN4 | GDN | INDEXED | EXPERTS | {"indexer_kv_heads": 1},
    "kimi_linear": {key: value for key, value in LATENT.items() if "index" not in key} | KDA | HYBRID,
    "glm5_next_text": GLM5_NEXT | KDA | INDEXED | {"linear_lower_bound": -2.0, "indexer_types": ["full"] * 2},
}


def tiny(model_type, **settings):
    if model_type.startswith(("qwen4", "glm5_next")):
        needs_transformers_5_27("has at most a draft of this model")
    return AutoConfig.for_model(model_type, **SMALL | SETTINGS[model_type] | settings)


def first_layer(model):
    """What the first mixer of transformers' model is given, and what it gives back."""
    return (each[0][0] for each in observe(model, [19]))


@pytest.mark.long
@pytest.mark.parametrize("model_type", SETTINGS)
def test_every_layer_matches_whole_in_steps_and_after_rejected_drafts(model_type, monkeypatch):
    if "indexed_attention" in SETTINGS[model_type]["layer_types"]:
        # Rounding to 16 bits would change which of two close keys the indexer chooses.
        monkeypatch.setitem(ON, "dtype", torch.float32)
    check_mixers(tiny(model_type), page_size=8)


@pytest.mark.parametrize(
    "model_type,settings",
    [("qwen3_next", {}), ("qwen3_next", {"linear_num_key_heads": 1}), ("qwen3_5_text", {}), ("kimi_linear", {})],
)
def test_the_shares_of_two_ranks_add_up(model_type, settings):
    inputs, outputs = first_layer(model := random_model(tiny(model_type, **settings)))
    assert_same(sum(loaded(model, indices=[0], parallel=RankOfTwo(rank))[0](inputs) for rank in range(2)), outputs)


def test_kimi_k3_loads_its_published_names_and_applies_its_gates():
    """transformers lacks K3. Its layer is Kimi Linear's, with GLM5-next's decay and one matrix for its gate."""
    model = random_model(tiny("kimi_linear"))
    module = model.layers[0].self_attn
    bounded = Glm5NextTextForgetGate(tiny("glm5_next_text", linear_lower_bound=-5.0)).requires_grad_(False)
    bounded.load_state_dict(module.forget_gate.state_dict() | {"A_log": module.forget_gate.A_log.flatten()})
    module.forget_gate, module.g_a_proj = bounded, torch.nn.Identity()
    module.g_b_proj = torch.nn.Linear(HIDDEN, 64, bias=False).requires_grad_(False)
    module.g_b_proj.weight.copy_(module.g_b_proj.weight.to(DTYPE))

    weights = {name.removeprefix("forget_gate."): value for name, value in module.state_dict().items()}
    weights |= {
        f"{name}_conv1d.weight": w for name, w in zip("qkv", weights.pop("conv1d.weight").chunk(3), strict=True)
    }
    weights["g_proj.weight"] = weights.pop("g_b_proj.weight")
    weights["A_log"] = torch.nn.functional.pad(weights["A_log"], (0, 12), value=torch.nan)
    own = {"hidden_act": "situ", "linear_attn_config": {"gate_lower_bound": -5.0, "use_full_rank_gate": True}}
    layer = attention_layers({"model_type": "kimi_k3", "text_config": model.config.to_dict() | own}, [0], **ON)[0]
    layer.load_weights(weights)
    inputs, outputs = first_layer(model)
    assert_same(layer(inputs), outputs)


@pytest.mark.parametrize(
    "model_type,name", [("qwen3_next", "linear_attn.in_proj_qkvz"), ("kimi_linear", "self_attn.forget_gate.f_a_proj")]
)
def test_an_adapter_acts_as_if_it_were_merged(model_type, name):
    model = random_model(tiny(model_type))
    layer, weight = loaded(model, indices=[0])[0], model.layers[0].get_submodule(name).weight
    down, up = ((torch.randn(shape) / 4).to(DTYPE).float() for shape in ((2, HIDDEN), (len(weight), 2)))
    layer.reserve_adapters(1, 2)
    layer.load_adapter(0, {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}, layer.module_name, scaling=0.5)
    weight += 0.5 * up @ down
    inputs, outputs = first_layer(model)
    assert_same(layer(inputs, adapters=[0]), outputs)


def test_with_a_beta_of_2_a_repeated_token_reflects_the_state():
    torch.manual_seed(0)
    layer = GatedDeltaNet(4, 1, 16, max_beta=2.0, **ON)
    layer.ba_proj.weight.copy_(torch.tensor([[20.0], [-20.0]]))
    first, second = layer(torch.ones(2, 4, **ON))
    # The first token writes 2 v kᵀ, and the second 2 (v - 2 v) kᵀ. The norm's eps keeps what is left small.
    assert second.norm() < 0.2 * first.norm()


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "kimi_linear"])
def test_a_compiled_layer_gives_the_same(model_type):
    layer, hidden = loaded(random_model(tiny(model_type)), indices=[0])[0], randn(11, HIDDEN)
    assert_same(torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")(hidden), layer(hidden))


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "kimi_linear"])
def test_a_layer_that_is_cast_has_the_weights_of_one_built_in_that_dtype(model_type):
    model = random_model(tiny(model_type))
    built, cast = (loaded(model, indices=[0], dtype=dtype)[0] for dtype in (torch.bfloat16, torch.float32))
    torch.testing.assert_close(cast.to(torch.bfloat16).state_dict(), built.state_dict(), rtol=0, atol=0)


def test_keys_that_only_the_engines_read_are_applied():
    layer = attention_layers(tiny("qwen3_5_text", mamba_ssm_dtype="bfloat16", linear_allow_neg_eigval=True))[0]
    assert (layer.new_cache(3, 4).state.dtype, layer.max_beta) == (torch.bfloat16, 2.0)


@pytest.mark.parametrize(
    "model_type,key,value",
    [
        ("qwen3_next", "hidden_act", "gelu"),
        ("qwen3_5_text", "output_gate_type", "tanh"),
        ("kimi_linear", "linear_attn_config", {"safe_gate": True}),
    ],
)
def test_a_key_that_the_layer_cannot_apply_is_refused(model_type, key, value):
    with pytest.raises(ValueError, match=key):
        attention_layers(tiny(model_type, **{key: value}))
