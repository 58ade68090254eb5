"""Every model type of transformers that has RoPE, against its own rotary module."""

import copy
import json

import pytest
import torch

from kernelcat import get_kernel

transformers = pytest.importorskip("transformers", minversion="5.27")

from tests.rope.transformers_models import OLDER, blocks, rope_types, rotary_class  # noqa: E402

build = get_kernel("attention.build_rope_table")
pytestmark = pytest.mark.filterwarnings("ignore:attention.build_rope_table")

ROWS = 40
# These have tests of their own, but for BLT, whose four parts are model types, and EoMT, which has no table.
APART = (
    *("roformer", "gptj", "codegen", "llama4_vision_model", "cohere_compass_text", "molmo3", "musicflamingo"),
    *("blt", "eomt_dinov3"),
)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


def assert_turns_as(table, frequencies, gain=1.0):
    angles = torch.arange(len(table))[:, None] * frequencies
    torch.testing.assert_close(table, torch.cat([angles.cos(), angles.sin()], 1) * gain, rtol=0, atol=1e-5)


def rotations(name, config):
    """The frequencies and the factor on cos and sin, for each type of layer that has them."""
    module, found = rotary_class(name)(config), {}
    for label in blocks(config):
        prefix = f"{label}_" if label else ""
        if hasattr(module, f"{prefix}inv_freq"):
            found[label] = getattr(module, f"{prefix}inv_freq"), getattr(module, f"{prefix}attention_scaling", 1.0)
    if name == "ernie4_5_vl_moe_text":  # It stores its lanes by axis, and its forward pass puts them back in order.
        found[None] = found[None][0].sort(descending=True).values, 1.0
    return found


def differences(name, saved, config, expected):
    for form, given in {"object": config, "saved": json.loads(config.to_json_string()), "written": saved}.items():
        for label, rotation in expected.items():
            try:
                assert_turns_as(build(given, length=ROWS, layer_type=label), *rotation)
            except (AssertionError, ValueError) as error:
                yield f"{name}, {form}, {label}: {' '.join(str(error).split())[:230]}"


def made(name, **changes):
    """The config, or None if its class refuses `changes`, and what its rotary module holds."""
    try:
        config = transformers.CONFIG_MAPPING[name](**copy.deepcopy(changes))
        return config, rotations(name, config)
    except Exception:
        if not changes:
            raise
        return None, {}


def test_every_model_type_with_the_defaults_of_its_class():
    """If the form "written" differs, run `python -m tests.rope.transformers_models`."""
    names = [name for name in rope_types() if name not in APART]
    found = []
    for name in names:
        config, expected = made(name)
        assert expected, name
        found += differences(name, {"model_type": name}, config, expected)
    assert found == []
    assert len(names) > 250


def test_every_model_type_with_other_sizes_and_scaling_as_transformers_4_saved_it():
    changes = {"hidden_size": 768, "num_attention_heads": 8, "num_key_value_heads": 8, "rope_scaling": YARN}
    # The older modules and Cohere's have no scaling. Mistral 4's then makes a table too wide for its own model.
    each = {
        name: made(name, **changes) for name in rope_types() if name not in (*APART, *OLDER, "cohere2_moe", "mistral4")
    }
    each = {name: pair for name, pair in each.items() if pair[1]}
    assert [
        line for name, pair in each.items() for line in differences(name, {"model_type": name} | changes, *pair)
    ] == []
    assert len(each) > 170


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4", "llava", "qwen2_5_omni", "t5gemma2", "musicflamingo", "molmo3"])
def test_a_model_of_several_parts_gives_its_language_models_table(name):
    config = transformers.CONFIG_MAPPING[name]()
    text = config.get_text_config(decoder=True)
    assert list(differences(name, config.to_dict(), config, rotations(text.model_type, text))) == []


@pytest.mark.parametrize(
    ("name", "dim"), [("gptj", 64), ("codegen", 64), ("roformer", 64), ("llama4_vision_model", 24)]
)
def test_models_that_build_their_table_in_place(name, dim):
    for config in (transformers.CONFIG_MAPPING[name](), {"model_type": name}):
        assert_turns_as(build(config, length=ROWS), 10000.0 ** -(torch.arange(0, dim, 2) / dim))


def test_mimos_scaled_rope_needs_its_share_stated():
    def saved(**share):
        plain = {"rope_type": "default", "rope_theta": 100.0}
        kinds = {"full_attention": YARN | {"rope_theta": 500.0} | share, "sliding_attention": plain}
        return {"model_type": "mimo_v2_flash", "rope_parameters": kinds}

    stated = saved(partial_rotary_factor=0.334)
    assert list(differences("mimo_v2_flash", stated, *made("mimo_v2_flash", **stated))) == []
    with pytest.raises(ValueError, match=r"partial_rotary_factor.*needs for rope_type 'yarn'"):
        build(saved(), length=ROWS, layer_type="full_attention")


def test_a_model_whose_class_has_no_parameters_of_its_own():
    saved = {"rope_parameters": {"full_attention": YARN | {"rope_theta": 500.0}}}
    config, expected = made("cohere_compass_text", **saved)
    assert expected
    assert list(differences("cohere_compass_text", config.to_dict(), config, expected)) == []


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("hunyuan_v1_dense", {"head_dim": 32, "rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}}),
        ("gemma4_text", {"global_head_dim": 64, "head_dim": 32}),
        (
            "deepseek_v4",
            {"qk_rope_head_dim": 32, "compress_rope_theta": 4e4, "rope_theta": 500.0, "rope_scaling": YARN},
        ),
        ("dots3_note_text", {"swa_rope_theta": 700.0, "swa_head_dim": 224}),
        ("modernbert", {"global_rope_theta": 900.0, "local_rope_theta": 300.0, "rope_scaling": YARN}),
        ("minimax_m2", {"rotary_dim": 32}),
        ("bailing_hybrid", {"rope_parameters": {"rope_type": "default", "rope_theta": 700.0}}),
        ("sarvam_mla", {"rope_scaling": {"type": "deepseek_yarn", "factor": 4, "mscale": 1, "mscale_all_dim": 0.5}}),
        (
            "step3p5",
            {
                "num_hidden_layers": 2,
                "layer_types": ["full_attention", "sliding_attention"],
                "rope_theta": [5e6, 1e4],
                "partial_rotary_factors": [0.5, 1.0],
                "rope_scaling": YARN,
                "yarn_only_types": ["full_attention"],
            },
        ),
    ],
)
def test_the_keys_that_one_model_has(name, changes):
    config, expected = made(name, **changes)
    assert expected
    assert list(differences(name, {"model_type": name} | changes, config, expected)) == []
