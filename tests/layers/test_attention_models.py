"""The layers that a config describes, against those of transformers' own model, in prefill and decode."""

import json

import pytest
import torch
import transformers

from kernelcat.layers import attention_layers
from tests.layers.oracle import SMALL, check_mixers, loaded, observe, random_model
from tests.layers.serving import (
    DEVICE,
    DIM,
    DTYPE,
    HEADS,
    HIDDEN,
    KV_HEADS,
    LATENT,
    LENGTHS,
    ON,
    PAGE,
    SCHEDULE,
    assert_same,
    paged,
    prompts,
    serve,
)
from tests.support import needs_transformers_5_27

SIZES = {"hidden_size": HIDDEN, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": DIM}
SIZES |= {"num_hidden_layers": 2, "max_position_embeddings": 64, **SMALL}
EXPERTS = {"num_experts_per_tok": 1, "moe_intermediate_size": 16}
SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
NO_RECURRENCE = {"layer_types": ["full_attention"] * 2}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
MISTRAL_YARN = YARN | {"original_max_position_embeddings": 4, "mscale": 1.0, "mscale_all_dim": 1.0}
MISTRAL_YARN |= {"factor": 16.0, "llama_4_scaling_beta": 0.5}
DEEPSEEK = LATENT | {"num_key_value_heads": HEADS, "head_dim": LATENT["qk_rope_head_dim"], "first_k_dense_replace": 2}


def mrope(section, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": section, **more}}


QWEN_VL = {"hidden_size": HEADS * DIM, "use_sliding_window": True, **SLIDING, **mrope([4, 6, 6])}
GEMMA4 = {"num_hidden_layers": 4, "layer_types": SLIDING["layer_types"] * 2, "sliding_window": 5, "global_head_dim": 64}
GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 2}
GLM = {"attention_bias": True, "n_routed_experts": 2, "first_k_dense_replace": 2, "partial_rotary_factor": 0.5}
GLM_V = {"hidden_size": HEADS * DIM, **mrope([2, 3, 3], partial_rotary_factor=0.5)}
LLAMA4 = {"no_rope_layers": [1, 0], "attention_chunk_size": 6, "floor_scale": 4, "attn_scale": 0.5}
LLAMA4 |= {"num_local_experts": 2, "intermediate_size_mlp": 16}
DENSE_MLPS = {"mlp_layer_types": ["dense"] * 2}
MODELS = {
    "gemma4": (
        "Gemma4TextConfig",
        GEMMA4 | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
    ),
    "gemma4_unified": ("Gemma4UnifiedTextConfig", SLIDING | {"global_head_dim": 64, "attention_bias": True}),
    "glm": ("GlmConfig", {}),
    "glm4": ("Glm4Config", {}),
    "glm4_moe": ("Glm4MoeConfig", GLM | {"use_qk_norm": True}),
    "glm4_moe_lite": ("Glm4MoeLiteConfig", DEEPSEEK | DENSE_MLPS | {"q_lora_rank": 24, "v_head_dim": 48}),
    "glm4v": ("Glm4vTextConfig", GLM_V),
    "glm4v_moe": ("Glm4vMoeTextConfig", GLM | GLM_V),
    "llama4": ("Llama4TextConfig", LLAMA4),
    "llama4_without_norm": ("Llama4TextConfig", LLAMA4 | {"use_qk_norm": False, "attn_temperature_tuning": False}),
    "mimo_v2_flash": ("MiMoV2FlashConfig", SLIDING | DENSE_MLPS | {"head_dim": 48, "v_head_dim": 32}),
    "minimax_m2": ("MiniMaxM2Config", {"num_local_experts": 2, "num_experts_per_tok": 1, "rotary_dim": 16}),
    "qwen2_moe": ("Qwen2MoeConfig", {"use_sliding_window": True, "mlp_only_layers": [0, 1], **SLIDING}),
    "step3p5": ("Step3p7TextConfig", SLIDING | DENSE_MLPS | {"num_sliding_attention_heads": 12}),
    "llama": ("LlamaConfig", {"attention_bias": True}),
    "mistral": ("MistralConfig", {"sliding_window": 5}),
    "ministral3": ("Ministral3Config", {"rope_parameters": MISTRAL_YARN}),
    "mistral4": (
        "Mistral4Config",
        DEEPSEEK | {"q_lora_rank": 24, "rope_parameters": MISTRAL_YARN, "head_dim": 48, "n_routed_experts": 4},
    ),
    "mixtral": ("MixtralConfig", {"num_local_experts": 2}),
    "phi3": ("Phi3Config", {"sliding_window": 5, "partial_rotary_factor": 0.5}),
    "qwen2": ("Qwen2Config", {"use_sliding_window": True, **SLIDING}),
    "qwen3": ("Qwen3Config", {"use_sliding_window": True, **SLIDING}),
    "qwen3_moe": ("Qwen3MoeConfig", {"use_sliding_window": True, "sliding_window": 5, "num_experts": 2, **EXPERTS}),
    "qwen3_5": ("Qwen3_5TextConfig", {**NO_RECURRENCE, **mrope([2, 1, 1], partial_rotary_factor=0.25)}),
    "qwen3_vl_moe": ("Qwen3VLMoeTextConfig", {"num_experts": 2, **EXPERTS, **mrope([8, 4, 4])}),
    "nemotron_h": ("NemotronHConfig", {"layers_block_type": ["mlp", "full_attention"]}),
    "kimi_linear": ("KimiLinearConfig", DEEPSEEK | NO_RECURRENCE),
    "qwen2_vl": ("Qwen2VLTextConfig", QWEN_VL),
    "qwen2_5_vl": ("Qwen2_5_VLTextConfig", QWEN_VL),
    "qwen3_vl": ("Qwen3VLTextConfig", mrope([8, 4, 4])),
    "gpt_oss": ("GptOssConfig", {"num_local_experts": 2, "num_experts_per_tok": 1, "rope_parameters": YARN, **SLIDING}),
    "gemma2": ("Gemma2Config", {"query_pre_attn_scalar": 20, "attn_logit_softcapping": 2.0, **SLIDING}),
    "gemma3": ("Gemma3TextConfig", {"query_pre_attn_scalar": 20, **SLIDING}),
    "deepseek_v2": ("DeepseekV2Config", DEEPSEEK | {"q_lora_rank": None}),
    "deepseek_v3": (
        "DeepseekV3Config",
        DEEPSEEK | {"q_lora_rank": 24, "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0}},
    ),
    "deepseek_v3_plain_query": (
        "DeepseekV3Config",
        DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
    ),
}


def tiny(name):
    if name == "minimax_m2":
        needs_transformers_5_27("ignores MiniMax-M2's rotary_dim")
    kind, settings = MODELS[name]
    return getattr(transformers, kind)(**SIZES | settings)


@pytest.mark.filterwarnings("error:attention.build_rope_table")
@pytest.mark.parametrize("name", MODELS)
def test_every_layer_matches_whole_in_steps_and_after_rejected_drafts(name):
    check_mixers(tiny(name))


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "glm4v", "glm4v_moe"])
def test_multimodal_positions_in_prefill_and_an_offset_for_each_request_in_decode(name):
    model = random_model(tiny(name))
    layer, deltas = loaded(model)[0], torch.tensor([-7, 9, 0], device=DEVICE)
    positions = [torch.randint(0, 5, (3, length), device=DEVICE) for length in LENGTHS]
    for places, delta, length in zip(positions, deltas, LENGTHS, strict=True):
        places[:, -2:] = torch.arange(length - 2, length, device=DEVICE) + delta
    inputs, outputs = (each[0] for each in observe(model, LENGTHS, positions))

    def call(hidden, step, cache, positions):
        given = {"position_deltas": deltas} if step.max_seqlen_q == 1 else {"positions": positions}
        return layer(hidden, step, cache, **given)

    assert SCHEDULE[-2:] == [[1, 1, 1]] * 2
    assert_same(serve(layer, inputs, call=call, by_token={"positions": positions}), outputs)


