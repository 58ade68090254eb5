"""Where this machine can run kernels: on its GPU, or in Triton's interpreter."""

from __future__ import annotations

import os
import sys

import torch


def local_device() -> str:
    """Where this machine runs kernels, as PyTorch names it."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def interpret_without_a_gpu() -> None:
    """Triton reads its setting once, on import, which loading a plug-in or an op's cases may cause."""
    if local_device() == "cpu" and sys.modules.get("triton") is None:
        os.environ["TRITON_INTERPRET"] = "1"
