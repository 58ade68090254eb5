"""Which recurrent layers of a hybrid model run on our kernels. vLLM's log says why the others keep theirs."""

from __future__ import annotations

import os
from typing import Any

from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.layers.mamba.abstract import MambaBase

from kernelcat.engines.vllm import compat

_log = init_logger("vllm.kernelcat")  # vLLM prints only the loggers under its own name


def _reason_to_leave(layer: Any) -> str | None:
    """Why a Gated DeltaNet layer stays on vLLM's kernels."""
    config = layer.vllm_config
    more = config.additional_config if isinstance(config.additional_config, dict) else {}
    backend = config.attention_config.backend
    if backend is None or backend.name != "KERNELCAT":  # only a draft model, or one kind of layer, has chosen us
        return "their model has another --attention-backend"
    if more.get("gdn_prefill_backend", "auto") != "auto":
        return "--gdn-prefill-backend is set"
    if "VLLM_GDN_DECODE_KERNEL" in os.environ:
        return "VLLM_GDN_DECODE_KERNEL is set"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set"
    if config.cache_config.use_replayssm:
        return "--use-replayssm is set"
    if layer.activation not in ("silu", "swish") or not 2 <= layer.conv_kernel_size <= 8:
        return f"their convolution has the width {layer.conv_kernel_size} and the activation {layer.activation}"
    return None


def take_over_layers(vllm_config: Any) -> None:
    """Call this once the model is built, and before vLLM asks its layers for their backends."""
    for layer in vllm_config.compilation_config.static_forward_context.values():
        kind = type(layer)
        if not isinstance(layer, MambaBase) or kind.__module__.startswith("kernelcat."):
            continue
        known = kind.__name__ == "QwenGatedDeltaNetAttention"
        if reason := _reason_to_leave(layer) if known else "it does not serve them":
            _log.warning_once("kernelcat leaves the %s layers on vLLM's kernels, because %s.", kind.__name__, reason)
            continue
        # Other models need not wait for this import.
        from kernelcat.engines.vllm.delta_net import KernelcatDeltaNet

        compat.take_over(layer, KernelcatDeltaNet)
        _log.info_once("kernelcat serves the %s layers.", kind.__name__)
