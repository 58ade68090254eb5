"""Refusing the keys of a config that ask for something which its family's layers lack."""

from __future__ import annotations

from typing import Any

from kernelcat.layers.models.family import Family

# Keys that change attention in some model. Only some families apply them, so in the others they must be off.
FOREIGN = (
    *("attn_logit_softcapping", "query_pre_attn_scalar", "attention_multiplier", "attention_value_scale", "clip_qkv"),
    *("attention_chunk_size", "dual_chunk_attention_config", "interleaved_sliding_window", "sparse_attention_config"),
    *("index_topk", "attn_temperature_tuning", "use_logn_attn", "use_qk_norm", "qk_norm", "qk_layernorm"),
    *("attn_output_gate", "num_kv_shared_layers", "per_layer_config", "layer_rope_theta", "no_rope_layers"),
    *("no_rope_layer_interval", "no_rope_layer_indices", "use_rope_layers", "rope_interleave", "rope_interleaved"),
    *("rotary_value", "attention_k_eq_v", "mla_use_output_gate"),
)
_SIZES = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim", "layer_types")
# A family that heeds one of these always has the thing, so the key must not be false.
NORMED = ("use_qk_norm", "qk_norm")
GATED = (*NORMED, "attn_output_gate")


def refuse_foreign_keys(whole: Any, family: Family) -> None:
    config = whole.get_text_config()
    saved, outer = config.to_dict(), whole.to_dict()
    for key in (*FOREIGN, *_SIZES):
        if outer.get(key) and outer[key] != saved.get(key):
            raise ValueError(f"config: {key} stands beside text_config, where nothing reads it; put it in there")
    for key, value in (implied := family.implied(config)).items():
        if saved.get(key) not in (None, value):
            raise ValueError(f"config: {key} is {saved[key]!r}, but in {config.model_type} it can only be {value!r}")
    for key in FOREIGN:
        if saved.get(key) and key not in (*family.heeds, *family.switches, *implied):
            raise ValueError(f"config: {key} is set, but {config.model_type} has no such thing; use Attention itself")
        if saved.get(key) is False and key in family.heeds and key in GATED:
            raise ValueError(f"config: {key} is false, but {config.model_type} always has it; use Attention itself")
