"""Declaring an op that only moves integers or bits: one reference and one Triton launcher, both exact."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.specs import register_triton
from kernelcat.registry.op import Op


def exact_op(reference: Callable[..., Any], **fields: Any) -> Op:
    """Register the op of a reference in `ops/<family>/<module>.py`.

    Its cases are the reference's name in capitals, in `ops/<family>/cases/<module>.py`.
    """
    family, _, module = reference.__module__.rpartition(".")
    cases = f"{family}.cases.{module}:{reference.__name__.upper()}"
    return register_op(Op(f"attention.{reference.__name__}", reference, cases=cases, **fields))


def exact_kernel(op: Op, description: str, **fields: Any) -> None:
    """Register the launcher of the reference's name in `kernels/triton/<family>/<module>.py`."""
    target = f"{op.reference.__module__.removeprefix('kernelcat.ops.')}:{op.reference.__name__}"
    defaults: dict[str, Any] = {"batch_invariant": True}
    register_triton(op, target, description=description, **defaults | fields)


def declare(reference: Callable[..., Any], description: str, *, honours: Collection[str] = (), **fields: Any) -> None:
    """Register both, for an op that never reads device values on the host.

    `fields` are those of `Op`, and `honours` names the features that the kernel has.
    """
    exact_kernel(exact_op(reference, reference_graph_safe=True, **fields), description, features=honours)