@pytest.mark.parametrize("name", ["llama4", "kimi_linear"])
def test_a_models_layers_without_rope_take_the_same_keywords_as_the_others(name):
    model = random_model(tiny(name))
    inputs, outputs = observe(model, [9])
    for index, layer in loaded(model).items():
        places = {"positions": torch.arange(2, 11, device=DEVICE), "position_deltas": [-2]}
        assert_same(layer(inputs[index][0], **places), outputs[index][0])


def test_scaling_beside_a_multimodal_models_text_config_reaches_the_layers():
    text = SIZES | NO_RECURRENCE | mrope([2, 1, 1], partial_rotary_factor=0.25)
    config = transformers.Qwen3_5Config(text_config=text)
    config.rope_parameters = YARN | {"factor": 2.0}
    assert attention_layers(config)[0].rope.table[0, 0].item() == pytest.approx(1.0693, abs=1e-4)


def test_other_keys_beside_the_text_config_are_applied_or_refused():
    text = SIZES | {"model_type": "mistral"}
    scaling = {"beta": 0.1, "original_max_position_embeddings": 8}
    config = transformers.Mistral3Config(text_config=text, llama_4_scaling=scaling)
    assert attention_layers(config)[0].rope.llama_4_scaling == (0.1, 8)
    with pytest.raises(ValueError, match="attn_logit_softcapping stands beside text_config"):
        attention_layers(transformers.Mistral3Config(text_config=text, attn_logit_softcapping=30.0))


