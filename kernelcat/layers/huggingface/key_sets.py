"""Solve a mask's formula for the key, which gives each query's keys in memory that grows with the tokens alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelcat.layers.huggingface.formulas import (
    Formula,
    clauses_of,
    evaluate,
    formula_of,
    is_entry,
    is_variable,
    uses,
)
from kernelcat.layers.huggingface.patterns import is_same_sequence

FAR = 2**30 + 2**29
"""Further than any key is from a query, and than the widest window that the kernels count.

An index plus this must fit in 32 bits, in which Inductor computes with the values of `torch.arange` of any dtype.
"""

# Each comparison as bounds `sign * (left - right) <= limit`.
_BOUNDS = {"<=": [(1, 0)], "<": [(1, -1)], ">=": [(-1, 0)], ">": [(-1, -1)], "==": [(1, 0), (-1, 0)]}


class Match(NamedTuple):
    """A key is visible only to the queries that have its label, such as the number of an image."""

    keys: Tensor
    queries: Tensor


class KeySet(NamedTuple):
    """The keys that meet all of these conditions. Tensors broadcast to `[batch, queries]` or `[batch, keys]`."""

    lowest: int = -FAR  # of the key's index minus the query's
    highest: int = FAR
    starts: tuple[Tensor, ...] = ()  # the key's index is at least each of these
    ends: tuple[Tensor, ...] = ()  # and below each of these
    matches: tuple[Match, ...] = ()

    def is_window(self) -> bool:
        return len(self.starts) + len(self.ends) + len(self.matches) == 0


def _common(a: KeySet, b: KeySet) -> KeySet:
    lowest, highest = max(a.lowest, b.lowest), min(a.highest, b.highest)
    return KeySet(lowest, highest, a.starts + b.starts, a.ends + b.ends, a.matches + b.matches)


def _union(sets: list[KeySet]) -> list[KeySet]:
    """The same keys, with windows that touch joined."""
    joined: list[KeySet] = []
    for new in sets:
        if new.lowest > new.highest:
            continue
        last = joined[-1] if joined else new
        touches = new.lowest <= last.highest + 1 and last.lowest <= new.highest + 1
        if joined and touches and new.is_window() and last.is_window():
            joined[-1] = KeySet(min(last.lowest, new.lowest), max(last.highest, new.highest))
        else:
            joined.append(new)
    return joined


class _Linear(NamedTuple):
    """`slope * position + rest`, for the query's position. With the slope 1 and an integer, it is a window's edge."""

    slope: int
    rest: Any

    def plus(self, other: _Linear, times: int) -> _Linear:
        return _Linear(self.slope + times * other.slope, self.rest + times * other.rest)


class _Unsolved(Exception):
    pass


class _Solver:
    """`q [1, queries]` and `k [1, keys]` hold the indices. With `position_ids`, the formula compares those instead."""

    def __init__(self, rows: Tensor, q: Tensor, k: Tensor, position_ids: Tensor | None, foreign: bool) -> None:
        self._variables = {"b": rows, "h": rows.new_zeros(()), "q": q, "k": k}
        self._q, self._k, self._position_ids = q, k, position_ids
        # A foreign function could imitate the packing clause, but not if it is given position ids instead of indices.
        self._knows_packing = not foreign or position_ids is not None
        self._position = q if position_ids is None else position_ids[rows, q]

    def solve(self, node: Any) -> list[KeySet]:
        """Sets whose union is the keys for which `node` holds."""
        op = node.op if isinstance(node, Formula) else ""
        if op == "|":
            return _union(self.solve(node.operands[0]) + self.solve(node.operands[1]))
        if op == "&":
            left, right = node.operands
            packs = self._knows_packing and is_same_sequence(right) and not self._is_position(right.operands[0], "q")
            narrowing = [self._same_sequence(right)] if packs else self.solve(right)
            return _union([_common(a, b) for a in self.solve(left) for b in narrowing])
        if op == ">=" and is_variable(node.operands[0], "q") and type(node.operands[1]) is int and not node.operands[1]:
            return [KeySet()]  # how transformers says "every key"
        if not uses(node, "k"):
            return [KeySet(ends=(torch.where(self._truth(node), FAR, -FAR),))]
        if op in _BOUNDS and self._is_monotonic(difference := node.operands[0] - node.operands[1]):
            found = KeySet()
            for sign, limit in _BOUNDS[op]:
                found = _common(found, self._bounded(difference, sign, _Linear(0, limit)))
            return [found]
        if not uses(node, "q"):
            return [KeySet(matches=(Match(self._truth(node), torch.ones_like(self._q)),))]
        if op == "==":
            of_keys, of_queries = node.operands if uses(node.operands[0], "k") else node.operands[::-1]
            if not uses(of_keys, "q") and not uses(of_queries, "k"):
                return [KeySet(matches=(Match(self._integers(of_keys), self._integers(of_queries)),))]
        raise _Unsolved

    def _same_sequence(self, clause: Formula) -> KeySet:
        """transformers numbers a row's packed sequences in order, so each is one run of keys."""
        of_queries, of_keys = (self._integers(side).contiguous() for side in clause.operands)
        start, end = (torch.searchsorted(of_keys, of_queries, right=right) + self._k[0, 0] for right in (False, True))
        return KeySet(starts=(start,), ends=(end,))

    def _is_position(self, node: Any, name: str) -> bool:
        if self._position_ids is None:
            return is_variable(node, name)
        return is_entry(node, name) and node.operands[0] is self._position_ids

    def _is_monotonic(self, node: Formula) -> bool:
        """Whether `node` is the key's position after additions, subtractions, divisions and absolute values."""
        if self._is_position(node, "k"):
            return True
        inner = [operand for operand in node.operands if uses(operand, "k")]
        divides = node.op == "//" and isinstance(node.operands[1], int) and node.operands[1] > 0
        return (divides or node.op in ("+", "-", "abs")) and len(inner) == 1 and self._is_monotonic(inner[0])

    def _bounded(self, node: Formula, sign: int, limit: _Linear) -> KeySet:
        """The keys with `sign * node <= limit`, found by undoing one operator at a time."""
        if self._is_position(node, "k"):
            if limit.slope == sign and isinstance(limit.rest, int):
                return KeySet(highest=limit.rest) if sign > 0 else KeySet(lowest=-limit.rest)
            # Within a packed sequence, indices and positions differ by the same amount for the query and the key.
            edge = sign * (limit.slope * self._position + limit.rest) + (self._q - self._position)
            return KeySet(ends=(edge + 1,)) if sign > 0 else KeySet(starts=(edge,))
        if node.op == "abs":
            if sign < 0:
                raise _Unsolved
            return _common(self._bounded(node.operands[0], 1, limit), self._bounded(node.operands[0], -1, limit))
        left, right = node.operands
        if node.op == "//":
            return self._bounded(left, sign, _Linear(0, right - 1 if sign > 0 else 0).plus(limit, right))
        right_sign = sign if node.op == "+" else -sign
        if uses(left, "k"):
            return self._bounded(left, sign, limit.plus(self._linear(right), -right_sign))
        return self._bounded(right, right_sign, limit.plus(self._linear(left), -sign))

    def _linear(self, node: Any) -> _Linear:
        if self._is_position(node, "q"):
            return _Linear(1, 0)
        if isinstance(node, Formula) and node.op in ("+", "-"):
            return self._linear(node.operands[0]).plus(self._linear(node.operands[1]), 1 if node.op == "+" else -1)
        if isinstance(node, float) and node == math.inf:
            return _Linear(0, FAR)
        return _Linear(0, node if isinstance(node, int) else self._integers(node))

    def _tensor(self, node: Any) -> Tensor:
        if not _has_only_scalars(node) or not isinstance(value := evaluate(node, self._variables), Tensor):
            raise _Unsolved
        return value.to(self._q.device)

    def _integers(self, node: Any) -> Tensor:
        if (value := self._tensor(node)).is_floating_point():
            raise _Unsolved
        return value.long()

    def _truth(self, node: Any) -> Tensor:
        if (value := self._tensor(node)).dtype != torch.bool:
            raise _Unsolved
        return value


