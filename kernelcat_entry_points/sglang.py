"""Gives SGLang the name kernelcat. The backend behind it is imported only when that name is chosen."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

NAME = "kernelcat"
_PACKAGE = "kernelcat.engines.sglang"
_FLAGS = (
    "attention_backend",
    "prefill_attention_backend",
    "decode_attention_backend",
    "speculative_draft_attention_backend",
)
# The steps in which SGLang resolves its settings, and what of `settings` runs around each. The first step is also
# where an older SGLang is refused.
_STEPS = {
    "handle_mega_moe": "check_flags",
    "handle_model_specific_adjustments": "adjust_to_model",
    "handle_speculative_decoding": "as_triton",
    "handle_page_major_kv_layout": "as_triton",
    "handle_unified_memory_pool": "as_triton",
    "validate_deepep_v2_dispatch_token_budget": "check_outcome",
}


def register() -> None:
    """The `sglang.srt.plugins` entry point, which runs in each of SGLang's processes."""
    # A version that lacks some of this must start as usual. It rejects the name by itself, or the first step does.
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        from sglang.srt.arg_groups import choices
        from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
        from sglang.srt.layers.attention.attention_registry import register_attention_backend

        _add_name(choices)
        for step, wrapper in _STEPS.items():
            register_resolution_hook(step)(functools.partial(_if_chosen, wrapper))
        register_attention_backend(NAME)(_create_backend)


def _add_name(choices: Any) -> None:
    choices.add_attention_backend_choices([NAME])
    choices.add_draft_attention_backend_choices([NAME])
    choices.add_deterministic_attention_backend_choices([NAME])
    choices.add_radix_supported_deterministic_attention_backend_choices([NAME])
    choices.add_chunked_prefix_cache_attention_backend(NAME)


def _create_backend(runner: Any) -> Any:
    return importlib.import_module(f"{_PACKAGE}.factory").create_backend(runner)


def _if_chosen(wrapper: str, server_args: Any, step: Callable[[Any], None]) -> None:
    if any(getattr(server_args, flag, None) == NAME for flag in _FLAGS):
        getattr(importlib.import_module(f"{_PACKAGE}.settings"), wrapper)(server_args, step)
    else:
        step(server_args)