def test_mistrals_own_spelling_of_the_query_scaling():
    config = transformers.MistralConfig(**SIZES, llama_4_scaling={"beta": 0.1, "original_max_position_embeddings": 8})
    assert attention_layers(config)[0].rope.llama_4_scaling == (0.1, 8)


@pytest.mark.parametrize("name", ["gemma3", "gpt_oss", "deepseek_v3", "llama4"])
def test_layers_built_on_the_meta_device_match_once_they_are_loaded(name):
    model = random_model(tiny(name))
    with torch.device("meta"):
        layers = attention_layers(model.config, dtype=DTYPE)
    for index, layer in layers.items():
        layer.to_empty(device=DEVICE).load_weights(model.state_dict(), f"layers.{index}.self_attn")
    inputs, outputs = observe(model, LENGTHS)
    for index, layer in layers.items():
        assert_same(serve(layer, inputs[index]), outputs[index])


def test_a_layer_with_shared_keys_needs_its_source_on_the_same_step():
    with pytest.raises(ValueError, match="expected layer 0 too"):
        attention_layers(tiny("gemma4"), [1, 2, 3])
    layers, hidden = attention_layers(tiny("gemma4"), **ON), prompts()[0]
    with pytest.raises(RuntimeError, match="what layer 0 computes"):
        layers[2](hidden)
    (batch, source), empty = paged(layers[0]), layers[2].new_cache(24, PAGE)
    assert empty.k.numel() == 0
    layers[0](hidden, step := batch.extend([0], [0], [len(hidden)]), source)
    assert torch.equal(layers[2](hidden, step, empty), layers[2](hidden, step, source))
    with pytest.raises(ValueError, match="expected that of layer 0"):
        layers[2](hidden, step, layers[0].new_cache(24, PAGE))
    with pytest.raises(RuntimeError, match="on the same step"):
        layers[2](hidden, batch.extend([1], [0], [len(hidden)]), empty)