def _has_only_scalars(node: Any) -> bool:
    """A tensor that is not looked up in would broadcast against axes that the solver does not have."""
    if not isinstance(node, Formula):
        return isinstance(node, (int, float)) or (isinstance(node, Tensor) and node.ndim == 0)
    operands = node.operands[1:] if node.op == "[]" else node.operands
    return node.op not in ("true", "false") and all(_has_only_scalars(operand) for operand in operands)


def _position_ids(formula: Formula) -> Tensor | None:
    """The table through which transformers gives packed tokens to its own function, which comes first in a formula."""
    if not is_same_sequence(clauses_of(formula)[-1]):
        return None
    node: Any = formula
    while isinstance(node, Formula) and node.operands and node.op != "[]":
        node = node.operands[0]
    return node.operands[0] if is_entry(node, "q", "k") else None


def key_sets(
    mask_function: Callable[..., Any], rows: Tensor, q: Tensor, k: Tensor, *, foreign: bool
) -> list[KeySet] | None:
    """Sets whose union is the visible keys, or None if the function has no such form.

    `rows [batch, 1]`, `q [1, queries]` and `k [1, keys]` are the indices. A `foreign` function includes one from
    outside transformers' masking module, whose labels may lie in any order.
    """
    if (formula := formula_of(mask_function)) is None:
        return None
    try:
        return _Solver(rows, q, k, _position_ids(formula), foreign).solve(formula)
    except _Unsolved:
        return None
