"""Find out what a mask function means, by calling it on symbols and reading the formula that comes back.

Its closures cannot be inspected under `torch.compile`, but these calls can be traced.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


@dataclass
class Pattern:
    """The conditions under which a query sees a key. All must hold."""

    causal: bool = False
    window: int = 0  # the keys in sight, the query's own among them; 0 for all
    chunk: int = 0
    chunk_origins: torch.Tensor | None = None  # [batch]: where each row's first chunk begins
    packed: bool = False  # a row holds several sequences, which do not see each other


def _binary(symbol: str) -> Callable[[_Term, Any], _Term]:
    def apply(left: _Term, right: Any) -> _Term:
        if not isinstance(right, _Term):
            right = _Term("#" if isinstance(right, int) else "?", (right,))
        return _Term(f"({left.text} {symbol} {right.text})", left.constants + right.constants)

    return apply


class _Term:
    """A formula in the row `b`, the query `q` and the key `k`.

    `#` stands for the next of `constants`, `q'` and `k'` for a table's entries at those indices, and `?` for anything
    else. A conjunction lists its parts in `clauses`.
    """

    device = None

    def __init__(self, text: str, constants: tuple[Any, ...] = (), clauses: tuple[_Term, ...] | None = None) -> None:
        self.text, self.constants, self.clauses = text, constants, clauses

    __sub__, __floordiv__, __or__ = _binary("-"), _binary("//"), _binary("|")
    __le__, __gt__, __ge__ = _binary("<="), _binary(">"), _binary(">=")
    __eq__ = _binary("==")  # type: ignore[assignment]

    def __and__(self, other: _Term) -> _Term:
        return _Term("?", clauses=self.parts() + other.parts())

    def __abs__(self) -> _Term:
        return _Term("?")

    def __bool__(self) -> bool:
        raise TypeError("a symbol has no truth value")

    def parts(self) -> tuple[_Term, ...]:
        return (self,) if self.clauses is None else self.clauses

    def new_ones(self, shape: Any, dtype: torch.dtype) -> _Term:
        return _Term("?", clauses=())

    def new_zeros(self, shape: Any, dtype: torch.dtype) -> _Term:
        return _Term("?")

    def to(self, device: Any) -> _Term:
        return self


class _Lookups(TorchFunctionMode):
    """Lets symbols index tensors."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.Tensor.__getitem__:
            return function(*args, **(kwargs or {}))
        table, index = args
        names = [i.text if isinstance(i, _Term) else "?" for i in (index if isinstance(index, tuple) else (index,))]
        if names == ["b"]:
            return _Term("#[b]", (table,))
        return _Term(f"{names[1]}'" if names in (["b", "q"], ["b", "k"]) else "?")


def recognise(mask_function: Callable[..., Any]) -> Pattern | None:
    """The pattern of one of transformers' own mask functions, or None unless every clause of it is a known one."""
    try:
        with _Lookups():
            clauses = mask_function(_Term("b"), _Term("h"), _Term("q"), _Term("k")).parts()
    except Exception:  # It does something that symbols cannot.
        return None
    pattern = Pattern(packed="(q' == k')" in [clause.text for clause in clauses])
    for clause in clauses:
        # Packed tokens are compared by their position ids, which within a sequence differ as their indices do.
        text, constants = clause.text.replace("'", "") if pattern.packed else clause.text, clause.constants
        if text == "(k <= q)":
            pattern.causal = True
        elif text == "(k > (q - #))" and not pattern.window and constants[0] > 0:
            pattern.window = constants[0]
        elif text == "(((k - #[b]) // #) == ((q - #[b]) // #))" and not pattern.chunk:
            origins, size, query_origins, query_size = constants
            if origins is not query_origins or size != query_size or size < 1:
                return None
            pattern.chunk, pattern.chunk_origins = size, origins
        elif clause.text != "(q' == k')" and not (text == "(q >= #)" and constants[0] == 0):
            return None
    return pattern if pattern.causal or not (pattern.window or pattern.chunk) else None
