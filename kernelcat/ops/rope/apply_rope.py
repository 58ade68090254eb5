"""attention.apply_rope: rotary position embedding of queries and keys."""

from __future__ import annotations

from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, fail
from kernelcat.ops.common.dtypes import FLOATS, INDICES, KERNEL_FLOATS
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.rope.contract import check_positions, check_table
from kernelcat.ops.rope.formula import cos_sin, rotate, rotate_in_place
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.results import new_like


def apply_rope(
    q: Tensor, k: Tensor | None, positions: Tensor, table: Tensor, *, is_neox: bool = True, inplace: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Rotate queries `[T, Hq, D]` and keys `[T, Hk, D]` by their tokens' `positions [T]`. `k` may be None.

    `table` is `[P, R]` in any float dtype, as `build_rope_table` makes it: row p holds R/2 cosines, then R/2 sines.
    The first R features of each head turn and the rest pass through; to turn the last R, pass those slices in place.
    Positions are int32 or int64 in `[0, P)`, also in padding rows. All strides are free. Arithmetic is fp32.

    Args:
        is_neox: pair features (j, j + R/2), as Llama and GPT-NeoX do. If False, pair (2j, 2j + 1), as GPT-J does.
        inplace: overwrite `q` and `k` and return them, instead of new contiguous tensors.
    """
    cos, sin = cos_sin(table, positions)

    def turned(x: Tensor) -> Tensor:
        return rotate_in_place(x, cos, sin, is_neox) if inplace else rotate(x, cos, sin, is_neox).to(x.dtype)

    return turned(q), None if k is None else turned(k)


def _check(arguments: Arguments) -> None:
    c = Checker(arguments)
    c.flags("is_neox", "inplace")
    q = c.tensor("q", "T Hq D", FLOATS, written=arguments.inplace)
    c.tensor("k", "T Hk D", q.dtype, optional=True, written=arguments.inplace)
    c.tensor("positions", "T", INDICES)
    check_table(c, "table")
    if c["R"] % 2 or c["R"] > c["D"]:
        fail("table", f"an even number of columns, at most the head dim {c['D']}", c["R"])


def _check_values(a: Arguments) -> None:
    check_positions("positions", a.positions, a.table)


APPLY_ROPE = register_op(
    Op(
        "attention.apply_rope",
        apply_rope,
        check=_check,
        check_values=_check_values,
        writes=("q", "k"),
        only_read=lambda a: () if a.inplace else ("q", "k"),
        roles={"q": "q", "table": "table"},
        features=(
            Feature("adjacent_pairs", lambda a: not a.is_neox, {"is_neox": True}),
            Feature("inplace", lambda a: a.inplace, {"inplace": False}),
        ),
        reference_graph_safe=True,
        returns=lambda a: (a.q, a.k) if a.inplace else (new_like(a.q), None if a.k is None else new_like(a.k)),
        cases="kernelcat.ops.rope.cases.apply_rope:CASES",
    )
)

register_triton(
    APPLY_ROPE,
    "rope.apply:apply_rope",
    KERNEL_FLOATS,
    {"table": FLOATS},
    features={"adjacent_pairs", "inplace"},
    description="Queries and keys in one launch, any strides",
    batch_invariant=True,
)
