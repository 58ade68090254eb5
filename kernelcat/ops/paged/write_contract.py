"""The checks and features of attention.write_paged_kv."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import FLOATS, INDICES
from kernelcat.ops.paged.addressing import by_token
from kernelcat.ops.paged.contract import check_scale
from kernelcat.ops.paged.pools import check_pools
from kernelcat.ops.rope.contract import check_axis_map, check_eps, check_positions, check_sections, check_table
from kernelcat.registry.op import Arguments, Feature

_LAST_POSITION = 2**31 - 2
_ROPE_DEFAULTS = {
    "is_neox": True,
    "rotate_last": False,
    "mrope_section": None,
    "mrope_interleaved": False,
    "mrope_axis_map": None,
}


def _check_unused(a: Arguments, cause: str, **defaults: object) -> None:
    for name, default in defaults.items():
        value = getattr(a, name)
        if value is not None if default is None else value != default:
            fail(name, f"{default}, since {cause}", "a tensor" if isinstance(value, Tensor) else value)


def _is_multimodal(a: Arguments) -> bool:
    return a.mrope_section is not None or a.mrope_axis_map is not None


def _check_sources(a: Arguments, c: Checker) -> None:
    """It sets the axes Hq and Dq."""
    kv_width = c["Hkv"] * (c["D"] + c["Dv"])
    if a.v_cache is None:
        _check_unused(a, "v_cache is None", v=None, v_scale=None, v_norm=None)
    if a.k is None:
        _check_unused(a, "k is None and qkv is packed", v=None)
        width = c.tensor("qkv", "T _", FLOATS).shape[1]
        c["Hq"], c["Dq"] = (width - kv_width) // c["D"], c["D"]
        if width < kv_width or (width - kv_width) % c["D"]:
            fail(
                "qkv",
                f"rows of query heads of {c['D']}, then {kv_width} features of keys and values",
                f"rows of {width}",
            )
    else:
        dtype = c.tensor("k", "T Hkv D", FLOATS).dtype
        c.tensor("v", "T Hkv Dv", dtype, optional=a.v_cache is None)
        if c.tensor("qkv", "T Hq Dq", dtype, optional=True) is None:
            c["Hq"], c["Dq"] = 0, c["D"]
            _check_unused(a, "there are no queries", q_norm=None, q_scale=None, q_temperature=0.0)
    c.tensor("bias", str(c["Hq"] * c["Dq"] + kv_width), FLOATS, optional=True)


def _check_norms(c: Checker) -> None:
    check_eps(c, "norm_eps")
    for name, dim in (("q_norm", c["Dq"]), ("k_norm", c["D"]), ("v_norm", c["Dv"])):
        weight = c.tensor(name, ">=1", FLOATS, optional=True)
        if weight is not None and len(weight) > dim:
            fail(name, f"at most the head dim's {dim} weights", len(weight))


def _check_rope(a: Arguments, c: Checker) -> None:
    c.flags("is_neox", "rotate_last", "mrope_interleaved")
    if a.cos_sin is None:
        _check_unused(a, "cos_sin is None", **_ROPE_DEFAULTS)
        if not a.q_temperature:
            _check_unused(a, "cos_sin is None", positions=None)
        return
    check_table(c, "cos_sin")
    dim, c["lanes"] = min(c["Dq"], c["D"]), c["R"] // 2
    if c["R"] % 2 or not 0 < c["R"] <= dim:
        fail("cos_sin", f"an even number of columns, from 2 to the head dim {dim}", c["R"])
    if c["T"] and not c["P"]:
        fail("cos_sin", "a row for each of the positions", "no rows")
    if a.mrope_section is not None:
        check_sections(c, c["lanes"])
        _check_unused(a, "mrope_section is given", mrope_axis_map=None)
    else:
        _check_unused(a, "mrope_section is None", mrope_interleaved=False)
    if a.mrope_axis_map is not None:
        check_axis_map(c, "mrope_axis_map")
    c.tensor("positions", "3 T" if _is_multimodal(a) else "T", INDICES)


def _check_temperature(a: Arguments, c: Checker) -> None:
    c.integer("temperature_length", 1, _LAST_POSITION)
    c.integer("temperature_offset", 0, _LAST_POSITION)
    if not c.number("q_temperature"):
        _check_unused(a, "q_temperature is 0", temperature_length=1, temperature_offset=0)
    elif _is_multimodal(a):
        fail("q_temperature", "0, since a multimodal token has three positions", a.q_temperature)
    else:
        c.tensor("positions", "T", INDICES)


def check(a: Arguments) -> None:
    c = Checker(a)
    check_pools(c)
    _check_sources(a, c)
    if c.tensor("slots", "_", INDICES).shape[0] > c["T"]:
        fail("slots", f"at most one for each of the {c['T']} tokens", a.slots.shape[0])
    _check_norms(c)
    _check_temperature(a, c)
    _check_rope(a, c)
    check_scale(c, "q_scale", "Hq")
    check_scale(c, "k_scale", "Hkv")
    check_scale(c, "v_scale", "Hkv")
    for name, cache in (("k_scale", a.k_cache), ("v_scale", a.v_cache)):
        if cache is not None and cache.dtype == torch.int8 and c.value(name) is None:
            fail(name, "a scale for an int8 cache, which would otherwise round every value to an integer", None)


def check_values(a: Arguments) -> None:
    page_size = by_token(a.k_cache, a.kv_layout).shape[1]
    check_range("slots", a.slots, None, len(a.k_cache) * page_size - 1)
    if a.cos_sin is not None:
        check_positions("positions", a.positions, a.cos_sin)
    elif a.q_temperature:
        check_range("positions", a.positions, 0, _LAST_POSITION)
    if a.mrope_axis_map is not None:
        check_range("mrope_axis_map", a.mrope_axis_map, 0, 2)


def _given(name: str, *arguments: str) -> Feature:
    return Feature(name, lambda a: any(getattr(a, each) is not None for each in arguments), dict.fromkeys(arguments))


FEATURES = (
    _given("bias", "bias"),
    _given("qk_norm", "q_norm", "k_norm"),
    _given("v_norm", "v_norm"),
    Feature("rope", lambda a: a.cos_sin is not None, dict.fromkeys(("cos_sin", "positions"))),
    Feature("adjacent_pairs", lambda a: not a.is_neox, {"is_neox": True}),
    Feature("rotate_last", lambda a: a.rotate_last, {"rotate_last": False}),
    Feature("mrope", _is_multimodal, dict.fromkeys(("mrope_section", "mrope_axis_map", "cos_sin", "positions"))),
    Feature(
        "temperature",
        lambda a: a.q_temperature != 0,
        {"q_temperature": 0.0, "temperature_length": 1, "temperature_offset": 0, "positions": None},
    ),
    _given("fp8_queries", "q_scale"),
    _given("kv_scales", "k_scale", "v_scale"),
)
