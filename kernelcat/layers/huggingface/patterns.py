"""Recognise the masks that are options of `attention.attention`, among transformers' own mask functions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kernelcat.layers.huggingface.formulas import Formula, clauses_of, formula_of, is_entry, is_variable

_SAME_SEQUENCE = "(q' == k')"


@dataclass
class Pattern:
    """The conditions under which a query sees a key. All must hold."""

    causal: bool = False
    window: int = 0  # the keys in sight, the query's own among them; 0 for all
    chunk: int = 0
    chunk_origins: torch.Tensor | None = None  # [batch]: where each row's first chunk begins
    packed: bool = False  # a row holds several sequences, which do not see each other


def _spelled(node: Any) -> tuple[str, tuple[Any, ...]]:
    """A formula as text, and its constants.

    `#` stands for the next constant, `q'` and `k'` for a table's entries at those indices, and `?` for anything else.
    """
    if not isinstance(node, Formula):
        return ("#", (node,)) if isinstance(node, int) else ("?", ())
    if len(node.operands) == 0:
        return node.op, ()
    if is_entry(node, "q", "k"):
        return f"{node.operands[2].op}'", ()
    if len(node.operands) != 2:
        return "?", ()
    if node.op == "[]":
        return ("#[b]", node.operands[:1]) if is_variable(node.operands[1], "b") else ("?", ())
    (left, left_constants), (right, right_constants) = _spelled(node.operands[0]), _spelled(node.operands[1])
    return f"({left} {node.op} {right})", left_constants + right_constants


def is_same_sequence(clause: Any) -> bool:
    """Whether a clause has the form of the one that transformers adds for packed sequences."""
    return _spelled(clause)[0] == _SAME_SEQUENCE


def recognise(mask_function: Callable[..., Any]) -> Pattern | None:
    """The pattern of one of transformers' own mask functions, or None unless every clause of it is a known one."""
    clauses = clauses_of(formula_of(mask_function))
    pattern = Pattern(packed=any(is_same_sequence(clause) for clause in clauses))
    for clause in clauses:
        spelling, constants = _spelled(clause)
        # Packed tokens are compared by their position ids, which within a sequence differ as their indices do.
        text = spelling.replace("'", "") if pattern.packed else spelling
        if text == "(k <= q)":
            pattern.causal = True
        elif text == "(k > (q - #))" and not pattern.window and constants[0] > 0:
            pattern.window = constants[0]
        elif text == "(((k - #[b]) // #) == ((q - #[b]) // #))" and not pattern.chunk:
            origins, size, query_origins, query_size = constants
            if origins is not query_origins or size != query_size or size < 1:
                return None
            pattern.chunk, pattern.chunk_origins = size, origins
        elif spelling != _SAME_SEQUENCE and not (text == "(q >= #)" and constants[0] == 0):
            return None
    return pattern if pattern.causal or not (pattern.window or pattern.chunk) else None
