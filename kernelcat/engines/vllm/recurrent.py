"""Which recurrent layers of a hybrid model run on our kernels. vLLM's log says why the others keep theirs."""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.compilation import backends
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.mamba.abstract import MambaBase

from kernelcat.engines.vllm import compat
from kernelcat.engines.vllm.refusals import log

Obstacles = dict[str, bool]
"""Each thing that would keep a layer on vLLM's kernels, and whether this layer has it."""


def _of_any_layer(layer: Any, vllm_config: Any) -> Obstacles:
    return {
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        "--use-replayssm": vllm_config.cache_config.use_replayssm,
        f"the activation {layer.activation}": layer.activation not in ("silu", "swish"),
        f"a convolution of width {layer.conv_kernel_size}": not 2 <= layer.conv_kernel_size <= 8,
    }


def _of_delta_net(layer: Any, vllm_config: Any) -> Obstacles:
    more = vllm_config.additional_config if isinstance(vllm_config.additional_config, dict) else {}
    return _of_any_layer(layer, vllm_config) | {
        "--gdn-prefill-backend": more.get("gdn_prefill_backend", "auto") != "auto",
        "VLLM_GDN_DECODE_KERNEL": "VLLM_GDN_DECODE_KERNEL" in os.environ,
    }


def _of_mamba2(layer: Any, vllm_config: Any) -> Obstacles:
    mamba = vllm_config.mamba_config
    return _of_any_layer(layer, vllm_config) | {
        "--mamba-backend": mamba.backend.name != "TRITON",
        "--mamba-prefill-backend": mamba.prefill_backend.name != "TRITON",
        "--enable-mamba-cache-stochastic-rounding": mamba.enable_stochastic_rounding,
        "an 8-bit --mamba-ssm-cache-dtype": layer.ssm_state_quantized,
        f"a state size of {layer.ssm_state_size}": layer.ssm_state_size > 256,
    }


# By the name of vLLM's class. Ours are named by strings too, so that other models need not wait for their imports.
_SERVED: dict[str, tuple[str, Callable[[Any, Any], Obstacles]]] = {
    "QwenGatedDeltaNetAttention": ("kernelcat.engines.vllm.delta_net:KernelcatDeltaNet", _of_delta_net),
    "MambaMixer2": ("kernelcat.engines.vllm.mamba2:KernelcatMamba2", _of_mamba2),
}


def config_if_chosen() -> Any:
    """The config of the model that vLLM is building, if that is no draft and `--attention-backend` names us.

    A draft can choose us on its own, and shares its target's table of layers.
    """
    config = get_current_vllm_config()
    backend = config.attention_config.backend
    return config if backends.model_tag == "backbone" and backend is not None and backend.name == "KERNELCAT" else None


def take_over_layers(vllm_config: Any) -> None:
    """Call this once the model is built, and before vLLM asks its layers for their backends."""
    for layer in vllm_config.compilation_config.static_forward_context.values():
        kind = type(layer).__name__
        if not isinstance(layer, MambaBase) or kind.startswith("Kernelcat"):
            continue
        if kind not in _SERVED:
            log.info_once("kernelcat leaves the %s layers on vLLM's kernels.", kind)
            continue
        ours, obstacles = _SERVED[kind]
        if found := [name for name, is_there in obstacles(layer, vllm_config).items() if is_there]:
            log.warning_once("kernelcat leaves the %s layers on vLLM's kernels, because of %s.", kind, found[0])
        else:
            compat.take_over(layer, pkgutil.resolve_name(ours), vllm_config)
            log.info_once("kernelcat serves the %s layers.", kind)
