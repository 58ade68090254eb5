"""The specs of the kernels for sm90. What they decline goes to the portable kernels."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from kernelcat.ops.common.dtypes import FP8, HALVES, KERNEL_FLOATS
from kernelcat.ops.common.rules import one_dtype
from kernelcat.ops.common.specs import aligned_strides, register_hopper
from kernelcat.ops.slots.context import CONTEXT
from kernelcat.ops.slots.contract import addressable
from kernelcat.ops.slots.decode import DECODE
from kernelcat.ops.slots.extend import EXTEND
from kernelcat.registry.op import Arguments
from kernelcat.registry.spec import Rule

_PREFILL_DIMS = (*((n, n) for n in (32, 64, 72, 80, 88, 96, 128, 256, 512)), (192, 128))


def _token_major(tensor: Tensor) -> bool:
    return (tensor.shape[1] - 1) * tensor.stride(1) + tensor.shape[2] <= tensor.stride(0) < 2**31


def prefill_dims(q: str, v: str) -> Rule:
    return Rule(
        f"head dims among {', '.join(f'{qk}/{vo}' for qk, vo in _PREFILL_DIMS)}",
        lambda a: (getattr(a, q).shape[-1], getattr(a, v).shape[-1]) in _PREFILL_DIMS,
    )


def mla_dims(dims: Callable[[Arguments], tuple[int, int, int, int]]) -> Rule:
    """`dims` gives the query heads, the KV heads, and the widths of the keys and the values.

    A rule cannot see that values are a view of the keys, and 512/512 is also a width of models in which they are not.
    Those have at most 8 query heads for each KV head.
    """

    def holds(a: Arguments) -> bool:
        heads, kv_heads, *widths = dims(a)
        return widths in ([576, 512], [320, 256]) or (widths == [512, 512] and kv_heads == 1 and heads > 8)

    return Rule("head dims 576/512 or 320/256, or 512/512 with one KV head for more than 8 query heads", holds)


def _prefill_rules(q: str, k: str, v: str, *caches: str) -> tuple[Rule, ...]:
    return (
        prefill_dims(q, v),
        aligned_strides(q, k, v, *caches),
        Rule("new keys stored token by token", lambda a: _token_major(getattr(a, k)) and _token_major(getattr(a, v))),
        addressable(caches[-1] if caches else v),
    )


register_hopper(
    EXTEND,
    "attention.sm90.launchers:extend_attention",
    HALVES,
    {"out": KERNEL_FLOATS},
    description="Warp-specialised Gluon for long queries; short ones split their keys as in the portable kernel",
    features={"logit_cap", "xai_temperature", "sinks", "window", "lse", "skip_prefix"},
    can_use=(
        *_prefill_rules("q_extend", "k_extend", "v_extend", "k_buffer", "v_buffer"),
        one_dtype("q_extend", "k_buffer"),
    ),
)

register_hopper(
    CONTEXT,
    "attention.sm90.launchers:context_attention",
    HALVES,
    {"out": KERNEL_FLOATS},
    description="Warp-specialised Gluon",
    can_use=_prefill_rules("q", "k", "v"),
)

register_hopper(
    DECODE,
    "attention.sm90.launchers:decode_mla",
    HALVES,
    {"kv": (*HALVES, *FP8), "out": KERNEL_FLOATS},
    description="Warp-specialised Gluon for MLA: up to 64 heads share one read of the latent",
    features={"kv_scales", "logit_cap", "xai_temperature", "sinks"},
    can_use=(
        mla_dims(lambda a: (a.q.shape[1], *a.k_buffer.shape[1:], a.o.shape[2])),
        Rule("values with the strides of the keys", lambda a: a.k_buffer.stride() == a.v_buffer.stride()),
        aligned_strides("q", "k_buffer"),
        Rule("a cache in fp8 or in the dtype of q", lambda a: a.k_buffer.dtype in (a.q.dtype, *FP8)),
        addressable("v_buffer"),
    ),
)
