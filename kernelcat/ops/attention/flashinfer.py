"""What FlashInfer can do of the attention ops. It plans on the host, so none of these can be captured in a graph."""

from __future__ import annotations

from collections.abc import Callable, Collection

import torch

from kernelcat.ops.attention.context import CONTEXT
from kernelcat.ops.attention.decode import DECODE
from kernelcat.ops.attention.extend import EXTEND
from kernelcat.ops.dtypes import FP8, HALVES
from kernelcat.ops.rules import one_dtype, within_32_bits
from kernelcat.ops.specs import register_flashinfer
from kernelcat.registry.op import Arguments, Op
from kernelcat.registry.spec import CapabilityRequirement, Rule

_FROM_SM80 = {CapabilityRequirement.cuda(min_sm=(8, 0), max_sm=(12, 1))}
_SM75 = {CapabilityRequirement.cuda(min_sm=(7, 5), max_sm=(7, 5))}

_SLOTS = Rule("fewer than 2^31 cache slots and listed slots", lambda a: max(len(a.k_buffer), len(a.kv_indices)) < 2**31)


def _positive(scale: Callable[[Arguments], float]) -> Rule:
    """FlashInfer masks and takes the row maximum before it scales."""
    return Rule("positive scales on the scores", lambda a: scale(a) > 0 and getattr(a, "k_scale", 1) > 0)


def _dims(q: str, out: str, pairs: Collection[tuple[int, int]]) -> Rule:
    text = ", ".join(str(dim) if dim == v_dim else f"{dim}/{v_dim}" for dim, v_dim in pairs)
    return Rule(f"head dims among {text}", lambda a: (getattr(a, q).shape[2], getattr(a, out).shape[2]) in pairs)


def _register_fa2(op: Op, module: str, function: str, *rules: Rule, features: Collection[str] = ()) -> None:
    """Declare an adapter twice: sm75 has no bf16, and too little shared memory for the widest heads."""
    q, out = op.roles["q"], op.roles["out"]
    rules = (one_dtype(q, out), within_32_bits(q), *rules)
    narrow = [(64, 64), (128, 128)]
    register_flashinfer(
        op,
        f"{module}:{function}",
        HALVES,
        {"kv": (*HALVES, torch.float8_e4m3fn)} if "kv" in op.roles else {},
        prepare=f"{module}:prepare",
        capabilities=_FROM_SM80,
        description="FlashInfer's fa2 kernel with page size 1",
        features=features,
        can_use=(_dims(q, out, [*narrow, (192, 128), (256, 256)]), *rules),
    )
    register_flashinfer(
        op,
        f"{module}:{function}",
        (torch.float16,),
        prepare=f"{module}:prepare",
        capabilities=_SM75,
        name="flashinfer_sm75",
        priority=5,
        description="The same without options; never run on sm75",
        can_use=(_dims(q, out, narrow), *rules),
    )


_FP8_DIMS = Rule(
    "head dim 128 or 256 for an fp8 cache", lambda a: a.k_buffer.dtype not in FP8 or a.k_buffer.shape[2] in (128, 256)
)

_register_fa2(
    EXTEND,
    "extend",
    "extend",
    _positive(lambda a: a.sm_scale or 1),
    _FP8_DIMS,
    _SLOTS,
    Rule(
        "no cache scales and no skip_extend with a window",
        lambda a: a.sliding_window_size <= 0 or (a.k_scale == a.v_scale == 1 and not a.skip_extend),
    ),
    features=("kv_scales", "logit_cap", "lse", "sinks", "skip_extend", "skip_prefix", "window"),
)

_DECODE_RULES = (_positive(lambda a: a.sm_scale), _SLOTS)

_register_fa2(DECODE, "decode", "decode", *_DECODE_RULES, _FP8_DIMS, features=("kv_scales", "logit_cap", "sinks"))

register_flashinfer(
    DECODE,
    "decode:decode",
    HALVES,
    prepare="decode:prepare",
    capabilities=_FROM_SM80,
    name="flashinfer_mla",
    priority=8,
    description="FlashInfer's MLA kernel: fa3 on sm90, and elsewhere fa2, which has never run",
    can_use=(
        _dims("q", "o", [(576, 512)]),
        Rule("has_mla and one KV head", lambda a: bool(a.has_mla) and a.k_buffer.shape[1] == 1),
        within_32_bits("q"),
        *_DECODE_RULES,
    ),
)

_register_fa2(CONTEXT, "context", "context_attention", _positive(lambda a: 1 if a.sm_scale is None else a.sm_scale))
