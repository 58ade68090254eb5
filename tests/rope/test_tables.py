"""RoPE tables, against values worked out from the formulas and against transformers' own."""

import copy
import importlib
import json
import math
from types import SimpleNamespace

import pytest
import torch

from kernelcat import get_kernel

build = get_kernel("attention.build_rope_table")
freqs_cis = get_kernel("attention.precompute_freqs_cis")

SIZES = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 4096}
ORIGINAL = {"original_max_position_embeddings": 1024}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FACTORS = {"short_factor": [1 + j / 50 for j in range(32)], "long_factor": [1.0 + j for j in range(32)]}


def scaled(**scaling):
    return {**SIZES, "rope_theta": 500000.0, "rope_scaling": scaling}


def frequencies(table):
    cos, sin = table[1].double().chunk(2)
    return torch.atan2(sin, cos)


def test_a_row_holds_the_cosines_and_then_the_sines():
    table = build({"head_dim": 4, "rope_theta": 100.0}, length=4)
    assert table[3].tolist() == pytest.approx([math.cos(3), math.cos(0.3), math.sin(3), math.sin(0.3)])


@pytest.mark.parametrize(
    ("extra", "magnitude"), [({}, 1.27726), ({"mscale": 1, "mscale_all_dim": 1}, 1), ({"attention_factor": 0.5}, 0.5)]
)
def test_yarn_scales_cos_and_sin(extra, magnitude):
    cos, sin = build(scaled(**{**YARN, "factor": 16}, **extra), length=9).chunk(2, 1)
    torch.testing.assert_close(cos.hypot(sin), torch.full_like(cos, magnitude))


def test_llama3_keeps_fast_lanes_and_slows_the_slow_ones():
    lanes = frequencies(build(scaled(**LLAMA3, original_max_position_embeddings=8192) | {"head_dim": 128}, length=2))
    assert [lanes[0], lanes[63]] == pytest.approx([1, 3.069e-7], rel=1e-4)


def test_a_bfloat16_table_tells_large_positions_apart():
    table = build(scaled(), length=258, dtype=torch.bfloat16)
    assert table[256:, 0].tolist() == pytest.approx([math.cos(256), math.cos(257)], rel=2**-8)


def test_a_float64_table_has_float64_angles():
    table = build({"head_dim": 4, "rope_theta": 100.0}, length=100_001, dtype=torch.float64)
    assert table[-1, 1].item() == pytest.approx(math.cos(10_000), abs=1e-11)


@pytest.mark.parametrize(("length", "factors"), [(1024, "short_factor"), (1025, "long_factor"), (None, "long_factor")])
def test_longrope_picks_one_set_of_factors_for_the_whole_table(length, factors):
    ratios = frequencies(build(scaled())) / frequencies(
        build(scaled(type="longrope", **FACTORS) | ORIGINAL, length=length)
    )
    assert ratios.tolist() == pytest.approx(FACTORS[factors], rel=1e-5)


def test_a_longer_table_keeps_its_scaling():
    assert torch.equal(build(scaled(**YARN), length=5000)[:4096], build(scaled(**YARN)))


# A model's rotary embedding in transformers, its config as transformers 4 saved it, and arguments for the table.
SAVED = {
    "default": ("llama.Llama", {**SIZES, "rope_scaling": None}, {}),
    "linear": ("llama.Llama", scaled(type="linear", factor=3.0), {}),
    "dynamic": ("llama.Llama", scaled(type="dynamic", factor=2.0), {}),
    "dynamic_grown": ("llama.Llama", scaled(type="dynamic", factor=2.0), {"length": 6000}),
    "llama3": ("llama.Llama", scaled(**LLAMA3, **ORIGINAL) | {"head_dim": 128}, {}),
    "yarn": ("llama.Llama", scaled(**YARN | {"factor": 3.0}), {}),
    "yarn_without_original_length": ("llama.Llama", scaled(type="yarn", factor=4.0), {"length": 6000}),
    "yarn_untruncated": ("gpt_oss.GptOss", scaled(**YARN, truncate=False, beta_fast=24.0) | {"head_dim": 32}, {}),
    "yarn_on_mla": (
        "deepseek_v3.DeepseekV3",
        scaled(**YARN, mscale=1.0, mscale_all_dim=0.7) | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 48},
        {},
    ),
    "longrope_long": ("phi3.Phi3", scaled(type="longrope", **FACTORS) | ORIGINAL, {}),
    "longrope_short": ("phi3.Phi3", scaled(type="su", **FACTORS, **ORIGINAL) | ORIGINAL, {"length": 1000}),
    "partial": ("phi3.Phi3", {**SIZES, "rope_theta": 20000.0, "partial_rotary_factor": 0.75}, {}),
    "rotary_pct": ("gpt_neox.GPTNeoX", {**SIZES, "rotary_pct": 0.25, "rotary_emb_base": 30000}, {}),
    **{
        f"gemma3_{kind}": (
            "gemma3.Gemma3",
            scaled(rope_type="linear", factor=8.0) | {"head_dim": 32, "rope_local_base_freq": 20000.0},
            {"layer_type": kind},
        )
        for kind in ("full_attention", "sliding_attention")
    },
}


