"""attention.mamba2: Mamba-2's selective state space."""

from __future__ import annotations

import math
import numbers
import operator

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
from kernelcat.ops.recurrent.walk import token_by_token, walk
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.results import given_or, new_like
from kernelcat.registry.spec import Rule


@takes_recurrent_batch
def mamba2(
    x: Tensor,
    dt: Tensor,
    A_log: Tensor,
    B: Tensor,
    C: Tensor,
    states: Tensor,
    state_slots: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    max_seqlen_q: int,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_min: float | None = None,
    dt_max: float | None = None,
    draft_slots: Tensor | None = None,
    tree_mask: Tensor | None = None,
    save_at: Tensor | None = None,
    save_slots: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Mamba-2's recurrence over `x [T, H, P]`. Returns `[T, H, P]`, in `out` if that is given.

    A head has a state `S` in `states [slots, H, P, N]`. For each token, with its step size `s`:

        S = exp(-exp(A_log) * s) * S + s * outer(x, B)
        y = S @ C + D * x

    `s` is `dt [T, H]` plus `dt_bias`, through a softplus if `dt_softplus`, and then kept within `dt_min` and `dt_max`.
    `A_log`, `D` and `dt_bias` are `[H]`. `B` and `C` are `[T, G, N]`, and head `h` uses their group `h // (H / G)`. A
    16-bit state is rounded only when it is stored.
    """
    a = Arguments(**locals())
    dtype = working_dtype(x, states)
    sizes = dt.to(dtype) + (0 if dt_bias is None else dt_bias.to(dtype))
    if dt_softplus:
        sizes = torch.logaddexp(sizes, torch.zeros_like(sizes))
    sizes = sizes.clamp(*(sizes.new_tensor(limit) for limit in _limits(a)))[..., None, None]
    decays = torch.exp(-A_log.to(dtype).exp()[:, None, None] * sizes)

    def step(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        value = x[row].to(dtype)
        b, c = (side[row, :, None].to(dtype).repeat_interleave(x.shape[1] // B.shape[1], 0) for side in (B, C))
        state = decays[row] * state + sizes[row] * value[..., None] * b
        return (state * c).sum(-1) + (0 if D is None else D.to(dtype)[:, None] * value), state

    return walk(a, token_by_token(step), dtype, x.new_empty(x.shape) if out is None else out)


def _limits(a: Arguments) -> tuple[float, float]:
    return -math.inf if a.dt_min is None else a.dt_min, math.inf if a.dt_max is None else a.dt_max


def _check(a: Arguments) -> None:
    c = Checker(a)
    x = c.tensor("x", "T H P", FLOATS, dense_rows=True)
    if c["H"] < 1 or c["P"] < 1:
        fail("x", "at least one head, of width 1 or more", list(x.shape))
    c.tensor("dt", "T H", FLOATS)
    c.tensor("A_log", "H", FLOATS)
    c.tensor("B", "T G N", x.dtype, dense_rows=True)
    if c["G"] < 1 or c["H"] % c["G"] or c["N"] < 1:
        fail("B", f"a number of groups that divides the {c['H']} heads, and a width of 1 or more", list(a.B.shape))
    c.tensor("C", "T G N", x.dtype, dense_rows=True)
    c.tensor("D", "H", FLOATS, optional=True)
    c.tensor("dt_bias", "H", FLOATS, optional=True)
    c.flags("dt_softplus")
    for name, limit, unlimited in zip(("dt_min", "dt_max"), _limits(a), (-math.inf, math.inf), strict=True):
        if not isinstance(limit, numbers.Real) or limit != unlimited:
            c.number(name)
    if operator.gt(*_limits(a)):
        fail("dt_max", f"at least dt_min, which is {a.dt_min}", a.dt_max)
    check_batch(c, "H P N")
    c.tensor("out", "T H P", x.dtype, optional=True, dense_rows=True, written=True)


MAMBA2 = register_op(
    Op(
        "attention.mamba2",
        mamba2,
        check=_check,
        check_values=lambda a: check_batch_values(a, len(a.x)),
        writes=("states", "out"),
        roles={"x": "x", "state": "states"},
        features=(
            *BATCH_FEATURES,
            Feature("D", lambda a: a.D is not None, {"D": None}),
            Feature("dt_bias", lambda a: a.dt_bias is not None, {"dt_bias": None}),
            Feature("dt_softplus", lambda a: a.dt_softplus, {"dt_softplus": False}),
            Feature("dt_limits", lambda a: (a.dt_min, a.dt_max) != (None, None), {"dt_min": None, "dt_max": None}),
        ),
        returns=lambda a: given_or(a.out, new_like(a.x)),
        defined=defined,
        cases="kernelcat.ops.recurrent.cases.mamba2:CASES",
    )
)

register_triton(
    MAMBA2,
    "recurrent.mamba2.launcher:mamba2",
    KERNEL_FLOATS,
    features=MAMBA2.feature_names,
    can_use=[Rule("a state size of at most 256", lambda a: a.B.shape[2] <= 256)],
    description="Decodes and drafts token by token, and prompts in chunks on tensor cores",
)
