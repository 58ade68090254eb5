"""attention.dcp_pack_a2a_send: one rank's partial results, sorted by the rank that will merge them."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, fail
from kernelcat.ops.common.dtypes import FLOATS, FP8
from kernelcat.ops.common.regions import NOWHERE
from kernelcat.ops.common.specs import register_triton
from kernelcat.registry.op import Arguments, Op


def dcp_pack_a2a_send(cp_attn_out: Tensor, cp_attn_lse: Tensor, dst_o: Tensor, dst_lse: Tensor) -> None:
    """Copy outputs `[B, H, D]` and fp32 LSEs `[B, H]` into send buffers `[N, Bmax, G, D]` and `[N, Bmax, G]`.

    H is N · G, and head h goes to `[h // G, b, h % G]`, bit for bit. Rows from B on are untouched. The D axis is
    contiguous and the other strides are free, so the two destinations may be interleaved views of one buffer.
    """
    ranks, _, group = dst_lse.shape
    for source, target in ((cp_attn_out, dst_o), (cp_attn_lse, dst_lse)):
        target[:, : len(source)].copy_(source.unflatten(1, (ranks, group)).transpose(0, 1))


def _check(arguments: Arguments) -> None:
    c = Checker(arguments)
    out = c.tensor("cp_attn_out", "B H D", FLOATS + FP8, dense_rows=True)
    c.tensor("cp_attn_lse", "B H", torch.float32)
    dst = c.tensor("dst_o", "N Bmax G D", out.dtype, dense_rows=True, written=True)
    if c["N"] * c["G"] != c["H"] or c["Bmax"] < c["B"]:
        fail("dst_o", f"shape [N, Bmax, G, D] with N · G = {c['H']} and Bmax >= {c['B']}", list(dst.shape))
    c.tensor("dst_lse", "N Bmax G", torch.float32, written=True)


PACK = register_op(
    Op(
        "attention.dcp_pack_a2a_send",
        dcp_pack_a2a_send,
        check=_check,
        writes=("dst_o", "dst_lse"),
        roles={"out": "cp_attn_out"},
        reference_graph_safe=True,
        defined=lambda a: {"dst_o": NOWHERE, "dst_lse": NOWHERE},
        cases="kernelcat.ops.parallel.cases.pack:CASES",
    )
)

register_triton(
    PACK,
    "parallel.pack:pack_send",
    FLOATS + FP8,
    description="Outputs and LSEs in one launch, in the widest words that the rows allow",
    batch_invariant=True,
)
