"""What FlashInfer can do of the attention ops. It plans on the host, so none of these can be captured in a graph.

Its fa2 kernel rounds the softmax weights to q's dtype before it sums them, so an LSE can be off by one rounding: 2^-8
in bf16 and 2^-11 in fp16, absolute. Context-parallel decode, which reads the LSE, wants fp32 output and is declined.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from kernelcat.ops.common.dtypes import FP8, HALVES
from kernelcat.ops.common.rules import one_dtype, within_32_bits
from kernelcat.ops.common.specs import register_flashinfer
from kernelcat.ops.slots import verify
from kernelcat.ops.slots.context import CONTEXT
from kernelcat.ops.slots.decode import DECODE
from kernelcat.ops.slots.extend import EXTEND
from kernelcat.ops.slots.mtp import MTP
from kernelcat.ops.slots.qsa import QSA
from kernelcat.ops.slots.suffix import SUFFIX
from kernelcat.registry.op import Op
from kernelcat.registry.spec import CapabilityRequirement, Rule

Dims = Collection[tuple[int, int]]

FROM_SM80 = {CapabilityRequirement.cuda(min_sm=(8, 0), max_sm=(12, 1))}
_NARROW_DIMS = ((64, 64), (128, 128))
_DIMS = (*_NARROW_DIMS, (192, 128), (256, 256))


def limits(op: Op, v: str, pairs: Dims = _DIMS) -> list[Rule]:
    """What every kernel demands of the queries, the values `v` and the output."""
    wide = op.roles.get("out", v)  # as wide as the values that are read, which a cache need not be
    q, text = op.roles["q"], ", ".join(str(dim) if dim == v_dim else f"{dim}/{v_dim}" for dim, v_dim in pairs)
    return [
        Rule(f"head dims among {text}", lambda a: (getattr(a, q).shape[-1], getattr(a, wide).shape[-1]) in pairs),
        Rule(
            "head dim 128 or 256 for an fp8 cache",
            lambda a: getattr(a, v).dtype not in FP8 or getattr(a, q).shape[-1] in (128, 256),
        ),
        Rule(f"{v} in fp8 or the dtype of {q}", lambda a: getattr(a, v).dtype in (getattr(a, q).dtype, *FP8)),
        Rule("fewer than 2^31 rows of keys", lambda a: getattr(a, v).shape[:-2].numel() < 2**31),
        within_32_bits(q),
        *([one_dtype(q, op.roles["out"])] if "out" in op.roles else []),
    ]


def short_strides(*names: str) -> Rule:
    """The fa2 kernel keeps 32 bits of a stride. `names` are the values, since keys with other strides are copied."""
    return Rule(
        "strides of keys and values below 2^31",
        lambda a: all(stride < 2**31 for name in names for stride in getattr(a, name).stride()),
    )


def _register(op: Op, target: str, prepare: str, rules: list[Rule], **fields: Any) -> None:
    roles = {"kv": (*HALVES, torch.float8_e4m3fn)} if "kv" in op.roles else {}
    fields |= {"capabilities": FROM_SM80, "description": "FlashInfer's fa2 kernel; LSEs to the precision of q"}
    register_flashinfer(op, target, HALVES, roles, prepare=prepare, can_use=rules, **fields)


_WINDOW_ALONE = Rule(
    "no cache scales and no skip_extend with a window",
    lambda a: a.sliding_window_size <= 0 or (a.k_scale == a.v_scale == 1 and not a.skip_extend),
)
_EXTEND_STRIDES = short_strides("v_buffer", "v_extend")
_CORE = (
    (EXTEND, "extend:extend", "extend:prepare", "v_buffer", _EXTEND_STRIDES),
    (DECODE, "decode:decode", "decode:prepare", "v_buffer", short_strides("v_buffer")),
    (CONTEXT, "context:context_attention", "modules:load_for_qkv", "v", short_strides("v")),
)
_HONOURED = {"kv_scales", "logit_cap", "lse", "sinks", "skip_extend", "skip_prefix", "window"}

for _op, _target, _prepare, _v, _strides in _CORE:
    _rules = [*limits(_op, _v), _strides] + [_WINDOW_ALONE] * (_op is EXTEND)
    _register(_op, _target, _prepare, _rules, features=_HONOURED & _op.feature_names)
    # sm75 has no bf16, too little shared memory for the widest heads, and no Triton kernel.
    register_flashinfer(
        _op,
        _target,
        (torch.float16,),
        prepare=_prepare,
        capabilities={CapabilityRequirement.cuda(min_sm=(7, 5), max_sm=(7, 5))},
        name="flashinfer_sm75",
        priority=5,
        description="FlashInfer's fa2 kernel without options; never run on sm75",
        can_use=(*limits(_op, _v, _NARROW_DIMS), _strides),
    )

register_flashinfer(
    DECODE,
    "decode:decode_latent",
    HALVES,
    prepare="decode:prepare",
    capabilities=FROM_SM80,
    name="flashinfer_mla",
    priority=8,
    description="FlashInfer's MLA kernel: fa3 on sm90, and elsewhere fa2, which has never run",
    can_use=(
        *limits(DECODE, "v_buffer", [(576, 512)]),
        short_strides("v_buffer"),
        Rule("has_mla and one KV head", lambda a: bool(a.has_mla) and a.k_buffer.shape[1] == 1),
        Rule("values that are a view of the keys", lambda a: a.v_buffer.stride(0) == a.k_buffer.stride(0)),
    ),
)


def _unless_turned_down(rule: Rule) -> Rule:
    """The shapes of a call that verify_splitkv_fwd turns down are unchecked."""
    return Rule(rule.text, lambda a: verify._declines(a) or rule.holds(a))


_VERIFY_RULES = [
    Rule("a call that the op does not turn down", lambda a: not verify._declines(a)),
    *map(_unless_turned_down, limits(verify.VERIFY, "v_buffer")),
    _EXTEND_STRIDES,
]
_FLAT_PAGES = Rule(
    "pages that lie end to end", lambda a: all(t.stride(0) == t.shape[1] * t.stride(1) for t in (a.k, a.v))
)
_MTP_RULES = [*limits(MTP, "v"), short_strides("v"), _FLAT_PAGES]

_register(verify.VERIFY, "variants:verify", "variants:prepare_verify", _VERIFY_RULES, features=("kv_scales",))
_register(MTP, "variants:mtp", "modules:load_for_qkv", _MTP_RULES, features=("kv_scales",))
_register(QSA, "variants:qsa", "modules:load_for_qkv", [*limits(QSA, "v"), short_strides("v")])
_register(SUFFIX, "variants:suffix", "variants:prepare_suffix", [*limits(SUFFIX, "v_cache"), short_strides("v_cache")])
