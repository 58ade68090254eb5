"""attention.top_k_positions: an exact top-k of each row of scores."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import INDICES
from kernelcat.ops.common.specs import NVIDIA_ONLY, register_triton
from kernelcat.ops.indexer.scores import LONGEST
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.results import NewTensor, given_or


def top_k_positions(scores: Tensor, top_k: int, *, lengths: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """The positions of the `top_k` highest of each row of fp32 `scores [T, N]`, as int32 `[T, top_k]`.

    A row lists them in ascending order of position, and then -1. The result is exact, and the same on every backend:
    - Of equal scores, the earlier position wins. 0 and -0 are equal.
    - NaN ranks above every number, so that the attention over the chosen keys is likely to meet its cause.
    - A score of -inf is never chosen.

    With `lengths [T]`, each from 0 to N, only a row's first scores compete, and the others may hold anything.
    """
    if lengths is not None:
        scores = scores.masked_fill(torch.arange(scores.shape[1], device=scores.device) >= lengths[:, None], -math.inf)
    positions = best_positions(scores, top_k)
    return positions if out is None else out.copy_(positions)


def best_positions(scores: Tensor, top_k: int) -> Tensor:
    ranks = scores.double().nan_to_num(nan=math.inf, posinf=1e300, neginf=-math.inf) + 0.0
    best, order = (part[:, :top_k] for part in ranks.sort(dim=1, descending=True, stable=True))
    ascending = order.masked_fill(best == -math.inf, LONGEST).sort(1).values
    positions = torch.full((len(scores), top_k), -1, dtype=torch.int32, device=scores.device)
    positions[:, : order.shape[1]] = ascending.masked_fill(ascending == LONGEST, -1)
    return positions


def _check(a: Arguments) -> None:
    c = Checker(a)
    c.tensor("scores", "T N", torch.float32, dense_rows=True)
    if c["N"] > LONGEST:
        fail("scores", "rows of at most 2^30", c["N"])
    c["K"] = c.integer("top_k", 1, LONGEST)
    c.tensor("lengths", "T", INDICES, optional=True)
    c.tensor("out", "T K", torch.int32, optional=True, dense_rows=True, written=True)


def _check_values(a: Arguments) -> None:
    if a.lengths is not None:
        check_range("lengths", a.lengths, 0, a.scores.shape[1])


TOP_K = register_op(
    Op(
        "attention.top_k_positions",
        top_k_positions,
        check=_check,
        check_values=_check_values,
        writes=("out",),
        features=[Feature("lengths", lambda a: a.lengths is not None, {"lengths": None})],
        returns=lambda a: given_or(a.out, NewTensor((a.scores.shape[0], a.top_k), torch.int32)),
        reference_batch_invariant=True,
        cases="kernelcat.ops.indexer.cases.top_k:TOP_K",
    )
)

register_triton(
    TOP_K,
    "indexer.launchers:top_k_positions",
    (torch.float32,),
    capabilities=NVIDIA_ONLY,  # it reaches shared memory through PTX
    description="Filters each row in one pass, and finishes by histograms",
    features=TOP_K.feature_names,
    batch_invariant=True,
)
