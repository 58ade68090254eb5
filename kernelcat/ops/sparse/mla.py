"""attention.triton_sparse_mla_fwd: MLA in which every token has its own list of latent rows."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import INDICES, widen
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.slots.formula import gather
from kernelcat.ops.sparse.formula import Listing, attend_listed
from kernelcat.registry.op import Arguments, Op
from kernelcat.registry.results import NewTensor
from kernelcat.registry.spec import Rule

_DTYPES = (torch.bfloat16, torch.float8_e4m3fn)


def triton_sparse_mla_fwd(
    q_nope: Tensor, q_rope: Tensor, kv: Tensor, indices: Tensor, sm_scale: float, d_v: int = 512
) -> Tensor:
    """DeepSeek sparse attention. Returns bf16 `[1, T, H, d_v]`.

    The query is `q_nope [T, H, d_v]` followed by `q_rope [T, H, R]`, where `R` may be 0. Token `t` attends to the rows
    `indices[t]` of `kv [N, 1, d_v + R]`, whose first `d_v` elements are also the values. `indices` is `[T, K]` or
    `[T, 1, K]`. A negative entry is skipped wherever it stands, a repeated one counts twice, and a token with no entry
    gives zeros. There is no causal mask.

    Tensors are bf16 or e4m3, without a scale, and may have any strides. An e4m3 query needs an e4m3 cache.
    """
    slots = indices.flatten(1)
    listing = Listing(slots, slots >= 0, lambda rows, dtype: gather(kv[:, 0], rows, 1.0, dtype))
    out, _ = attend_listed(torch.cat([widen(q_nope), widen(q_rope)], -1), [listing], sm_scale, d_v)
    return out[None].bfloat16()


def _check(a: Arguments) -> None:
    c = Checker(a)
    c["d_v"] = c.integer("d_v", 1)
    q = c.tensor("q_nope", "T H d_v", (*_DTYPES, torch.float64))
    if c["H"] < 1:
        fail("q_nope", "at least one head", list(q.shape))
    c.tensor("q_rope", "T H R", q.dtype)
    c.tensor("kv", f"N 1 {c['d_v'] + c['R']}", (q.dtype, torch.float8_e4m3fn))
    indices = c.tensor("indices", None, INDICES)
    c.shape("indices", indices, "T K" if indices.dim() == 2 else "T 1 K")
    c.number("sm_scale")


def _check_values(a: Arguments) -> None:
    check_range("indices", a.indices, None, len(a.kv) - 1)


SPARSE_MLA = register_op(
    Op(
        "attention.triton_sparse_mla_fwd",
        triton_sparse_mla_fwd,
        check=_check,
        check_values=_check_values,
        roles={"q": "q_nope", "kv": "kv"},
        returns=lambda a: NewTensor((1, *a.q_nope.shape[:2], a.d_v), torch.bfloat16),
        cases="kernelcat.ops.sparse.cases.mla:CASES",
    )
)

register_triton(
    SPARSE_MLA,
    "sparse.mla:sparse_mla",
    _DTYPES,
    description="The attention core, reading listed rows",
    can_use=(Rule("d_v of at most 512, and R of at most 128", lambda a: a.d_v <= 512 and a.q_rope.shape[2] <= 128),),
)
