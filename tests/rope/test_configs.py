"""The forms of config that only vLLM serves, layers with tables of their own, files, and the keys that are refused."""

import json
import math

import pytest
import torch

from kernelcat import get_kernel

build = get_kernel("attention.build_rope_table")

HEAD = {"head_dim": 8, "max_position_embeddings": 64}
PLAIN = {**HEAD, "rope_theta": 10000.0}
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 16}
LANES = [1, 0.1, 0.01, 0.001]


def lanes(config, **arguments):
    cos, sin = build(config, **{"length": 2} | arguments)[1].double().chunk(2)
    return pytest.approx(torch.atan2(sin, cos).tolist(), rel=1e-5)


def gain(config, **arguments):
    return pytest.approx(build(config, **arguments)[0, 0].item(), rel=1e-5)


def scaled(**scaling):
    return PLAIN | {"rope_scaling": scaling}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (scaled(type="ntk", factor=16), [0.5, 0.025, 0.00125, 0.0000625]),
        (scaled(type="ntk", factor=16, mixed_b=2), [lane / 2 ** (j * j / 4) for j, lane in enumerate(LANES, 1)]),
        (scaled(type="dynamic", alpha=8.0, factor=1.0, beta_fast=32, mscale=1.0), [1, 0.05, 0.0025, 0.000125]),
        (scaled(type="xdrope", alpha=8.0, xdrope_section=[1, 1, 1, 1]), [1, 0.05, 0.0025, 0.000125]),
        (scaled(type="dynamic", factor=7.0) | {"max_trained_positions": 1}, [1, 0.05, 0.0025, 0.000125]),
        (scaled(rope_type="proportional", partial_rotary_factor=0.5, factor=2), [0.5, 0.05, 0, 0]),
        (scaled(rope_type="bailing_mrope", mrope_section=[2, 1, 1]), LANES),
        (scaled(rope_dim=4), [1, 0.01]),
        (PLAIN | {"rope_head_dim": 4}, [1, 0.01]),
        (PLAIN | {"attn_rotary_emb": 4}, [1, 0.01]),
        (PLAIN | {"qk_rope_head_dim": 4, "indexer_rope_interleave": True}, [1, 0.01]),
        (PLAIN | {"qk_rope_head_dim": 0, "qk_nope_head_dim": 0, "model_type": "deepseek_v2"}, LANES),
        (HEAD | {"rotary_emb_base": 100, "rotary_emb_fraction": 0.5, "rotary_emb_scale_base": None}, [1, 0.1]),
        ({"model_type": "chatglm", "kv_channels": 8, "rope_ratio": 100, "original_rope": True}, [1, 0.001]),
        ({"model_type": "dbrx", "d_model": 8, "n_heads": 2, "attn_config": {"rope_theta": 100}}, [1, 0.1]),
        ({"model_type": "internvl_chat", "llm_config": PLAIN, "vision_config": {"rope_theta": 5}}, LANES),
    ],
)
def test_the_frequencies_of_each_form(config, expected):
    assert lanes(config) == expected


def test_longrope_has_a_factor_on_cos_and_sin_for_each_reach():
    factors = {"short_factor": [1] * 4, "long_factor": [2] * 4, "short_mscale": 1.1, "long_mscale": 1.3, ORIGINAL: 16}
    config = scaled(type="longrope", **factors)
    assert (gain(config, length=16), gain(config, length=17)) == (1.1, 1.3)


def test_deepseeks_yarn_heeds_a_lone_weight():
    assert gain(scaled(**YARN, mscale=0.5)) == 1 + 0.1 * math.log(4)
    assert gain(scaled(**YARN | {"rope_type": "deepseek_yarn"}, type="yarn", mscale=0.5)) == 1 + 0.05 * math.log(4)


def test_mistrals_own_params_file():
    yarn = {"factor": 4, ORIGINAL: 16, "alpha": 2, "beta": 8, "apply_scale": False}
    params = {"dim": 32, "n_heads": 4, "max_seq_len": 64, "rope_theta": 10000.0, "yarn": yarn}
    assert torch.equal(build(params), build(scaled(**YARN, beta_slow=2, beta_fast=8, attention_factor=1.0)))


def test_scaling_that_a_user_adds_keeps_the_models_base():
    config = HEAD | {"model_type": "llama", "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
    assert torch.equal(build(config | {"rope_scaling": YARN}), build(scaled(**YARN) | {"rope_theta": 5e5}))


def test_scaling_beside_the_text_config_is_applied():
    text = HEAD | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.5}}
    config = {"model_type": "qwen3_5", "text_config": text, "rope_scaling": YARN | {"factor": 2.0}}
    assert gain(config) == 1.069315
    assert lanes(config) == [1, 1e7**-0.5 / 2]


