"""The settings that we cannot serve. Each is refused while the model loads, in a line that says what to use instead."""

from __future__ import annotations

from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.platforms import current_platform

log = init_logger("vllm.kernelcat")  # vLLM prints only the loggers under its own name

# Beyond these widths of values only kernelcat's slow reference would run. MLA's keys add 64 rotary features.
WIDEST_HEADS = {torch.float16: 512, torch.bfloat16: 512, torch.float32: 256}
PLAIN_CACHES = "auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2"
DEFAULT = "vLLM's own choice, by dropping --attention-backend"
OTHER_SPARSE_LAYERS = "sparse attention layers other than those of DeepSeek-V3.2 and GLM-5"
_SPARSE_MODELS = "deepseek_v32", "glm_moe_dsa", "deepseek_mtp"  # the last is their draft


def line(setting: str, instead: str) -> str:
    return f"kernelcat does not serve {setting}: use {instead}."


def _of_sparse_layer(layer: Any) -> str | None:
    config = get_current_vllm_config()
    if not layer.use_mla or config.model_config.hf_text_config.model_type not in _SPARSE_MODELS:
        return line(OTHER_SPARSE_LAYERS, DEFAULT)
    if layer.kv_cache_dtype == "fp8_ds_mla" and layer.dtype != torch.bfloat16:
        return line("an fp8_ds_mla cache under a model that is not in bfloat16", "--dtype bfloat16")
    index_cache, top_k = config.attention_config.indexer_kv_dtype, config.kernel_config.sparse_indexer_topk_backend
    settings = {
        "decode context parallelism": layer.use_dcp,
        "VLLM_BATCH_INVARIANT": layer.use_batch_invariant,
        "HiSparse": layer.use_hisparse,
        "use_non_causal": layer.use_non_causal,
        f"indexer_kv_dtype {index_cache}": index_cache not in ("auto", "fp8"),
        f"sparse_indexer_topk_backend {top_k}": top_k != "auto",
    }
    return next((line(f"{name} in sparse layers", DEFAULT) for name, is_set in settings.items() if is_set), None)


def of_cache(cache: str, model_dtype: torch.dtype, served: Collection[str] = PLAIN_CACHES) -> str | None:
    dtype = str(model_dtype).removeprefix("torch.")
    if cache not in served:
        return line(f"--kv-cache-dtype {cache}", f"--kv-cache-dtype auto or fp8, or {DEFAULT}")
    if cache in ("float16", "bfloat16") and cache != dtype:
        return line(f"a {cache} cache under a {dtype} model", "--kv-cache-dtype auto")
    return None


def of_layer(cache_dtypes: Collection[str], **described: Any) -> str | None:
    """The first refusal of a layer, as vLLM's selector describes it."""
    layer = SimpleNamespace(**described)
    other = f"--attention-backend {'TRITON_MLA' if layer.use_mla else 'TRITON_ATTN'}"
    dtype = str(layer.dtype).removeprefix("torch.")
    widest = WIDEST_HEADS.get(layer.dtype, 0) + 64 * layer.use_mla

    if not current_platform.is_cuda() or layer.device_capability.major < 8:
        return line("devices other than NVIDIA's from sm80 on", DEFAULT)
    if layer.use_sparse and (reason := _of_sparse_layer(layer)):
        return reason
    if layer.dtype not in WIDEST_HEADS:
        return line(f"--dtype {dtype}", "--dtype bfloat16")
    if layer.head_size > widest:
        return line(f"heads of {layer.head_size} in {dtype}", "--dtype bfloat16" if dtype == "float32" else other)
    if reason := of_cache(layer.kv_cache_dtype or "auto", layer.dtype, cache_dtypes):
        return reason
    if layer.use_pcp:
        return line("prefill context parallelism", "--tensor-parallel-size or --decode-context-parallel-size")
    if layer.use_rswa:
        return line("reference sliding windows (R-SWA)", other)
    if layer.use_mla and layer.has_sliding_window:
        return line("sliding windows in MLA layers", other)
    return None
