"""Softmax attention over packed requests and slot lists."""

from __future__ import annotations

from typing import Any

from kernelcat.ops.slots.qsa import can_use_kda_qwen38_qsa_sm121, qwen38_qsa_sm121_varlen
from kernelcat.registry.targets import resolve

__all__ = ["can_use_kda_qwen38_qsa_sm121", "qwen38_qsa_sm121_varlen", "relative_bias"]

RELATIVE_BIAS = "kernelcat.kernels.triton.attention.core.score_mods:relative_bias"


def __getattr__(name: str) -> Any:
    if name == "relative_bias":  # a Triton function, so it is imported only when asked for
        return resolve(RELATIVE_BIAS)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
