"""Loads FlashInfer's compiled modules ahead of a launch. FlashInfer builds a missing one, which takes minutes."""

from __future__ import annotations

import importlib
import inspect
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

_lock = threading.Lock()
_failures: dict[tuple[Any, ...], str | None] = {}


def arguments_of(adapter: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> SimpleNamespace:
    """A call's arguments by name, for the adapter's `prepare`."""
    bound = inspect.signature(adapter).bind(*args, **kwargs)
    bound.apply_defaults()
    return SimpleNamespace(**bound.arguments)


def _cause(error: Exception) -> str:
    """One line. A failed build's message is the compiler's whole log."""
    if type(error).__name__ == "MissingJITCacheError":
        return "it is not prebuilt, and FLASHINFER_DISABLE_JIT is set"
    lines = str(error).strip().splitlines() or [""]
    telling = next((line for line in lines if re.search(r"\berror\b ?:|not found", line)), lines[0])
    return f"{type(error).__name__}: {telling.strip()[:200]}"


def load(description: str, module: str, getter: str, *arguments: Any) -> None:
    """Call one of FlashInfer's module getters, which keeps what it loads. Both outcomes are remembered."""
    key = (module, getter, *arguments)
    if key not in _failures:
        with _lock:
            if key not in _failures:
                try:
                    getattr(importlib.import_module(f"flashinfer.{module}"), getter)(*arguments)
                    _failures[key] = None
                except Exception as error:
                    _failures[key] = _cause(error)
    if failure := _failures[key]:
        raise RuntimeError(f"FlashInfer's {description} module: {failure}")


def load_attention(
    dtype: torch.dtype, kv_dtype: torch.dtype, dim: int, v_dim: int, *, window: bool = False, cap: float = 0.0
) -> None:
    capped = bool(cap > 0)
    dtypes = "/".join(dict.fromkeys(str(d).removeprefix("torch.") for d in (dtype, kv_dtype)))
    description = f"fa2 {dtypes} {dim}/{v_dim}" + " window" * window + " cap" * capped
    # As `plan` passes them, so that it finds this module in the getter's cache. The rest are off: positional
    # encoding, fp16 score sums and per-token scales.
    arguments = (dtype, kv_dtype, dtype, torch.int32, dim, v_dim, 0, window, capped, False, False)
    load(description, "prefill", "get_batch_prefill_module", "fa2", *arguments)


def load_for_qkv(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, **__: Any) -> None:
    load_attention(q.dtype, k.dtype, q.shape[-1], v.shape[-1])


def load_merge(*_: Any, **__: Any) -> None:
    load("merge", "cascade", "get_cascade_module")


def load_rope(*_: Any, **__: Any) -> None:
    load("RoPE", "rope", "get_rope_module")


def load_page(*_: Any, **__: Any) -> None:
    load("cache", "page", "get_page_module")


def load_norm(*_: Any, **__: Any) -> None:
    load("norm", "norm", "get_norm_module")
