"""The private names of PyTorch, other than its compiler's. Importing this module does not import the compiler."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

_Function = TypeVar("_Function", bound=Callable[..., Any])

# For each call. The public forms take much of its host time. A build for the CPU lacks the first two.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
any_requires_grad = torch._C._any_requires_grad
without_autocast = torch._C._DisableAutocast
# -1 outside `forward_ad.dual_level` and `torch.func.jvp`, where no tensor has a tangent.
dual_level: Callable[[], int] = functools.partial(getattr, forward_ad, "_current_level")

# The public forms of these three import the compiler, which takes seconds.
set_deterministic = torch._C._set_deterministic_algorithms
never_compiled = torch._disable_dynamo


def run_while_tracing(function: _Function) -> _Function:
    """The compiler is to run `function` and keep its result, as with `torch.compiler.assume_constant_result`."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def break_graph(reason: str) -> None:
    """Only for code that the compiler traces."""
    torch._dynamo.graph_break(msg=reason)


def is_compiler_imported() -> bool:
    return "torch._dynamo" in sys.modules


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def dynamic_int(value: int) -> int:
    """A number that the compiler takes as a symbol. Older versions lack it, and learn from the first change."""
    return getattr(torch.fx.experimental.sym_node, "DynamicInt", int)(value)


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def storage_at(address: int, device: torch.device, size: int) -> Any:
    """An untyped storage of `size` bytes that something else owns."""
    return torch._C._construct_storage_from_data_pointer(address, device, size)


def has_forward_pre_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


# Autograd's records of views and hooks.
keeping_versions = torch.autograd._unsafe_preserve_version_counter
_ORDINARY_VIEW = torch._C._autograd.CreationMeta.DEFAULT


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def was_changed(tensor: Tensor) -> bool:
    """Whether an operation may have written to it or its base. A tensor made for inference keeps no count."""
    return tensor.is_inference() or tensor._version > 0


def is_ordinary_view(view: Tensor) -> bool:
    """Autograd restricts other views: those from `unbind` or `split`, and those taken under `no_grad`."""
    return torch._C._autograd._get_creation_meta(view) == _ORDINARY_VIEW


def make_ordinary_view(view: Tensor) -> None:
    torch._C._autograd._set_creation_meta(view, _ORDINARY_VIEW)


def is_result_of(function: type[torch.autograd.Function], tensor: Tensor) -> bool:
    return isinstance(tensor.grad_fn, function._backward_cls)


def backward_hooks(tensor: Tensor) -> Iterable[Callable[..., Any]]:
    return (tensor._backward_hooks or {}).values()