@pytest.mark.parametrize(
    ("override", "choice"),
    [
        ({"rotary_dim": 4}, {}),
        ({"layer_rope_theta": [10000, 16]}, {"layer_index": 1}),
        ({"rope_local_base_freq": 16}, {"layer_type": "sliding_attention"}),
    ],
)
def test_other_keys_beside_the_text_config_are_applied_too(override, choice):
    table = build({"text_config": PLAIN, "hidden_size": 12, "head_dim": None} | override, **choice)
    assert torch.equal(table, build(PLAIN | override, **choice))
    assert not torch.equal(table, build(PLAIN))


def test_values_that_a_file_leaves_to_its_class():
    config = {
        "model_type": "gemma3",
        "text_config": {"hidden_size": 2560, "rope_scaling": {"type": "linear", "factor": 8}},
    }
    assert lanes(config, layer_type="full_attention") == [1e6 ** (-j / 128) / 8 for j in range(128)]
    assert lanes(config, layer_type="sliding_attention") == [1e4 ** (-j / 128) for j in range(128)]


@pytest.mark.parametrize(
    ("changes", "second"),
    [
        ({"swa_rope_theta": 100, "swa_head_dim": 4, "hybrid_layer_pattern": [0, 1]}, [1, 0.1]),
        ({"rope_local_theta": 16, "layer_types": ["full_attention", "sliding_attention"]}, [1, 0.5, 0.25, 0.125]),
        ({"swa_rope_parameters": {"rope_theta": 16}, "hybrid_layer_pattern": [0, 1]}, [1, 0.5, 0.25, 0.125]),
        ({"compress_rope_theta": 16, "compress_ratios": [0, 4]}, [1, 0.5, 0.25, 0.125]),
        ({"layer_rope_theta": [10000, 16]}, [1, 0.5, 0.25, 0.125]),
        ({"rope_theta": [10000, 100], "partial_rotary_factors": [1, 0.5]}, [1, 0.1]),
        ({"per_layer_config": {"01": {"head_dim": 4}}}, [1, 0.01]),
        ({"rope_scaling": {"type": "linear", "factor": 2}, "rope_scaling_layers": [1]}, [0.5, 0.05, 0.005, 0.0005]),
    ],
)
def test_a_layer_with_a_table_of_its_own(changes, second):
    config = PLAIN | changes
    assert (lanes(config, layer_index=0), lanes(config, layer_index=1)) == (LANES, second)
    with pytest.raises(ValueError, match=r"layer_(type|index): expected .* differ"):
        build(config)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layer_index": 1}, "layer 1 has no RoPE"),
        ({"layer_index": 2}, "one of the config's 2 layers"),
        ({"layer_index": 0, "layer_type": "full_attention"}, "'sliding_attention', the type of layer 0"),
        ({"layer_type": "full_attention"}, "a type with RoPE"),
        ({"layer_type": "sliding"}, "'sliding_attention'"),
    ],
)
def test_a_layer_that_has_no_table(arguments, message):
    parameters = {"sliding_attention": {"rope_theta": 100}, "full_attention": None}
    with pytest.raises(ValueError, match=message):
        build(HEAD | {"layer_types": list(parameters), "rope_parameters": parameters}, **arguments)


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        (PLAIN | {"rope_parameters": {"rope_theta": 5e5}}, ("rope_parameters.rope_theta", "rope_theta")),
        (PLAIN | {"rotary_emb_base": 5}, ("rope_theta", "rotary_emb_base")),
        (scaled(type="linear", rope_type="dynamic", factor=2), ("rope_scaling.type", "rope_scaling.rope_type")),
        (scaled(**YARN) | {"rope_parameters": YARN | {"factor": 2}}, ("rope_parameters.factor", "rope_scaling.factor")),
        (scaled(type="default") | {"rope_parameters": YARN}, ("rope_parameters.rope_type", "rope_scaling.type")),
        (scaled(**YARN) | {ORIGINAL: 32}, (f"rope_scaling.{ORIGINAL}", ORIGINAL)),
        (PLAIN | {"partial_rotary_factor": 0.5, "rotary_pct": 0.25}, ("partial_rotary_factor", "rotary_pct")),
        (PLAIN | {"partial_rotary_factor": 0.5, "rotary_dim": 2}, ("rotary_dim", "partial_rotary_factor")),
        ({"text_config": PLAIN, "rope_theta": 5e5}, ("rope_theta", "text_config.rope_theta")),
        ({"text_config": PLAIN, "head_dim": 4}, ("head_dim", "text_config.head_dim")),
        ({"text_config": PLAIN, "max_position_embeddings": 9}, ("embeddings", "text_config.max_position_embeddings")),
        (PLAIN | {"rope_parameters": {"a": {"rope_theta": 5}}}, ("rope_theta", "rope_parameters.a.rope_theta")),
        (scaled(**YARN) | {"rope_parameters": {"a": {}}}, ("rope_scaling", "rope_parameters")),
        (HEAD | {"model_type": "apertus", "rope_theta": 5e5}, ("default rope_parameters.rope_theta", "rope_theta")),
    ],
)
def test_keys_in_conflict_name_each_other(config, keys):
    with pytest.raises(ValueError, match=r"{} .* {} ".format(*keys)):
        build(config)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        *((HEAD | {key: None}, key) for key in ("rope_theta", "partial_rotary_factor", "qk_rope_head_dim")),
        *((HEAD | {"rope_parameters": {key: None}}, key) for key in ("rope_theta", "rope_type", "type")),
        *((scaled(**YARN | {key: None}), key) for key in (ORIGINAL, "truncate")),
        *(
            (HEAD | {key: 500.0}, key)
            for key in ("ROPE_THETA", "ropeTheta", "rope_thetha", "rpoe_theta", "rope_theta ")
        ),
        *((PLAIN | {key: YARN}, key) for key in ("rope-scaling", "Rope_Scaling", "roep_scaling", "ropescaling")),
        *(({"model_type": "llama", key: 8}, key) for key in ("Head_Dim", "head_dims", "max_positon_embeddings")),
        ({"text_config": PLAIN, "rope-scaling": YARN}, "rope-scaling"),
        ({"text_config": PLAIN, "rope_scaling_factor": 4}, "rope_scaling_factor"),
        (scaled(**YARN, Beta_Fast=8), "Beta_Fast"),
        (scaled(**YARN, attn_factor=0.9), "attn_factor"),
        (scaled(fope_sep_head=True), "fope_sep_head"),
        (scaled(type="YaRN", factor=2), "YaRN"),
        (scaled(**YARN) | {"model_type": "cohere2_moe"}, "drops rope_scaling"),
        (PLAIN | {"rope_scaling_layers": 1}, "rope_scaling_layers"),
        (PLAIN | {"model_type": "Phi"}, "did you mean 'phi'"),
        (PLAIN | {"alibi": True}, "alibi"),
        (PLAIN | {"mla_use_nope": True}, "mla_use_nope"),
        (PLAIN | {"model_type": "nemotron_h"}, "nemotron_h"),
    ],
)
def test_a_key_that_is_null_misspelt_or_not_applied_is_named(config, key):
    with pytest.raises(ValueError, match=key):
        build(config)


