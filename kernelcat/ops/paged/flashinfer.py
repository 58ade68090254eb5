"""What FlashInfer can do of attention.paged_attention. An option that a kernel would drop is not declared."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from kernelcat.ops.common.dtypes import HALVES
from kernelcat.ops.common.rules import one_dtype
from kernelcat.ops.common.specs import register_flashinfer
from kernelcat.ops.paged.addressing import by_token
from kernelcat.ops.paged.paged_attention import PAGED_ATTENTION
from kernelcat.ops.slots.flashinfer import FROM_SM80, limits, short_strides
from kernelcat.registry.op import Arguments
from kernelcat.registry.spec import CapabilityRequirement, Rule

_E4M3 = torch.float8_e4m3fn
_SAME_DIMS = ((64, 64), (128, 128), (256, 256))


def _sms(*sms: tuple[int, int]) -> set[CapabilityRequirement]:
    return {CapabilityRequirement.cuda(min_sm=sm, max_sm=sm) for sm in sms}


def _at_most_queries(most: int) -> Rule:
    return Rule(f"a max_seqlen_q of at most {most}", lambda a: a.max_seqlen_q <= most)


def _whole_heads_apart(a: Arguments) -> bool:
    """XQA counts strides in heads, in 32 bits, and takes those of the keys for the values."""
    *strides, _ = a.k_cache.stride()
    dim = a.q.shape[2]
    fits = len(a.k_cache) * max(strides) // dim < 2**32
    return fits and a.k_cache.stride() == a.v_cache.stride() and not any(stride % dim for stride in strides)


_ONE_SCALE = Rule(
    "one scale for all heads",
    lambda a: all(not isinstance(s, torch.Tensor) or s.numel() == 1 for s in (a.q_scale, a.k_scale, a.v_scale)),
)
_CAUSAL_WINDOW = Rule("causality with a window", lambda a: bool(a.causal) or a.window_left < 0)
_TILED = (
    Rule("pages of 16, 32, 64 or 128", lambda a: by_token(a.k_cache, a.kv_layout).shape[1] in (16, 32, 64, 128)),
    Rule(
        "at most 16 query heads to a KV head", lambda a: a.q.shape[1] <= 16 * by_token(a.k_cache, a.kv_layout).shape[2]
    ),
    Rule("at most 65,535 requests", lambda a: len(a.seq_lens) < 2**16),
)


def _register(name: str, target: str, prepare: str, q: Collection[Any], kv: Collection[Any], **fields: Any) -> None:
    # These adapters check the pages that they list, which is much quicker than the op's loop over the requests.
    fields["trusts_indices"] = False
    register_flashinfer(PAGED_ATTENTION, target, q, {"kv": kv}, name=name, prepare=prepare, **fields)


_FA2_FEATURES = {"window", "logit_cap", "kv_scales", "lse"}
_FA2_RULES = (*limits(PAGED_ATTENTION, "v_cache"), short_strides("v_cache"), _ONE_SCALE)

_register(
    "flashinfer",
    "paged_attention:prefill",
    "paged_attention:prepare",
    HALVES,
    (*HALVES, _E4M3),
    capabilities=FROM_SM80,
    description="FlashInfer's paged prefill, on fa2; LSEs to the precision of q",
    features={*_FA2_FEATURES, "not_causal"},
    can_use=(*_FA2_RULES, _CAUSAL_WINDOW),
)

_register(
    "flashinfer_decode",
    "paged_attention:decode",
    "paged_attention:prepare",
    HALVES,
    (*HALVES, _E4M3),
    priority=12,
    capabilities=FROM_SM80,
    description="FlashInfer's paged decode, on tensor cores; LSEs to the precision of q",
    features=_FA2_FEATURES,
    can_use=(
        *_FA2_RULES,
        _at_most_queries(1),
        Rule("values as wide as the keys", lambda a: a.v_cache.shape[3] == a.q.shape[2]),
    ),
)

# On an fp8 cache XQA rounds the queries to fp8 too on sm90, and on any other it drops the values' scale.
_register(
    "xqa",
    "xqa:decode",
    "xqa:prepare",
    HALVES,
    HALVES,
    priority=14,
    capabilities=_sms((9, 0), (10, 0), (10, 3), (12, 0), (12, 1)),
    description="FlashInfer's XQA decode; never run on other cards than sm90",
    features={"window", "sinks"},
    graph_safe=True,
    can_use=(
        *limits(PAGED_ATTENTION, "v_cache", _SAME_DIMS),
        *_TILED,
        _at_most_queries(1),
        Rule("keys and values with equal strides that are multiples of the head dim", _whole_heads_apart),
    ),
)

_TRTLLM_FEATURES = {"window", "sinks", "kv_scales", "q_scale", "lse"}
_TRTLLM_RULES = (
    *limits(PAGED_ATTENTION, "v_cache", _SAME_DIMS),
    *_TILED,
    _ONE_SCALE,
    Rule("a positive sm_scale", lambda a: a.sm_scale is None or a.sm_scale > 0),
    Rule("no LSE together with sinks", lambda a: a.sinks is None or not a.return_lse),
    Rule("cache strides below 2^31", lambda a: max(a.k_cache.stride()) < 2**31),
)

_register(
    "trtllm_context",
    "trtllm:context",
    "trtllm:prepare_context",
    (*HALVES, _E4M3),
    (*HALVES, _E4M3),
    priority=13,
    capabilities=_sms((10, 0), (10, 3)),
    description="FlashInfer's trtllm-gen context kernels; never run on sm100 or sm103",
    features={*_TRTLLM_FEATURES, "not_causal"},
    can_use=(*_TRTLLM_RULES, _CAUSAL_WINDOW, one_dtype("q", "k_cache")),
)

_register(
    "trtllm_decode",
    "trtllm:decode",
    "trtllm:prepare_decode",
    (*HALVES, _E4M3),
    (*HALVES, _E4M3),
    priority=16,
    capabilities=_sms((10, 0), (10, 3)),
    description="FlashInfer's trtllm-gen decode kernels; never run on sm100 or sm103",
    features=_TRTLLM_FEATURES,
    can_use=(
        *_TRTLLM_RULES,
        _at_most_queries(8),
        Rule("bf16 or e4m3 queries on an fp8 cache", lambda a: a.q.dtype != torch.float16 or a.k_cache.dtype != _E4M3),
    ),
)
