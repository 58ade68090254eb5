"""The specs of the portable Triton kernels."""

from __future__ import annotations

import math

import torch

from kernelcat.ops.common.dtypes import KERNEL_FLOATS
from kernelcat.ops.paged.attention import ATTENTION
from kernelcat.ops.paged.options import PORTABLE_FEATURES
from kernelcat.ops.paged.paged_attention import PAGED_ATTENTION
from kernelcat.ops.paged.quantised import FORMATS
from kernelcat.ops.paged.results import value_dim
from kernelcat.ops.slots.contract import core_widths, register_twins
from kernelcat.registry.spec import Rule

_ROLES = {"q": (*KERNEL_FLOATS, torch.float8_e4m3fn), "kv": (*KERNEL_FLOATS, *FORMATS)}


def limits(v: str) -> tuple[Rule, ...]:
    """What the shared memory of every card holds, and what 32 bits count, where `v` names the values."""
    return (
        core_widths(lambda a: (a.q, value_dim(getattr(a, v)))),
        Rule("with qv, rows of q of at most 256 bytes", lambda a: a.qv is None or a.q.shape[-1] * a.q.itemsize <= 256),
        Rule("fewer than 2^31 queries, counting each head", lambda a: math.prod(a.q.shape[:-1]) < 2**31),
        Rule("fewer than 2^31 pages and rows of keys", lambda a: max(getattr(a, v).shape) < 2**31),
        Rule(
            "a block-sparse pattern that repeats within 2^22 keys",
            lambda a: a.block_sparse is None or a.block_sparse[0] * a.block_sparse[2] <= 2**22,
        ),
    )


register_twins(
    PAGED_ATTENTION,
    "attention.paged.launchers:paged_attention",
    _ROLES,
    features=PORTABLE_FEATURES | {"cyclic", "cache_indirection"},
    can_use=limits("v_cache"),
)
register_twins(
    ATTENTION, "attention.paged.launchers:attention", _ROLES, features=PORTABLE_FEATURES, can_use=limits("v")
)
