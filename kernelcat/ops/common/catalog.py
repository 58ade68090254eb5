"""The process's one catalog, bound to PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from kernelcat.alarms import BOARD
from kernelcat.compat import gpus, pytorch
from kernelcat.compiler import custom_ops
from kernelcat.guards import gradients, overlap
from kernelcat.ops.common import regions
from kernelcat.registry.catalog import Catalog
from kernelcat.registry.device import Device
from kernelcat.registry.handle import Kernel
from kernelcat.registry.host import Host
from kernelcat.registry.op import Op
from kernelcat.registry.spec import KernelBackend


@functools.cache
def describe(device: torch.device | None) -> Device:
    if device is None or device.type != "cuda":
        return Device("cpu" if device is None else device.type)
    card = gpus.properties(device)
    return Device("cuda" if card.sm else "hip", *card)


def _capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _like_a_kernel(reference: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(reference)
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad(), pytorch.without_autocast():
            return reference(*args, **kwargs)

    return run


def _has_memory(tensor: torch.Tensor) -> bool:
    try:
        storage = tensor.untyped_storage()
        return tensor.is_meta or not tensor.numel() or (storage.device.type != "meta" and storage.data_ptr() != 0)
    except RuntimeError:
        return False


def _unreadable(tensor: torch.Tensor) -> str | None:
    if tensor.is_neg():  # such as the `imag` of a conjugate, whose memory holds the other sign
        return "expected a tensor that holds its values, got a lazily negated one; pass its resolve_neg()"
    if _has_memory(tensor):
        return None
    if (kind := type(tensor)) in (torch.Tensor, torch.nn.Parameter):
        return "expected a dense tensor with storage, got one that has none or whose storage was freed"
    return f"expected a tensor with storage, got a {kind.__name__}, which has none; pass the tensor that it wraps"


def get_kernel(op: str, backend: KernelBackend | str | None = None, *, name: str | None = None) -> Kernel:
    """The handle for `op`, such as "paged_attention" or, in full, "attention.paged_attention".

    Pinned to a `backend`, or to one spec of it by `name`, it runs that or raises.
    """
    if torch.compiler.is_dynamo_compiling():
        return getattr(_Traced, _fetch(op, backend, name))
    return CATALOG.get_kernel(op, backend, name=name)


# A pickled handle names this function, so it goes by the name that will last.
get_kernel.__module__ = "kernelcat"

CATALOG = Catalog(
    Host(
        torch.Tensor,
        (torch.dtype, torch.device),
        describe,
        _capturing,
        _like_a_kernel,
        torch.compiler.is_compiling,
        custom_ops.traced,
        regions.non_finite,
        _unreadable,
        overlap.check_for,
        torch.is_grad_enabled,
        pytorch.any_requires_grad,
        gradients.forward_only,
        pytorch.dual_level,
        gradients.refuse_tangents,
        get_kernel,
        BOARD.raise_pending,
    )
)

list_kernels = CATALOG.list_kernels
register_kernel = CATALOG.register_kernel


def register_op(op: Op) -> Op:
    """Add an op, with its reference as the last fallback, and its custom op. Adding an equal op again does nothing."""
    op = CATALOG.register_op(op)
    custom_ops.define(op, CATALOG.get_kernel)
    return op


class _Traced:
    """Holds, as attributes, the handles that compiled functions ask for. The compiler can follow those."""


@pytorch.run_while_tracing
def _fetch(op: str, backend: KernelBackend | str | None, name: str | None) -> str:
    kernel = CATALOG.get_kernel(op, backend, name=name)
    setattr(_Traced, attribute := f"kernel_{id(kernel)}", kernel)
    return attribute
