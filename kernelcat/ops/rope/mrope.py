"""Multimodal RoPE, where a token has a position in time, height and width, and each lane follows one of them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import FLOATS, INDICES, KERNEL_FLOATS
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.rope.contract import check_axis_map, check_positions, check_rotary_dim, check_sections, check_table
from kernelcat.ops.rope.formula import cos_sin, interleaved_axes, rotate_in_place, sectioned_axes
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.results import NewTensor
from kernelcat.registry.spec import Rule


def _rotate_heads(tensors: Sequence[Tensor], head_size: int, angles: tuple[Tensor, Tensor], neox: bool) -> None:
    for x in tensors:
        rotate_in_place(x.unflatten(1, (x.shape[1] // head_size, head_size)), *angles, neox)


def triton_mrope_fused(
    q: Tensor,
    k: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    mrope_section: Sequence[int],
    head_size: int,
    rotary_dim: int,
    mrope_interleaved: bool,
    mrope_interleaved_glm: bool,
    is_neox_style: bool,
    axis_map: Tensor | None,
) -> None:
    """Three-axis RoPE, in place, on the first `rotary_dim` features of each head of `q` and `k [T, H * head_size]`.

    `cos_sin_cache` is `[P, rotary_dim]`, cosines then sines, and `positions` is `[3, T]`: time, height, width.
    `is_neox_style` pairs features (j, j + rotary_dim / 2), and otherwise (2j, 2j + 1). `mrope_section` counts the
    lanes of each axis. Lane j follows:

    - by default, the axis whose block it is in: first time, then height, then width;
    - with `mrope_interleaved`, axis j mod 3 while j < 3 * mrope_section[j mod 3], and time after that;
    - with `mrope_interleaved_glm` as well, `axis_map[j]`, in place of the sections. Otherwise `axis_map` is None.
    """
    if mrope_interleaved and mrope_interleaved_glm and axis_map is not None:
        axes = axis_map
    else:
        axes = sectioned_axes(mrope_section, mrope_interleaved, rotary_dim // 2, q.device)
    _rotate_heads((q, k), head_size, cos_sin(cos_sin_cache, positions, axes), is_neox_style)


def triton_ernie45_rope_fused_inplace(
    q: Tensor,
    k: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    mrope_section: Sequence[int],
    head_size: int,
    rotary_dim: int,
    is_neox_style: bool,
) -> None:
    """ERNIE-4.5-VL's three-axis RoPE, in place. The tensors are those of `triton_mrope_fused`.

    Here `mrope_section` is [height, width, time], with as many lanes for height as for width. Those lanes come first
    and alternate, height on the even ones; the rest follow time. A table on another device is copied at every call.
    """
    lane = torch.arange(rotary_dim // 2, device=q.device)
    axes = (1 + lane % 2) * (lane < mrope_section[0] + mrope_section[1])
    _rotate_heads((q, k), head_size, cos_sin(cos_sin_cache.to(q.device), positions, axes), is_neox_style)


def apply_interleaved_rope_triton(x: Tensor, mrope_section: Sequence[int]) -> Tensor:
    """Merge the three axes' cosines (or sines) `x [3, T, L]` into a new `[T, L]`. It rotates nothing.

    Lane j is copied from axis j mod 3 while j < 3 * mrope_section[j mod 3], and from axis 0 after that.
    """
    axes = interleaved_axes(mrope_section, x.shape[2], x.device)
    return x.gather(0, axes.expand(1, *x.shape[1:]))[0]


def _is_mapped(a: Arguments) -> bool:
    return bool(a.mrope_interleaved and a.mrope_interleaved_glm)


def _check_tensors(arguments: Arguments) -> Checker:
    c = Checker(arguments)
    c.flags("is_neox_style")
    head_size = c.integer("head_size", 1)
    check_rotary_dim(c, "rotary_dim", head_size)
    for name in ("q", "k"):
        if (width := c.tensor(name, "T _", FLOATS, written=True).shape[1]) % head_size:
            fail(name, f"rows of whole heads of {head_size}", f"rows of {width}")
    check_table(c, "cos_sin_cache")
    c.tensor("positions", "3 T", INDICES)
    return c


def _check_mrope(arguments: Arguments) -> None:
    c = _check_tensors(arguments)
    c.flags("mrope_interleaved", "mrope_interleaved_glm")
    if arguments.mrope_interleaved_glm and not arguments.mrope_interleaved:
        fail("mrope_interleaved_glm", "False without mrope_interleaved, of which it is a form", True)
    if _is_mapped(arguments):
        check_axis_map(c, "axis_map")
    else:
        c.unused("without mrope_interleaved_glm", "axis_map")
        check_sections(c, c["lanes"])


def _check_ernie(arguments: Arguments) -> None:
    c = _check_tensors(arguments)
    check_sections(c, c["lanes"])
    if arguments.mrope_section[0] != arguments.mrope_section[1]:
        fail("mrope_section", "as many lanes for height as for width", list(arguments.mrope_section))


def _check_mrope_values(a: Arguments) -> None:
    check_positions("positions", a.positions, a.cos_sin_cache)
    if _is_mapped(a):
        check_range("axis_map", a.axis_map, 0, 2)


def _check_interleave(arguments: Arguments) -> None:
    c = Checker(arguments)
    c.tensor("x", "3 T L", FLOATS)
    check_sections(c, None)


_ROLES = {"q": "q", "k": "k"}
_ADJACENT = Feature("adjacent_pairs", lambda a: not a.is_neox_style, {"is_neox_style": True})

MROPE = register_op(
    Op(
        "attention.triton_mrope_fused",
        triton_mrope_fused,
        check=_check_mrope,
        check_values=_check_mrope_values,
        writes=("q", "k"),
        roles=_ROLES,
        features=(
            _ADJACENT,
            Feature("interleaved_axes", lambda a: a.mrope_interleaved, {"mrope_interleaved": False}),
            Feature("axis_map", _is_mapped, {"mrope_interleaved_glm": False, "axis_map": None}),
        ),
        reference_graph_safe=True,
        cases="kernelcat.ops.rope.cases.mrope:MROPE",
    )
)

ERNIE = register_op(
    Op(
        "attention.triton_ernie45_rope_fused_inplace",
        triton_ernie45_rope_fused_inplace,
        check=_check_ernie,
        check_values=lambda a: check_positions("positions", a.positions, a.cos_sin_cache),
        writes=("q", "k"),
        roles=_ROLES,
        features=(_ADJACENT,),
        anywhere=("cos_sin_cache",),
        cases="kernelcat.ops.rope.cases.mrope:ERNIE",
    )
)

INTERLEAVE = register_op(
    Op(
        "attention.apply_interleaved_rope_triton",
        apply_interleaved_rope_triton,
        check=_check_interleave,
        roles={"x": "x"},
        reference_graph_safe=True,
        returns=lambda a: NewTensor(a.x.shape[1:], a.x.dtype),
        cases="kernelcat.ops.rope.cases.mrope:INTERLEAVE",
    )
)

register_triton(
    MROPE,
    "rope.apply:mrope",
    KERNEL_FLOATS,
    features={"adjacent_pairs", "interleaved_axes", "axis_map"},
    description="The kernel of apply_rope, with a position for each lane",
    batch_invariant=True,
)
register_triton(
    ERNIE,
    "rope.apply:ernie_rope",
    KERNEL_FLOATS,
    features={"adjacent_pairs"},
    can_use=[Rule("the table on the device of q", lambda a: a.cos_sin_cache.device == a.q.device)],
    description="The kernel of apply_rope, with a position for each lane",
    batch_invariant=True,
)
register_triton(
    ERNIE,
    "rope.apply:ernie_rope",
    KERNEL_FLOATS,
    name="copies_table",
    priority=5,
    features={"adjacent_pairs"},
    graph_safe=False,
    description="The same after copying the table from another device",
    batch_invariant=True,
)
register_triton(
    INTERLEAVE, "rope.interleave:interleave", FLOATS, description="One gather, any strides", batch_invariant=True
)
