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
    (torch.bfloat16, torch.float8_e4m3fn),
    description="Warp-specialised Gluon: up to 64 heads share one read of each listed row",
    can_use=(
        Rule("d_v 256 or 512, and R 0 or 64", lambda a: a.d_v in (256, 512) and a.q_rope.shape[2] in (0, 64)),
        aligned_strides("q_nope", "q_rope", "kv"),
        Rule("dense lists", lambda a: a.indices.stride(-1) == 1),
        addressable("kv"),
    ),
)
