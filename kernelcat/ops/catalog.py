"""The process's one catalog, bound to PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from kernelcat.registry.catalog import Catalog
from kernelcat.registry.device import Device
from kernelcat.registry.host import Host


@functools.cache
def describe(device: torch.device | None) -> Device:
    if device is None or device.type != "cuda":
        return Device("cpu" if device is None else device.type)
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        gfx = getattr(card, "gcnArchName", "").partition(":")[0]
        return Device("hip", None, card.shared_memory_per_block, card.multi_processor_count, card.name, gfx)
    return Device(
        "cuda", (card.major, card.minor), card.shared_memory_per_block_optin, card.multi_processor_count, card.name
    )


def _capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _like_a_kernel(reference: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(reference)
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad(), torch._C._DisableAutocast():
            return reference(*args, **kwargs)

    return run


CATALOG = Catalog(Host(torch.Tensor, (torch.dtype, torch.device), describe, _capturing, _like_a_kernel))

get_kernel = CATALOG.get_kernel
list_kernels = CATALOG.list_kernels
register_kernel = CATALOG.register_kernel
register_op = CATALOG.register_op
