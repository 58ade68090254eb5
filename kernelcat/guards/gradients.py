"""No op computes gradients. A backward pass that reaches a result raises, so that none goes missing in silence."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from kernelcat.compat import pytorch
from kernelcat.compat.pytorch import base_of
from kernelcat.registry.host import tensors_in
from kernelcat.registry.op import Op
from kernelcat.registry.results import map_parts


def refuse(op: str, *_: Any) -> NoReturn:
    raise NotImplementedError(f"{op} is forward only, and computes no gradients; detach its results to go round it")


def refuse_tangents(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """In forward mode there is no later pass in which to raise, and a result without a tangent counts as constant."""
    for _, tensor in tensors_in(Tensor, "", [*args, *kwargs.values()], op.attributes):
        if unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(f"{op.name} computes no derivatives in forward mode; detach its arguments")


class _ForwardOnly(torch.autograd.Function):
    """Puts `result` into the autograd graph behind `inputs`, in place."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, op: str, *inputs: Tensor) -> Tensor:
        ctx.op = op
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        refuse(ctx.op)


# The compiler traces a backward pass along with the forward one, so there the error must come from an op that runs.
_LIBRARY = torch.library.Library("kernelcat", "FRAGMENT")
_LIBRARY.define("refuse_backward(str op, Tensor gradient) -> Tensor")
_LIBRARY.impl("refuse_backward", refuse, "CompositeExplicitAutograd")
torch.library.register_fake("kernelcat::refuse_backward", lambda op, gradient: gradient.new_empty(()), lib=_LIBRARY)


class _ForwardOnlyCopy(torch.autograd.Function):
    """The same for a copy of `result`, in a form that the compiler can trace."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, name: str, *inputs: Tensor) -> Tensor:
        ctx.op, ctx.shapes = name, [tensor.shape for tensor in inputs]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        refused = torch.ops.kernelcat.refuse_backward(ctx.op, gradient)
        return None, None, *(refused.expand(shape) for shape in ctx.shapes)


def refusing_backward(result: Tensor, name: str, inputs: Iterable[object]) -> Tensor:
    """The new `result` of the op or layer `name`, which raises in a backward pass to any of `inputs`."""
    sources: list[Tensor] = []
    for tensor in inputs:
        # The compiler refuses to pass one tensor twice.
        if isinstance(tensor, Tensor) and tensor.requires_grad and not any(tensor is other for other in sources):
            sources.append(tensor)
    return _ForwardOnlyCopy.apply(result, name, *sources) if sources and result.is_floating_point() else result


def _mark_written(op: str, tensor: Tensor, inputs: Sequence[Tensor]) -> None:
    """It marks the whole tensor that `tensor` is a view of, as PyTorch's in-place ops do."""
    base = base_of(tensor)
    if not base.requires_grad and not tensor.requires_grad:
        # After a change of version, PyTorch would refuse to use the other views from an `unbind`, such as other layers.
        has_siblings = tensor is not base and not pytorch.is_ordinary_view(tensor)
        with pytorch.keeping_versions((base,) if has_siblings else ()):
            _ForwardOnly.apply(base, op, *inputs)
    elif not pytorch.is_result_of(_ForwardOnly, base):
        # PyTorch lets no leaf, and no view from `split`, join the graph in place. Nor should a cache's graph grow.
        holder = base if base.requires_grad else tensor
        if not any(getattr(hook, "func", None) is refuse for hook in pytorch.backward_hooks(holder)):
            holder.register_hook(functools.partial(refuse, op))


def _follow_base(view: Tensor) -> None:
    """Let a view see that its base has been marked, even one from `unbind` or from within `no_grad`."""
    pytorch.make_ordinary_view(view)
    if view.requires_grad and view.grad_fn is None:
        with pytorch.keeping_versions(view):
            torch.autograd.graph.increment_version(view)
            _ = view.grad_fn  # which is derived afresh after a change of version


def forward_only(op: Op, runner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a call of which an input requires gradients, and mark what it returns and writes."""
    arguments = op.bind(args, kwargs)
    call: Mapping[str, Any] = vars(arguments)
    tensors = [tensor for name, value in call.items() for _, tensor in tensors_in(Tensor, name, value, op.attributes)]
    inputs = [
        base_of(tensor) if base_of(tensor).requires_grad else tensor for tensor in tensors if tensor.requires_grad
    ]
    written = [call[name] for name in op.written(arguments) if isinstance(call[name], Tensor)]
    versioned = tuple(tensor for tensor in written if not tensor.is_inference())
    # A kernel leaves a tensor's version alone. If a reference did not, autograd would refuse the tensor's other views.
    with torch.no_grad(), pytorch.keeping_versions(versioned):
        result = runner(*args, **kwargs)

    for name in op.writes:
        if any(call[name] is tensor for tensor in versioned) and call[name].is_floating_point():
            _mark_written(op.name, call[name], inputs)
    marked = {id(base_of(tensor)) for tensor in versioned}
    for tensor in tensors:
        if base_of(tensor) is not tensor and id(base_of(tensor)) in marked:
            _follow_base(tensor)

    def marked_result(part: Any) -> Any:
        if not isinstance(part, Tensor) or not part.is_floating_point() or any(part is tensor for tensor in tensors):
            return part
        return _ForwardOnly.apply(part.detach(), op.name, *inputs)

    return map_parts(marked_result, result)
