"""A `config.json` as users save and edit it. transformers' config classes would drop some of these keys."""

import json
import math

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from kernelcat.layers import attention_layers
from tests.layers import test_mamba2
from tests.layers.oracle import SMALL, check_mixers, loaded, observe, random_model
from tests.layers.serving import assert_same
from tests.layers.test_attention_models import DEEPSEEK, NO_RECURRENCE, SIZES, mrope
from tests.layers.test_selective_models import M3, minimax_m3

PLAIN = {"rope_type": "default", "rope_theta": 500000.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA = SIZES | {"model_type": "llama", "rope_parameters": PLAIN}


@pytest.mark.parametrize(
    ("model_type", "settings", "scaling"),
    [("llama", {}, YARN), ("deepseek_v3", DEEPSEEK, YARN | {"mscale_all_dim": 1.0})],
)
def test_a_rope_scaling_beside_rope_parameters_keeps_the_base(model_type, settings, scaling):
    meant = AutoConfig.for_model(model_type, **SIZES | settings, rope_parameters=PLAIN | scaling)
    saved = SIZES | settings | {"model_type": model_type, "rope_parameters": PLAIN, "rope_scaling": scaling}
    check_mixers(saved, model=random_model(meant))


@pytest.mark.parametrize("inside", [False, True])
def test_a_rope_scaling_in_a_multimodal_config_keeps_the_base_the_share_and_the_sections(inside):
    text, added = SIZES | NO_RECURRENCE | mrope([4, 2, 2], partial_rotary_factor=0.5), {"rope_scaling": YARN}
    saved = {"text_config": text | added} if inside else {"text_config": text} | added
    rope = attention_layers({"model_type": "qwen3_5"} | saved)[0].rope
    assert rope.mrope_section == (4, 2, 2) and rope.table.shape == (64, 16)
    slowest = 100.0 ** (-14 / 16) / 4
    assert rope.table[9, -1].item() == pytest.approx((1 + 0.1 * math.log(4)) * math.sin(9 * slowest))


def test_mimos_published_keys_give_each_kind_of_layer_its_base():
    own = {"model_type": "mimo_v2_flash", "rope_theta": 900.0, "swa_rope_theta": 100.0, "partial_rotary_factor": 0.125}
    sines = [layer.rope.table[1, -1].item() for layer in attention_layers(SIZES | own).values()]
    assert sines == pytest.approx([math.sin(1 / 30), math.sin(1 / 10)])


@pytest.mark.filterwarnings("error:attention.build_rope_table")
def test_the_query_scaling_that_a_file_leaves_to_its_class_is_applied():
    assert attention_layers(SIZES | {"model_type": "ministral3"})[0].rope.llama_4_scaling == (0.1, 16384)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_theta": 777.0}, "rope_parameters.rope_theta = 500000.0 conflicts with rope_theta = 777.0"),
        (
            {"rope_parameters": PLAIN | YARN, "rope_scaling": YARN | {"factor": 2.0}},
            "conflicts with rope_scaling.factor",
        ),
    ],
)
def test_keys_in_conflict_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        attention_layers(LLAMA | change)


def test_a_key_that_a_file_has_twice_is_refused(tmp_path):
    added = json.dumps({"rope_scaling": YARN}).removesuffix("}")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"rope_scaling": None}).replace("{", f"{added}, ", 1))
    with pytest.raises(ValueError, match="conflicts with a later rope_scaling = None"):
        attention_layers(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(encoding, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA), encoding=encoding)
    assert torch.equal(attention_layers(tmp_path)[0].rope.table, attention_layers(LLAMA)[0].rope.table)


def test_a_parsed_file_may_have_transformers_spelling_of_infinity():
    saved = test_mamba2.tiny().to_dict() | {"time_step_limit": [0.5, {"__float__": "Infinity"}]}
    assert attention_layers(saved)[0].dt_limit == (0.5, math.inf)


NEMOTRON = SMALL | test_mamba2.SIZES | test_mamba2.MAMBA | {"hybrid_override_pattern": "M-*", "num_hidden_layers": 3}


def class_of_its_own(model_type):
    """As a model's own code or an engine defines it: it keeps the file's keys, and derives nothing from them."""
    return type("OwnConfig", (PreTrainedConfig,), {"model_type": model_type})


def assert_matches(config, meant):
    inputs, outputs = observe(model := random_model(meant), [9])
    layers = loaded(model, config)
    assert layers.keys() == outputs.keys()
    for index, layer in layers.items():
        assert_same(layer(inputs[index][0]), outputs[index][0])


def test_an_object_of_another_class_is_read_as_its_file():
    assert_matches(class_of_its_own("nemotron_h")(**NEMOTRON), test_mamba2.tiny())
    text = class_of_its_own("kimi_k2")(**SIZES | DEEPSEEK | {"q_lora_rank": 24})
    meant = AutoConfig.for_model("deepseek_v3", **SIZES | DEEPSEEK | {"q_lora_rank": 24})
    assert_matches(class_of_its_own("kimi_k25")(text_config=text), meant)


def test_an_unknown_class_may_hold_a_known_language_model():
    text = test_mamba2.tiny()
    assert_matches(class_of_its_own("novel")(text_config=text), text)


def test_a_class_that_an_engine_has_registered_does_not_read_the_file(monkeypatch):
    monkeypatch.setitem(CONFIG_MAPPING._extra_content, "nemotron_h", class_of_its_own("nemotron_h"))
    kinds = {index: type(x).__name__ for index, x in attention_layers(NEMOTRON | {"model_type": "nemotron_h"}).items()}
    assert kinds == {0: "Mamba2", 2: "Attention"}


@pytest.mark.parametrize("as_object", [False, True])
def test_a_multimodal_class_outranks_the_type_in_its_text_config(as_object):
    def given(model_type, text):
        config = {"text_config": text}
        return AutoConfig.for_model(model_type, **config) if as_object else config | {"model_type": model_type}

    every_block = {"index_topk_blocks": 8}
    assert_matches(given("minimax_m3_vl", M3 | every_block | {"model_type": "minimax_m2"}), minimax_m3(**every_block))
    # The base that the file omits is that of the class too.
    assert_matches(given("qwen3_vl", SIZES | {"model_type": "qwen3"}), AutoConfig.for_model("qwen3_vl_text", **SIZES))
