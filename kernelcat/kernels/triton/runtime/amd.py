"""What differs when the portable kernels are compiled for an AMD card. They have never run on one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
import triton.language as tl

from kernelcat.kernels.triton import INTERPRETED

_is_target: ContextVar[bool] = ContextVar("amd", default=bool(torch.version.hip) and not INTERPRETED)
is_target = _is_target.get
"""Whether kernels are being compiled for an AMD card."""

_NVIDIA_OPTIONS = ("launch_pdl", "maxnreg")


@contextlib.contextmanager
def targeted(amd: bool) -> Iterator[None]:
    """For compiling for a card that is absent."""
    token = _is_target.set(amd)
    try:
        yield
    finally:
        _is_target.reset(token)


def launch_options(options: dict[str, Any]) -> dict[str, Any]:
    """NVIDIA's launch options, as AMD's compiler takes them."""
    return {name: value for name, value in options.items() if name not in _NVIDIA_OPTIONS} | {
        # A wave has 64 threads. With half as many, each thread gets the share of a tile that it was written for.
        "num_warps": max(options.get("num_warps", 4) // 2, 1),
        # Our fp32 products ask for tf32x3 to keep their precision. Once that is allowed, AMD's compiler multiplies
        # them in full fp32, as it does for every precision but tf32.
        "allowed_dot_input_precisions": ("ieee", "tf32x3"),
    }


class OnNvidia(tl.constexpr):
    """Whether device code is being compiled for NVIDIA. It follows the target, since one process may have several."""

    def __init__(self) -> None:
        super().__init__(not INTERPRETED)

    @property
    def value(self) -> bool:
        return self._is_compiled and not is_target()

    @value.setter
    def value(self, is_compiled: bool) -> None:
        self._is_compiled = is_compiled

    def __repr__(self) -> str:
        """Triton hashes this once for all targets, and adds the target to each key of its cache."""
        return f"constexpr[{self._is_compiled}]"
