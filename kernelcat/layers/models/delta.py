"""The recipes of the layers that follow the delta rule."""

from __future__ import annotations

from typing import Any

from kernelcat.layers.models.dense import combined
from kernelcat.layers.models.family import Recipe, Site
from kernelcat.layers.models.mamba import state_dtype
from kernelcat.layers.recurrent.delta import GatedDeltaNet, KimiDeltaAttention

_SILU = ("silu", "swish")
# The keys of `linear_attn_config` that transformers reads, and those that are read here.
_KDA_KEYS = ("head_dim", "num_heads", "short_conv_kernel_size", "kda_layers", "full_attn_layers")
_KDA_OPTIONS = ("gate_lower_bound", "use_full_rank_gate")


def _common(site: Site) -> dict[str, Any]:
    config = site.config
    # Kimi K3's "situ" is an activation of two inputs, for its MLPs alone.
    if config.hidden_act not in (*_SILU, *("situ",) * (config.model_type == "kimi_linear")):
        raise ValueError(f"config: hidden_act is {config.hidden_act!r}, but the convolution has only a SiLU")
    return {
        "hidden_size": config.hidden_size,
        "conv_width": config.linear_conv_kernel_dim,
        "eps": config.rms_norm_eps,
        "state_dtype": state_dtype(config, "mamba_ssm_dtype"),
    }


def _qwen(site: Site) -> dict[str, Any]:
    config = site.config
    activation = getattr(config, "output_gate_type", None) or "silu"
    if activation not in (*_SILU, "sigmoid"):
        raise ValueError(f"config: output_gate_type: expected silu, swish or sigmoid, got {activation!r}")
    return {
        "num_heads": config.linear_num_value_heads,
        "head_dim": config.linear_value_head_dim,
        "num_key_heads": config.linear_num_key_heads,
        "key_dim": config.linear_key_head_dim,
        "gate_activation": "silu" if activation in _SILU else activation,
        "max_beta": 2.0 if getattr(config, "linear_allow_neg_eigval", False) else 1.0,
    }


def _kda(site: Site) -> dict[str, Any]:
    config = site.config
    stored = getattr(config, "linear_attn_config", None) or {}
    # GLM5-next's config class turns `safe_gate` and `gate_lower_bound` into `linear_lower_bound`.
    known = (*_KDA_KEYS, *_KDA_OPTIONS, *("safe_gate",) * hasattr(config, "linear_lower_bound"))
    if unknown := [key for key, value in stored.items() if value and key not in known]:
        raise ValueError(f"config: linear_attn_config has {unknown[0]}, which KimiDeltaAttention lacks")
    return {
        "num_heads": config.linear_num_heads,
        "head_dim": config.linear_head_dim,
        "gate_lower_bound": getattr(config, "linear_lower_bound", stored.get("gate_lower_bound")),
        "full_rank_gate": bool(stored.get("use_full_rank_gate")),
    }


GATED_DELTA_NET = Recipe(GatedDeltaNet, combined(_common, _qwen), "linear_attn")
KDA = Recipe(KimiDeltaAttention, combined(_common, _kda))
