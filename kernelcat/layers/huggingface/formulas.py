"""Turn a mask function into a formula, by calling it on symbols.

Its closures cannot be inspected under `torch.compile`, but these calls can be traced.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "//": operator.floordiv,
    "%": operator.mod,
    "&": operator.and_,
    "|": operator.or_,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "~": operator.invert,
    "abs": operator.abs,
}


def _binary(op: str) -> Callable[[Formula, Any], Formula]:
    return lambda left, right: Formula(op, left, right)


def _reflected(op: str) -> Callable[[Formula, Any], Formula]:
    return lambda right, left: Formula(op, left, right)


class Formula:
    """An operator and its operands, which are formulas or constants.

    Beside Python's operators there are the variables "b", "h", "q" and "k" (the row, head, query and key), "true" and
    "false", and "[]", whose operands are a tensor and its indices. Anything else that is done to a formula raises.
    """

    device = None

    def __init__(self, op: str, *operands: Any) -> None:
        self.op, self.operands = op, operands

    __add__, __sub__, __floordiv__, __mod__ = _binary("+"), _binary("-"), _binary("//"), _binary("%")
    __radd__, __rsub__ = _reflected("+"), _reflected("-")
    __lt__, __le__, __gt__, __ge__ = _binary("<"), _binary("<="), _binary(">"), _binary(">=")
    __eq__, __ne__ = _binary("=="), _binary("!=")  # type: ignore[assignment]

    def __and__(self, other: Any) -> Any:
        return other if self.op == "true" else Formula("&", self, other)

    def __or__(self, other: Any) -> Any:
        return other if self.op == "false" else Formula("|", self, other)

    def __neg__(self) -> Formula:
        return Formula("-", 0, self)

    def __invert__(self) -> Formula:
        return Formula("~", self)

    def __abs__(self) -> Formula:
        return Formula("abs", self)

    abs = __abs__

    def __bool__(self) -> bool:
        raise TypeError("a formula has no truth value")

    # transformers' `and_masks` and `or_masks` start from these two.
    def new_ones(self, shape: Any, dtype: torch.dtype) -> Formula:
        return Formula("true")

    def new_zeros(self, shape: Any, dtype: torch.dtype) -> Formula:
        return Formula("false")

    def to(self, device: None) -> Formula:
        if device is not None:
            raise TypeError("a formula has no dtype or device")
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Formula:
        if function is torch.abs:
            return abs(args[0])
        # An index is never negative, so both ways of rounding agree on it.
        if function is torch.div and (kwargs or {}).get("rounding_mode") and is_variable(args[0], "q", "k"):
            return args[0] // args[1]
        raise TypeError("a formula cannot follow this function")


class _Lookups(TorchFunctionMode):
    """Lets formulas index tensors."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(index, Formula) for index in indices):
                if len(indices) != args[0].ndim or not all(isinstance(index, (Formula, int)) for index in indices):
                    raise TypeError("a formula can only look up single entries")
                return Formula("[]", args[0], *indices)
        return function(*args, **(kwargs or {}))


def formula_of(mask_function: Callable[..., Any]) -> Formula | None:
    """None if the function does something that a formula cannot."""
    try:
        with _Lookups():
            formula = mask_function(Formula("b"), Formula("h"), Formula("q"), Formula("k"))
    except Exception:
        return None
    return formula if isinstance(formula, Formula) else None


def is_variable(node: Any, *names: str) -> bool:
    return isinstance(node, Formula) and node.op in names


def is_entry(node: Any, *names: str) -> bool:
    """Whether `node` is a table's entry at the row and one of these variables."""
    if not (isinstance(node, Formula) and node.op == "[]" and len(node.operands) == 3):
        return False
    return is_variable(node.operands[1], "b") and is_variable(node.operands[2], *names)


def uses(node: Any, name: str) -> bool:
    return isinstance(node, Formula) and (node.op == name or any(uses(operand, name) for operand in node.operands))


def clauses_of(node: Any) -> list[Any]:
    """The conditions that must all hold."""
    if isinstance(node, Formula) and node.op == "&":
        return clauses_of(node.operands[0]) + clauses_of(node.operands[1])
    return [node]


def evaluate(node: Any, variables: dict[str, Tensor]) -> Any:
    if not isinstance(node, Formula):
        return node
    if len(node.operands) == 0:
        return variables[node.op]
    operands = [evaluate(operand, variables) for operand in node.operands]
    return operands[0][tuple(operands[1:])] if node.op == "[]" else _OPERATORS[node.op](*operands)
