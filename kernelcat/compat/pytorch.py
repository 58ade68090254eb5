"""The private names of PyTorch that eager calls use. Importing this module does not import the compiler."""

from __future__ import annotations

from collections.abc import Callable

import torch

# `torch.cuda.current_device` and `current_stream` take much of a launch's host time. A build for the CPU lacks these.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
