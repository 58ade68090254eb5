"""The delta rule as a plain recurrence, and the checks that its three ops share."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from kernelcat.ops.common.checks import Checker, check_offsets, fail
from kernelcat.ops.common.dtypes import FLOATS, INDICES, working_dtype
from kernelcat.registry.op import Arguments, Feature

CHECKPOINT_SPACING = 64

PACKED = Feature("packed", lambda a: a.cu_seqlens is not None, {"cu_seqlens": None})
L2NORM = Feature("l2norm", lambda a: bool(a.use_qk_l2norm_in_kernel), {"use_qk_l2norm_in_kernel": False})


def sequence_count(q: Tensor, cu_seqlens: Tensor | None) -> int:
    return q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def zero_states(q: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """`[N, HV, V, K]`, in the working dtype."""
    return q.new_zeros((sequence_count(q, cu_seqlens), *v.shape[2:], q.shape[3]), dtype=working_dtype(q))


def run_delta_rule(
    inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None],
    states: Tensor,
    cu_seqlens: Tensor | None,
    scale: float | None,
    normalise: bool,
    checkpoints: list[Tensor] | None = None,
) -> Tensor:
    """Advance `states` in place through `inputs` (q, k, v, g, beta), and return the outputs.

    `checkpoints` receives the states before every 64th token, as `[B, HV, V, K]` in q's dtype.
    """
    dtype = inputs[0].dtype
    q, k, v, g = (tensor.to(states.dtype) for tensor in inputs[:4])
    beta = torch.ones_like(v) if inputs[4] is None else inputs[4].to(states.dtype)
    beta = beta if beta.dim() == 4 else beta[..., None]
    if normalise:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q = q * (q.shape[3] ** -0.5 if scale is None else scale)
    group = v.shape[2] // q.shape[2]
    q, k = q.repeat_interleave(group, 2), k.repeat_interleave(group, 2)
    decay = g.exp().repeat_interleave(group, 2) if g.dim() == 4 else g.exp()[..., None]

    if cu_seqlens is None:
        runs = [(states, 0, q.shape[1])]
    else:
        runs = [(states[n : n + 1], *ends) for n, ends in enumerate(itertools.pairwise(cu_seqlens.tolist()))]
    o = v.new_zeros(v.shape, dtype=dtype)
    for state, begin, end in runs:
        for t in range(begin, end):
            if checkpoints is not None and (t - begin) % CHECKPOINT_SPACING == 0:
                checkpoints.append(state.to(dtype, copy=True))
            key = k[:, t, :, None]
            state *= decay[:, t, :, None]
            update = beta[:, t] * (v[:, t] - (state * key).sum(-1))
            state += update[..., None] * key
            o[:, t] = (state * q[:, t, :, None]).sum(-1)
    return o


def check_tokens(arguments: Arguments) -> Checker:
    """Check q, k, v and the sequences. The checker then knows the axes B, T, H, HV, K, V and N."""
    c = Checker(arguments)
    dtype = c.tensor("q", "B T H K", FLOATS).dtype
    c.tensor("k", "B T H K", dtype)
    c.tensor("v", "B T HV V", dtype)
    if min(c["H"], c["K"]) < 1:
        fail("q", "at least one head and one channel", list(arguments.q.shape))
    if c["HV"] < 1 or c["HV"] % c["H"]:
        fail("v", f"a positive multiple of q's {c['H']} heads", c["HV"])
    if c.tensor("cu_seqlens", "N+1", INDICES, optional=True) is None:
        c["N"] = c["B"]
    elif c["B"] != 1:
        fail("cu_seqlens", "a batch of one row in q", c["B"])
    c.flags("use_qk_l2norm_in_kernel")
    return c


def check_beta(c: Checker, *, optional: bool = False) -> None:
    """One factor per head, or one per element of the update."""
    beta = c.tensor("beta", None, FLOATS, optional=optional)
    if beta is not None:
        c.shape("beta", beta, "B T HV V" if beta.dim() == 4 else "B T HV")


def check_sequences(a: Arguments) -> None:
    if a.cu_seqlens is not None:
        check_offsets("cu_seqlens", a.cu_seqlens, a.q.shape[1])
        if first := int(a.cu_seqlens[0]):
            fail("cu_seqlens", "offsets that start at 0", first)
