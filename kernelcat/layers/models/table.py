"""Every known model family, by the `model_type` of its language model."""

from __future__ import annotations

from dataclasses import replace

from kernelcat.layers.models import dense, indexed, selective
from kernelcat.layers.models.delta import GATED_DELTA_NET, KDA
from kernelcat.layers.models.dense import attention, biases, fixed, latent, partial_rope, rope
from kernelcat.layers.models.family import INDEXED, Family, Recipe
from kernelcat.layers.models.keys import GATED, NORMED
from kernelcat.layers.models.mamba import NEMOTRON_MAMBA

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def _either(recipe: Recipe) -> dict[str, Recipe]:
    """For layers with and without a window. `Family.slides` says which of them a family has."""
    return {FULL: recipe, SLIDING: recipe}


_MISTRAL = Family("Mistral", _either(attention(rope)), slides="all")
_QWEN2 = Family("Qwen2, Qwen2.5, MiMo-7B", _either(attention(rope, fixed(qkv_bias=True))), slides="marks")
_QWEN2_VL = replace(_QWEN2, title="Qwen2-VL", mrope=((16, 24, 24), False))
_QWEN3 = Family("Qwen3", _either(attention(rope, biases, dense.qk_norm)), slides="marks", heeds=NORMED)
_QWEN3_VL = replace(_QWEN3, title="Qwen3-VL", slides="none", mrope=((24, 20, 20), True))
_GATED_ATTENTION = attention(partial_rope, biases, dense.gemma_qk_norm, fixed(output_gate=True))
_QWEN3_NEXT = Family("Qwen3-Next", {FULL: _GATED_ATTENTION, LINEAR: GATED_DELTA_NET}, heeds=GATED)
_QWEN3_5 = Family(
    "Qwen3.5, Qwen3.6", {FULL: _GATED_ATTENTION, LINEAR: GATED_DELTA_NET}, mrope=((11, 11, 10), True), heeds=GATED
)
_QWEN4 = Family(
    "Qwen4",
    {INDEXED: indexed.QWEN4, LINEAR: GATED_DELTA_NET},
    mrope=((11, 11, 10), True),
    heeds=GATED,
    implied=lambda _: {"indexer_kv_heads": 1},
)
_DEEPSEEK = Family(
    "DeepSeek-V3, R1, Kimi K2, K2.5", {FULL: latent(dense.latent_rope)}, is_neox=False, heeds=("rope_interleave",)
)
_GLM4 = Family("GLM-4", _either(attention(partial_rope, dense.qkv_biases)), is_neox=False)
_GLM4V_SECTIONS = (8, 12, 12), False
_GEMMA4 = Family(
    "Gemma 4",
    _either(attention(rope, biases, dense.gemma4)),
    slides="marks",
    heeds=("per_layer_config", "num_kv_shared_layers", "attention_k_eq_v", *NORMED),
)

# The model types that transformers has no config class for, and the type whose layers they have.
READ_AS = {"kimi_k2": "deepseek_v3", "kimi_k3": "kimi_linear", "mimo": "qwen2", "minimax_m3": "minimax_m3_vl_text"}

