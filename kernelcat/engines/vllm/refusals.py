"""The settings that we cannot serve. Each is refused while the model loads, in a line that says what to use instead."""

from __future__ import annotations

from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import torch
from vllm.platforms import current_platform

# Beyond these widths of values only kernelcat's slow reference would run. MLA's keys add 64 rotary features.
WIDEST_HEADS = {torch.float16: 512, torch.bfloat16: 512, torch.float32: 256}


def line(setting: str, instead: str) -> str:
    return f"kernelcat does not serve {setting}: use {instead}."


def of_layer(cache_dtypes: Collection[str], **described: Any) -> str | None:
    """The first refusal of a layer, as vLLM's selector describes it."""
    layer = SimpleNamespace(**described)
    other = f"--attention-backend {'TRITON_MLA' if layer.use_mla else 'TRITON_ATTN'}"
    default = "vLLM's own choice, by dropping --attention-backend"
    cache, dtype = layer.kv_cache_dtype or "auto", str(layer.dtype).removeprefix("torch.")
    widest = WIDEST_HEADS.get(layer.dtype, 0) + 64 * layer.use_mla

    if not current_platform.is_cuda() or layer.device_capability.major < 8:
        return line("devices other than NVIDIA's from sm80 on", default)
    if layer.use_sparse:
        return line("sparse attention layers", default)
    if layer.dtype not in WIDEST_HEADS:
        return line(f"--dtype {dtype}", "--dtype bfloat16")
    if layer.head_size > widest:
        return line(f"heads of {layer.head_size} in {dtype}", "--dtype bfloat16" if dtype == "float32" else other)
    if cache not in cache_dtypes:
        return line(f"--kv-cache-dtype {cache}", f"--kv-cache-dtype auto or fp8, or {default}")
    if cache in ("float16", "bfloat16") and cache != dtype:
        return line(f"a {cache} cache under a {dtype} model", "--kv-cache-dtype auto")
    if layer.use_pcp:
        return line("prefill context parallelism", "--tensor-parallel-size or --decode-context-parallel-size")
    if layer.use_rswa:
        return line("reference sliding windows (R-SWA)", other)
    if layer.use_mla and layer.has_sliding_window:
        return line("sliding windows in MLA layers", other)
    return None
