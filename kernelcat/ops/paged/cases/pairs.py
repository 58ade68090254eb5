"""A small set of cases in which every two options that can meet do."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from kernelcat.ops.paged.cases.options import E4M3, E5M2
from kernelcat.ops.paged.quantised import NVFP4

_TENSORS = (
    *("sinks", "alibi", "number_scales", "tensor_scales", "head_scales", "position_offsets", "relative_table"),
    *("relative_buckets", "custom_mask", "tree_mask", "shift", "q_scale", "out_scale", "nvfp4_output", "out"),
    *("key_bounds", "request_alibi", "request_scales", "grouped_q_scale", "qv", "swizzled_nvfp4"),
)
SHARED: dict[str, dict[str, Any]] = {
    "not_causal": {"causal": False},
    "sm_scale": {"sm_scale": 0.1},
    "window": {"window_left": 11},
    "chunk": {"chunk_size": 24},
    "sink_tokens": {"sink_tokens": 3},
    "logit_cap": {"logit_cap": 1.5},
    "window_right": {"window_right": 1},
    "lse": {"return_lse": True},
    "logn": {"logn_length": 16},
    "block_sparse": {"block_sparse": (4, 2, 3, 1)},
    "interleaved_shift": {"uses": ("partial_shift",), "shift_is_neox": False},
    "shared_values": {"shared": True, "v_dim": 48},
    "int8_cache": {"kv_dtype": torch.int8},
    "e4m3_cache": {"kv_dtype": E4M3},
    "e5m2_cache": {"kv_dtype": E5M2},
    "nvfp4_cache": {"kv_dtype": NVFP4},
    "fp8_queries": {"dtype": E4M3},
    "out_dtype": {"out_dtype": torch.float32},
    "fp8_output": {"out_dtype": E4M3},
    **{name: {"uses": (name,)} for name in _TENSORS},
}
"""The parameters that switch each option on."""
PAGED = {**SHARED, "cyclic": {"cyclic": True}, "cache_indirection": {"beams": True}}

_SCALES = ("number_scales", "tensor_scales", "head_scales", "request_scales")
_CACHES = ("int8_cache", "e4m3_cache", "e5m2_cache", "nvfp4_cache")
_SHIFTS = ("shift", "interleaved_shift")
ALTERNATIVES = (
    _SCALES,
    ("alibi", "request_alibi"),
    ("q_scale", "grouped_q_scale"),
    ("relative_table", "relative_buckets"),
    _SHIFTS,
    _CACHES,
    ("out_dtype", "fp8_output", "nvfp4_output", "swizzled_nvfp4"),
)
"""Values of one argument, of which a call has one."""
MEANINGLESS = (
    *(("fp8_queries", other) for other in ("int8_cache", "nvfp4_cache", "qv", *_SHIFTS)),
    *(("qv", other) for other in (*_SCALES, *_CACHES, *_SHIFTS)),
)
"""The pairs that raise."""
NEEDS = {
    "sink_tokens": ("window",),
    "window_right": ("not_causal",),
    "cyclic": ("window", "chunk"),
    "fp8_queries": ("e4m3_cache", "e5m2_cache"),
}
"""Options that need one of these others beside them."""

_APART = {frozenset(pair) for group in (*ALTERNATIVES, *MEANINGLESS) for pair in itertools.combinations(group, 2)}


def _with(chosen: Sequence[str], name: str) -> list[str] | None:
    """`chosen`, `name` and what that needs; None if they cannot meet."""
    if name in chosen:
        return list(chosen)
    if any(frozenset((name, other)) in _APART for other in chosen):
        return None
    joined, needs = [*chosen, name], NEEDS.get(name, ())
    if not needs or set(needs) & set(chosen):
        return joined
    return next(filter(None, (_with(joined, needed) for needed in needs)), None)


def covering(options: Collection[str], most: int) -> list[list[str]]:
    """Greedily, groups of at most `most` options. More at once would leave few keys visible."""
    unmet = {a: [b for b in options if a != b and frozenset((a, b)) not in _APART] for a in options}

    def gain(group: list[str]) -> int:
        return sum(b in unmet[a] for a, b in itertools.combinations(group, 2))

    groups = []
    while unmet[first := max(options, key=lambda name: len(unmet[name]))]:
        pair = sorted((first, unmet[first][0]), key=lambda name: name in NEEDS)
        group = _with(_with([], pair[0]) or [], pair[1])
        assert group is not None
        while True:
            larger = (_with(group, name) for name in options if any(other in unmet[name] for other in group))
            best = max((g for g in larger if g and len(group) < len(g) <= most), key=gain, default=None)
            if best is None:
                break
            group = best
        groups.append(group)
        for name in group:
            unmet[name] = [other for other in unmet[name] if other not in group]
    return groups


def parameters(options: Mapping[str, Mapping[str, Any]], group: Collection[str]) -> dict[str, Any]:
    """The parameters of a case with the options `group`."""
    chosen = [option for name, option in options.items() if name in group]
    merged = {name: value for option in chosen for name, value in option.items()}
    return merged | {"uses": tuple(name for option in chosen for name in option.get("uses", ()))}


def _requests(group: Collection[str]) -> tuple[tuple[int, int], ...]:
    """(keys, queries) of drafts, a decode, an empty request, a chunk of prefill, a graph's padding, and a prompt.

    Where it may, the last has more queries than keys.
    """
    return (75, 7), (51, 1), (20, 0), (23, 14), (0, 1), (5 if "position_offsets" in group else 3, 5)


def cases(options: Mapping[str, Mapping[str, Any]], most: int, turns: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The covering cases by name, each with the next of `turns` for the parameters that are no options."""
    found = {}
    for number, (group, turn) in enumerate(zip(covering(options, most), itertools.cycle(turns))):
        if "swizzled_nvfp4" in group and "layout" in turn:  # such an output is a matrix of tokens
            turn = {**turn, "layout": "NHD"}
        found[f"pairs_{number:02}"] = {
            "requests": _requests(group),
            "spare_rows": 1,
            **turn,
            **parameters(options, group),
        }
    return found
