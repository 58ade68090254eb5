"""attention.causal_conv1d: the short convolution in front of a recurrent layer."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, fail
from kernelcat.ops.common.dtypes import FLOATS, KERNEL_FLOATS, working_dtype
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.recurrent.batch import (
    BATCH_FEATURES,
    check_batch,
    check_batch_values,
    defined,
    takes_recurrent_batch,
)
from kernelcat.ops.recurrent.walk import walk
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.results import given_or, new_like
from kernelcat.registry.spec import Rule


@takes_recurrent_batch
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    states: Tensor,
    state_slots: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    max_seqlen_q: int,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    draft_slots: Tensor | None = None,
    tree_mask: Tensor | None = None,
    save_at: Tensor | None = None,
    save_slots: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Convolve each channel of `x [T, C]` with its own `weight [C, W]`, whose last column is the token's own.

    `bias [C]` is added, and then `activation`, None or "silu", is applied. Returns `[T, C]`, in `out` if that is given.
    A state in `states [slots, C, W - 1]` holds a request's latest inputs, oldest first. The pool may have any strides,
    and is read fastest if its channels are adjacent.
    """
    a = Arguments(**locals())
    dtype = working_dtype(x, states)

    def advance(state: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([state.T, x[rows].to(dtype)])
        total = torch.zeros_like(inputs[: len(rows)]) + (0 if bias is None else bias.to(dtype))
        for age, tap in enumerate(weight.to(dtype).T):
            total += tap * inputs[age : age + len(rows)]
        return (total if activation is None else torch.nn.functional.silu(total)), inputs[len(rows) :].T

    return walk(a, advance, dtype, x.new_empty(x.shape) if out is None else out)


def _check(a: Arguments) -> None:
    c = Checker(a)
    x = c.tensor("x", "T C", FLOATS, dense_rows=True)
    c.tensor("weight", "C W", FLOATS)
    if c["C"] < 1 or c["W"] < 2:
        fail("weight", "at least one channel, and a width of 2 or more", list(a.weight.shape))
    c.tensor("bias", "C", FLOATS, optional=True)
    if a.activation not in (None, "silu"):
        fail("activation", "None or 'silu'", repr(a.activation))
    check_batch(c, f"C {c['W'] - 1}")
    c.tensor("out", "T C", x.dtype, optional=True, dense_rows=True, written=True)


CAUSAL_CONV1D = register_op(
    Op(
        "attention.causal_conv1d",
        causal_conv1d,
        check=_check,
        check_values=lambda a: check_batch_values(a, len(a.x)),
        writes=("states", "out"),
        roles={"x": "x", "state": "states"},
        features=(
            *BATCH_FEATURES,
            Feature("bias", lambda a: a.bias is not None, {"bias": None}),
            Feature("silu", lambda a: a.activation is not None, {"activation": None}),
        ),
        returns=lambda a: given_or(a.out, new_like(a.x)),
        defined=defined,
        cases="kernelcat.ops.recurrent.cases.causal_conv1d:CASES",
    )
)

register_triton(
    CAUSAL_CONV1D,
    "recurrent.conv1d:causal_conv1d",
    KERNEL_FLOATS,
    features=CAUSAL_CONV1D.feature_names,
    can_use=[Rule("a width of at most 8", lambda a: a.weight.shape[1] <= 8)],
    description="One launch for decodes, drafts and prompts",
)
