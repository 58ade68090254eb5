"""attention.context_attention_fwd: self-attention within packed sequences, with no cache."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import INDICES, KERNEL_FLOATS
from kernelcat.ops.common.regions import rows_from
from kernelcat.ops.common.rules import affordable
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.slots import contract
from kernelcat.ops.slots.formula import Scoring, attend
from kernelcat.registry.op import Arguments, Op


def context_attention_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    b_start_loc: Tensor,
    b_seq_len: Tensor,
    max_input_len: int,
    is_causal: bool = True,
    sm_scale: float | None = None,
) -> None:
    """Self-attention of `q [T, Hq, D]`, `k [T, Hkv, D]` and `v [T, Hkv, Dv]`, written to `o [T, Hq, Dv]`.

    Sequence `b` is the `b_seq_len[b]` rows from `b_start_loc[b]`; rows of no sequence are left alone. With `is_causal`
    a row sees the rows of its sequence up to itself, otherwise all of them. `sm_scale` defaults to `D ** -0.5`.
    `max_input_len` is at least the longest sequence.
    """
    scoring = Scoring(q.shape[-1] ** -0.5 if sm_scale is None else sm_scale)
    for start, length in zip(b_start_loc.tolist(), b_seq_len.tolist(), strict=False):
        rows = slice(start, start + length)
        o[rows] = attend(q[None, rows], k[None, rows], v[None, rows], scoring, torch.ge if is_causal else None)[0][0]


def _check(a: Arguments) -> None:
    c = Checker(a)
    q = contract.check_queries(c, "q", "T Hq D")
    c.tensor("k", "T Hkv D", q.dtype, dense_rows=True)
    c.groups("k")
    c.tensor("v", "T Hkv Dv", q.dtype, dense_rows=True)
    contract.check_output(c, "o", "T Hq Dv", q)
    c.tensor("b_seq_len", "B", INDICES)
    c.tensor("b_start_loc", ">=B", INDICES)
    c.integer("max_input_len", 0)
    c.flags("is_causal")
    c.number("sm_scale", optional=True)


def _check_values(a: Arguments) -> None:
    check_range("b_seq_len", a.b_seq_len, 0, None)
    used = a.b_seq_len > 0
    starts, order = a.b_start_loc[: len(used)][used].long().sort()
    ends = starts + a.b_seq_len[used][order]
    check_range("b_start_loc", starts, 0, len(a.q) - 1)
    if len(ends) == 0:
        return
    if int(ends.max()) > len(a.q) or bool((ends[:-1] > starts[1:]).any()):
        fail("b_seq_len", f"sequences that do not overlap, within the {len(a.q)} rows of q", "one that runs over")
    if (longest := int(a.b_seq_len.max())) > a.max_input_len:
        fail("max_input_len", f"at least the {longest} rows of the longest sequence", a.max_input_len)


CONTEXT = register_op(
    Op(
        "attention.context_attention_fwd",
        context_attention_fwd,
        check=_check,
        check_values=_check_values,
        writes=("o",),
        roles={"q": "q", "out": "o"},
        reference_rules=(affordable(lambda a: min(a.max_input_len, len(a.q)), lambda a: a.q.shape[1]),),
        defined=lambda a: {"o": rows_from(a.b_start_loc, a.b_seq_len)},
        cases="kernelcat.ops.slots.cases.context:CASES",
    )
)

register_triton(
    CONTEXT,
    "attention.slots.context:context",
    KERNEL_FLOATS,
    description="One program for each tile of queries",
    can_use=contract.core_limits("q", "v"),
    batch_invariant=True,
)
