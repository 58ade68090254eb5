"""The meaning of the op example.output_gate."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from kernelcat import Feature, Op


def output_gate(x: Tensor, gate: Tensor, swish: bool = False) -> Tensor:
    """Return `x * sigmoid(gate)`, or with `swish`, `x * gate * sigmoid(gate)`. Both have one shape and dtype."""
    factor = gate.double().sigmoid() * (gate if swish else 1)
    return (x * factor).to(x.dtype)


def _check(a: Any) -> None:
    if not isinstance(a.x, Tensor) or not a.x.is_floating_point():
        raise TypeError("x: expected a floating-point tensor")
    if not isinstance(a.gate, Tensor) or (a.gate.shape, a.gate.dtype) != (a.x.shape, a.x.dtype):
        raise ValueError(f"gate: expected a tensor like x, {a.x.dtype}{list(a.x.shape)}")


OUTPUT_GATE = Op(
    "example.output_gate",
    output_gate,
    check=_check,
    features=[Feature("swish", lambda a: a.swish, {"swish": False})],
    reference_graph_safe=True,
    cases="kernelcat_example.cases:CASES",
)
