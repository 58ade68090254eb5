"""attention.gated_rms_norm: the norm and the gate behind a recurrent layer."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, fail
from kernelcat.ops.common.dtypes import FLOATS, KERNEL_FLOATS, working_dtype
from kernelcat.ops.common.specs import register_triton
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.results import given_or, new_like
from kernelcat.registry.spec import Rule

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": torch.nn.functional.silu, "sigmoid": torch.sigmoid}


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    eps: float,
    *,
    activation: str = "silu",
    gate_first: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Return `norm(x) * weight * activation(gate)`, or with `gate_first`, `norm(x * activation(gate)) * weight`.

    `x` and `gate` are `[T, H, D]`, where H counts heads or Mamba-2's groups, and `weight` is `[D]` or `[H, D]`.
    `norm(y)` is `y / sqrt(mean(y * y) + eps)` over the last axis, and `activation` is "silu" or "sigmoid". The result
    is rounded once, to the dtype of `x`. It goes to `out` if that is given, which may be `x` or `gate`.
    """
    dtype = working_dtype(x)
    values, factor = x.to(dtype), _ACTIVATIONS[activation](gate.to(dtype))
    if gate_first:
        values = values * factor
    values = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps) * weight.to(dtype)
    return (x.new_empty(x.shape) if out is None else out).copy_(values if gate_first else values * factor)


def _check(a: Arguments) -> None:
    c = Checker(a)
    x = c.tensor("x", "T H D", FLOATS)
    if c["H"] < 1 or c["D"] < 1:
        fail("x", "at least one head, of width 1 or more", list(x.shape))
    c.tensor("gate", "T H D", FLOATS)
    c.tensor("weight", "D" if c.tensor("weight", None, FLOATS).dim() == 1 else "H D", FLOATS)
    if c.number("eps") < 0:
        fail("eps", "a number that is not negative", a.eps)
    if a.activation not in tuple(_ACTIVATIONS):
        fail("activation", "'silu' or 'sigmoid'", repr(a.activation))
    c.flags("gate_first")
    c.tensor("out", "T H D", x.dtype, optional=True, written=True)


GATED_RMS_NORM = register_op(
    Op(
        "attention.gated_rms_norm",
        gated_rms_norm,
        check=_check,
        writes=("out",),
        in_place=lambda a: [("out", "x"), ("out", "gate")],
        roles={"x": "x", "gate": "gate"},
        features=(
            Feature("sigmoid", lambda a: a.activation == "sigmoid", {"activation": "silu"}),
            Feature("gate_first", lambda a: a.gate_first, {"gate_first": False}),
        ),
        reference_graph_safe=True,
        returns=lambda a: given_or(a.out, new_like(a.x)),
        cases="kernelcat.ops.recurrent.cases.gated_rms_norm:CASES",
    )
)

register_triton(
    GATED_RMS_NORM,
    "recurrent.gated_norm:gated_rms_norm",
    KERNEL_FLOATS,
    features=GATED_RMS_NORM.feature_names,
    can_use=[Rule("a width of at most 16384", lambda a: a.x.shape[2] <= 16384)],
    description="One pass, any strides",
    batch_invariant=True,
)