FAMILIES: dict[str, Family] = {
    "deepseek_v2": replace(_DEEPSEEK, title="DeepSeek-V2"),
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": Family(
        "DeepSeek-V3.2",
        {INDEXED: indexed.DEEPSEEK_V32},
        is_neox=False,
        heeds=("index_topk",),
        implied=indexed.deepseek_v32_implied,
    ),
    "deepseek_v4": selective.DEEPSEEK_V4,
    "gemma2": Family(
        "Gemma 2",
        _either(attention(rope, biases, dense.gemma_scores)),
        slides="marks",
        heeds=("query_pre_attn_scalar", "attn_logit_softcapping"),
    ),
    "gemma3_text": Family(
        "Gemma 3",
        _either(attention(rope, biases, dense.gemma_scores, dense.gemma_qk_norm)),
        slides="marks",
        heeds=("query_pre_attn_scalar", *NORMED),
    ),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": replace(_GEMMA4, title="Gemma 4 Unified"),
    "glm": replace(_GLM4, title="GLM-4-9B"),
    "glm4": _GLM4,
    "glm4_moe": Family(
        "GLM-4.5, 4.6, 4.7",
        _either(attention(partial_rope, dense.qkv_biases, dense.optional_qk_norm)),
        switches=NORMED[:1],
    ),
    "glm4_moe_lite": replace(_DEEPSEEK, title="GLM-4.7-Flash"),
    "glm4v_moe_text": replace(_GLM4, title="GLM-4.5V, 4.6V", mrope=_GLM4V_SECTIONS, is_neox=True),
    "glm4v_text": Family(
        "GLM-4.1V", _either(attention(partial_rope, fixed(qkv_bias=True))), mrope=_GLM4V_SECTIONS, is_neox=False
    ),
    "glm5_next_text": Family("GLM5-next", {INDEXED: indexed.GLM5_NEXT, LINEAR: KDA}, heeds=("index_topk",)),
    "glm_moe_dsa": Family(
        "GLM-5, 5.1, 5.2", {INDEXED: indexed.GLM5}, is_neox=False, heeds=("index_topk",), implied=indexed.glm5_implied
    ),
    "gpt_oss": Family("gpt-oss", _either(attention(rope, biases, fixed(sinks=True))), slides="marks"),
    "kimi_linear": Family(
        "Kimi Linear, Kimi K3",
        {FULL: latent(fixed(rope=None), dense.latent_gate), LINEAR: KDA},
        heeds=("mla_use_output_gate",),
        implied=lambda config: {"mla_use_nope": True},
    ),
    "llama": Family("Llama 2, Llama 3", _either(attention(rope, biases))),
    "llama4_text": Family(
        "Llama 4",
        dict.fromkeys((FULL, "chunked_attention"), attention(biases, dense.llama4)),
        is_neox=False,
        heeds=("attention_chunk_size", "attn_temperature_tuning", "no_rope_layers", "no_rope_layer_interval"),
        switches=("use_qk_norm",),
    ),
    "mimo_v2_flash": Family(
        "MiMo-V2",
        _either(attention(partial_rope, dense.qkv_biases, dense.mimo)),
        slides="marks",
        heeds=("attention_value_scale",),
        implied=dense.mimo_implied,
    ),
    "minimax_m2": Family(
        "MiniMax-M2",
        _either(attention(partial_rope, dense.qk_norm_across_heads)),
        heeds=NORMED,
        implied=lambda config: {"qk_norm_type": "per_layer", "attention_bias": False},
    ),
    "minimax_m3_vl_text": selective.MINIMAX_M3,
    "ministral3": replace(_MISTRAL, title="Ministral 3"),
    "mistral": _MISTRAL,
    "mistral4": replace(_DEEPSEEK, title="Mistral 4"),
    "mixtral": replace(_MISTRAL, title="Mixtral"),
    "nemotron_h": Family(
        "Nemotron-H, Nemotron 3",
        {FULL: attention(module_name="mixer"), LINEAR: NEMOTRON_MAMBA, "mlp": None, "moe": None},
    ),
    "phi3": Family("Phi-3", _either(attention(partial_rope)), slides="all"),
    "qwen2": _QWEN2,
    "qwen2_5_vl_text": replace(_QWEN2_VL, title="Qwen2.5-VL"),
    "qwen2_moe": Family(
        "Qwen2 MoE", _either(attention(rope, lambda site: {"qkv_bias": site.config.qkv_bias})), slides="marks"
    ),
    "qwen2_vl_text": _QWEN2_VL,
    "qwen3": _QWEN3,
    "qwen3_5_moe_text": replace(_QWEN3_5, title="Qwen3.5, Qwen3.6 MoE"),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": replace(_QWEN3, title="Qwen3 MoE", slides="all"),
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_vl_moe_text": replace(_QWEN3_VL, title="Qwen3-VL MoE"),
    "qwen3_vl_text": _QWEN3_VL,
    "qwen4_exp_text": replace(_QWEN4, title="Qwen4-Exp"),
    "qwen4_moe_text": replace(_QWEN4, title="Qwen4 MoE"),
    "qwen4_text": _QWEN4,
    "step3p5": Family(
        "Step 3.5, Step 3.7",
        _either(attention(partial_rope, biases, dense.gemma_qk_norm, dense.step3)),
        slides="marks",
        heeds=("per_layer_config", "query_pre_attn_scalar", *NORMED),
    ),
}