def test_the_nulls_that_transformers_saves_mean_the_usual():
    nulls = {"head_dim": None, "hidden_size": 32, "num_attention_heads": 4, "rope_scaling": None, "v_head_dim": 2}
    assert lanes(PLAIN | nulls) == LANES
    assert torch.equal(build(scaled(**YARN, attention_factor=None)), build(scaled(**YARN)))


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (scaled(llama_4_scaling_beta=0.1), "llama_4_scaling_beta"),
        (PLAIN | {"llama_4_scaling": {"beta": 0.1, ORIGINAL: 16}}, "llama_4_scaling"),
        (PLAIN | {"use_mem_rope": False}, "use_mem_rope"),
        (PLAIN | {"model_type": "mistral_large4_text", "qk_rope_head_dim": 8, "rope_parameters": {}}, "learned"),
    ],
)
def test_what_a_table_cannot_hold_is_told(config, key):
    with pytest.warns(UserWarning, match=key):
        assert lanes(config) == LANES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it(tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(PLAIN | {"name": "é"}, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    assert lanes(path) == LANES
    assert lanes(str(path)) == LANES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"head_dim": 8,\n}', r"config.json' as JSON: .*line"),
        ('{"head_dim": 8, "rope_theta": 5, "rope_theta": 7}', "rope_theta = 5 conflicts with a later rope_theta = 7"),
        ('{"head_dim": 8, "rope_theta": "1e4"}', "rope_theta: expected a positive number, got '1e4'"),
        ("[]", "expected a dict"),
        (None, "No such file"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, text, message):
    if text:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        build(tmp_path / "config.json", length=2)
