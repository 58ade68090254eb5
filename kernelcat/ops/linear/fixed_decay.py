"""Attention with a fixed decay as a plain recurrence, and what its three ops share."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.ops.common.checks import Checker, fail
from kernelcat.ops.common.dtypes import FLOATS


def advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, rates: Tensor) -> Tensor:
    """Take `state [..., H, K, V]` one token further in place, and return `qᵀ S`. The token is `[..., H, dim]`."""
    q, k, v = (x.to(state.dtype) for x in (q, k, v))
    # exp(-rate) itself would round off most of a small rate, and the error would grow with every token.
    state += state * torch.expm1(-rates.to(state.dtype)).reshape(-1, 1, 1)
    state += k[..., None] * v[..., None, :]
    return (q[..., None] * state).sum(-2)


def check_heads(c: Checker, rates: str, *dims: str) -> None:
    """Check the argument `rates`, and that the heads and the axes `dims` are not empty."""
    tensor = c.tensor(rates, None, FLOATS)
    c.shape(rates, tensor, {3: "H 1 1", 4: "1 H 1 1"}.get(tensor.dim(), "H"))
    if min(c[axis] for axis in ("H", *dims)) < 1:
        fail("q", "at least one head and one channel, in k and v too", list(c.value("q").shape))
