"""The spec of the sparse MLA kernel for sm90."""

from __future__ import annotations

import torch

from kernelcat.ops.common.specs import aligned_strides, register_hopper
from kernelcat.ops.slots.contract import addressable
from kernelcat.ops.sparse.mla import SPARSE_MLA
from kernelcat.registry.spec import Rule

register_hopper(
    SPARSE_MLA,
    "sparse.mla_sm90:sparse_mla",
    (torch.bfloat16,),
    description="Warp-specialised Gluon: 64 heads share one read of each listed row",
    can_use=(
        Rule("d_v 512 and R 64", lambda a: (a.d_v, a.q_rope.shape[2]) == (512, 64)),
        Rule("more than 16 heads, below which the portable kernel is faster", lambda a: a.q_nope.shape[1] > 16),
        aligned_strides("q_nope", "q_rope", "kv"),
        Rule("dense lists", lambda a: a.indices.stride(-1) == 1),
        addressable("kv"),
    ),
)