@pytest.mark.parametrize("name", SAVED)
def test_every_spelling_gives_the_table_of_transformers(name):
    transformers = pytest.importorskip("transformers")
    (module, model), saved, options = SAVED[name][0].split("."), *SAVED[name][1:]
    config = getattr(transformers, f"{model}{'Text' * (model == 'Gemma3')}Config")(**copy.deepcopy(saved))
    modeling = importlib.import_module(f"transformers.models.{module}.modeling_{module}")
    positions = torch.arange(options.get("length", 4096))[None]
    layer_type = {key: value for key, value in options.items() if key == "layer_type"}
    cos, sin = getattr(modeling, f"{model}RotaryEmbedding")(config)(torch.zeros(1), positions, **layer_type)
    # Most models hold each lane twice.
    lanes = cos.shape[2] if model == "GptOss" else cos.shape[2] // 2
    expected = torch.cat([cos[0, :, :lanes], sin[0, :, :lanes]], 1)
    for spelling in (saved, config, json.loads(config.to_json_string()), {"text_config": saved}):
        torch.testing.assert_close(build(spelling, **options), expected, rtol=0, atol=1e-6)


def test_a_saved_gpt_j_config():
    saved = {"model_type": "gptj", "n_embd": 4096, "n_head": 16, "n_positions": 8, "rotary": True, "rotary_dim": 64}
    table = get_kernel("attention.build_rope_table")(saved)
    assert table.shape == (8, 64)
    assert table[1, 16].item() == pytest.approx(math.cos(10000**-0.5))


def test_sections_of_a_multimodal_model_leave_its_table_plain():
    assert torch.equal(build(scaled(type="mrope", mrope_section=[8, 12, 12])), build(scaled()))


@pytest.mark.parametrize(
    ("config", "word"),
    [
        (scaled(rope_type="cubic"), "cubic"),
        (scaled(**YARN, beta_quick=8), "beta_quick"),
        (scaled(**LLAMA3, mscale=1.0), "mscale"),
        (scaled(rope_type="llama3", factor=8.0), "low_freq_factor"),
        (scaled(type="linear", factor="2"), "factor"),
        (scaled() | {"layer_rope_theta": [1e4, 1e6]}, "layer_rope_theta"),
        (scaled() | {"per_layer_config": {"1": {"head_dim": 512}}}, "per_layer_config"),
        ({**SIZES, "rope_parameters": {"full_attention": YARN, "sliding_attention": {}}}, "layer_type"),
        ({**SIZES, "model_type": "unheard_of"}, "rope_theta"),
        ({"head_dim": 8}, "length"),
    ],
)
def test_what_is_unknown_or_missing_is_named(config, word):
    with pytest.raises(ValueError, match=rf"^attention.build_rope_table: .*\b{word}\b"):
        build(config)


def test_a_config_object_is_read_and_checked_at_every_call():
    config = SimpleNamespace(**scaled(type="linear", factor=2.0))
    halved = frequencies(build(config))
    config.rope_scaling["factor"] = 4.0
    torch.testing.assert_close(2 * frequencies(build(config)), halved)
    config.rope_scaling["alpha"] = 1000
    with pytest.raises(ValueError, match=r"^attention.build_rope_table: .*'alpha'"):
        build(config)


def test_freqs_cis_ramps_between_the_two_betas_without_an_attention_factor():
    # Lanes 0.30 and 2.80 make the betas' turns, so the ramp runs from lane 0 to lane 3.
    table = freqs_cis(dim=8, seqlen=2, original_seq_len=4000, base=10000, factor=4, beta_fast=320, beta_slow=1)
    assert table.dtype == torch.complex64
    assert table[1].angle().tolist() == pytest.approx([1, 0.1 * 0.75, 0.01 * 0.5, 0.001 * 0.25])
    torch.testing.assert_close(table.abs(), torch.ones(2, 4))


def test_freqs_cis_ignores_yarn_without_an_original_length():
    assert freqs_cis(4, 2, 0, 100, 0, 0, 0)[1].angle().tolist() == pytest.approx([1, 0.1])


def test_each_call_gives_a_new_table_on_the_default_device():
    arguments = (4, 2, 0, 100, 1, 32, 1)
    freqs_cis(*arguments).zero_()
    assert freqs_cis(*arguments)[0].tolist() == [1, 1]
    with torch.device("meta"):
        assert freqs_cis(*arguments).is_meta
        assert build(scaled(**YARN)).is_meta
