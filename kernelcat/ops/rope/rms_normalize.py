"""attention.rms_normalize_triton: RMS norm in place."""

from __future__ import annotations

from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, fail
from kernelcat.ops.common.dtypes import FLOATS, KERNEL_FLOATS
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.rope.contract import check_eps
from kernelcat.ops.rope.formula import rms
from kernelcat.registry.op import Arguments, Feature, Op


def rms_normalize_triton(x: Tensor, eps: float, weight: Tensor | None = None) -> Tensor:
    """Overwrite `x [..., D]` with x / sqrt(mean(x²) + eps) · weight, rounded once, and return it.

    `weight` is `[D]` in any float dtype, or None for ones. All strides are free.
    """
    return x.copy_(rms(x, eps, weight))


def _check(arguments: Arguments) -> None:
    c = Checker(arguments)
    x = c.tensor("x", None, FLOATS, written=True)
    if x.dim() == 0:
        fail("x", "shape [..., D]", [])
    c["D"] = x.shape[-1]
    check_eps(c, "eps")
    c.tensor("weight", "D", FLOATS, optional=True)


RMS_NORMALIZE = register_op(
    Op(
        "attention.rms_normalize_triton",
        rms_normalize_triton,
        check=_check,
        writes=("x",),
        roles={"x": "x"},
        features=(Feature("weight", lambda a: a.weight is not None, {"weight": None}),),
        reference_graph_safe=True,
        returns=lambda a: a.x,
        cases="kernelcat.ops.rope.cases.rms_normalize:CASES",
    )
)

register_triton(
    RMS_NORMALIZE,
    "rope.norm:rms_normalize",
    KERNEL_FLOATS,
    features={"weight"},
    description="Several rows a program; any row length and strides",
    batch_invariant=True,
)