def test_the_output_gate_of_kimi_k3s_latent_attention():
    """transformers has the layer without it, whose `o_proj` is given the gate here."""
    model = random_model(tiny("kimi_linear"))
    for block in model.layers:
        block.self_attn.g_proj = torch.nn.Linear(HIDDEN, HEADS * LATENT["v_head_dim"], bias=False).requires_grad_(False)
        block.self_attn.g_proj.weight.copy_(block.self_attn.g_proj.weight.to(DTYPE))
        block.self_attn.register_forward_pre_hook(
            lambda module, _, given: setattr(module.o_proj, "gate", module.g_proj(given["hidden_states"]).sigmoid()),
            with_kwargs=True,
        )
        block.self_attn.o_proj.register_forward_pre_hook(lambda module, given: given[0] * module.gate)
    text = model.config.to_dict() | {"mla_use_output_gate": True}
    check_mixers({"model_type": "kimi_k3", "text_config": text}, model=model)


@pytest.mark.parametrize(("name", "model_type"), [("deepseek_v3", "kimi_k2"), ("step3p5", "step3p7")])
def test_a_file_whose_model_type_has_no_class_or_no_text_config(name, model_type, tmp_path):
    model = random_model(tiny(name))
    saved = model.config.to_dict() | {"model_type": model_type, "auto_map": {"AutoConfig": "absent.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(saved))
    check_mixers(tmp_path, model=model)


def test_layers_share_their_rope_tables():
    config = transformers.Gemma3TextConfig(**SIZES | {"num_hidden_layers": 7})
    layers = attention_layers(config, range(1, 7))
    assert list(layers) == [1, 2, 3, 4, 5, 6]
    assert layers[1].rope is layers[6].rope is not layers[5].rope


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda: transformers.Olmo2Config(**SIZES), "unknown model_type 'olmo2'"),
        (lambda: transformers.Gemma3TextConfig(**SIZES, use_bidirectional_attention=True), "a causal model"),
        (lambda: transformers.LlamaConfig(**SIZES, sliding_window=5), "sliding_window asks for a window"),
        (lambda: transformers.LlamaConfig(**SIZES, partial_rotary_factor=0.5), "16 features, but llama turns all 32"),
        (lambda: SIZES | {"model_type": "gemma4_text", "partial_rotary_factor": 0.25}, "gemma4_text turns all 32"),
        (lambda: transformers.LlamaConfig(**SIZES, clip_qkv=8.0), "clip_qkv is set"),
        (lambda: transformers.LlamaConfig(**SIZES, rope_interleaved=True), "rope_interleaved is set"),
        (lambda: transformers.Gemma3TextConfig(**SIZES, attn_logit_softcapping=2.0), "attn_logit_softcapping is set"),
        (lambda: transformers.Qwen3NextConfig(**SIZES, attn_output_gate=False), "attn_output_gate is false"),
        (lambda: transformers.Qwen3Config(**SIZES, layer_types=["chunked_attention"] * 2), "'chunked_attention'"),
        (lambda: transformers.Qwen3Config(**SIZES, **SLIDING), "sliding layers, but sliding_window is None"),
        (lambda: transformers.MistralConfig(**SIZES, **SLIDING), "layer_types has full layers"),
        (lambda: transformers.Qwen3VLTextConfig(**SIZES, **mrope([8, 4, 4], mrope_interleaved=False)), "mrope_inter"),
        (lambda: transformers.Qwen3Config(**SIZES, layer_types=["linear_attention"] * 2), "has 'linear_attention'"),
        (lambda: transformers.MiMoV2FlashConfig(**SIZES, hybrid_layer_pattern=[0, 0]), "hybrid_layer_pattern is"),
        (lambda: transformers.MiniMaxM2Config(**SIZES, qk_norm_type="per_head"), "can only be 'per_layer'"),
        (lambda: transformers.Llama4TextConfig(**SIZES, rope_parameters=YARN), "attention factor of yarn"),
        (lambda: transformers.Step3p7Config(num_hidden_layers=3), "num_hidden_layers stands beside text_config"),
        (lambda: SIZES | {"model_type": "no_such_model"}, "unknown model_type 'no_such_model'"),
        (lambda: SIZES, "a transformers config object"),
    ],
)
def test_a_config_that_is_not_understood_is_refused(config, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attention_layers(config())
