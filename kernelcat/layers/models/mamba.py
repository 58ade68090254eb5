"""The recipe of Nemotron's Mamba-2 layers."""

from __future__ import annotations

from typing import Any

import torch

from kernelcat.layers.models.family import Recipe, Site
from kernelcat.layers.recurrent.mamba2 import Mamba2

# None leaves the choice to the layer, which takes float32 unless it is wider itself.
_STATE_DTYPES = {"float32": None, "auto": None, "float16": torch.float16, "bfloat16": torch.bfloat16}


def state_dtype(config: Any, key: str) -> torch.dtype | None:
    """The dtype of a recurrent layer's states, which a config may name under `key`."""
    if (stored := getattr(config, key, None) or "auto") not in _STATE_DTYPES:
        raise ValueError(f"config: {key}: expected one of {', '.join(_STATE_DTYPES)}, got {stored!r}")
    return _STATE_DTYPES[stored]


def _nemotron(site: Site) -> dict[str, Any]:
    config = site.config
    if config.mamba_hidden_act not in ("silu", "swish"):
        raise ValueError(f"config: mamba_hidden_act is {config.mamba_hidden_act!r}, but Mamba2 has only a SiLU")
    return {
        "hidden_size": config.hidden_size,
        "num_heads": config.mamba_num_heads,
        "head_dim": config.mamba_head_dim,
        "state_dim": config.ssm_state_size,
        "num_groups": config.n_groups,
        "conv_width": config.conv_kernel,
        "bias": config.use_bias,
        "conv_bias": config.use_conv_bias,
        "eps": config.layer_norm_epsilon,
        "dt_limit": config.time_step_limit,
        "state_dtype": state_dtype(config, "mamba_ssm_cache_dtype"),
    }


NEMOTRON_MAMBA = Recipe(Mamba2, _nemotron, "mixer")
