"""Faults of the compiler that make a custom op write to the wrong place when given a view, such as `pool[:, 1]`.

Such a view reaches Inductor as `as_strided(pool, sizes, strides, offset)`. Each repair acts only where its fault is.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch
from torch._inductor.lowering import lowerings, register_lowering
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import statically_known_true

from kernelcat.compat.patches import PATCHES

_AS_STRIDED, _OFFSET = torch.ops.aten.as_strided.default, torch.ops.aten.sym_storage_offset.default
auto_functionalize: Any = importlib.import_module("torch._higher_order_ops.auto_functionalize")


def _expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, torch.SymInt) else number


def _storage_offset(tensor: Any) -> Any:
    """Without a lowering like those of sizes and strides, a symbolic offset is taken for 0."""
    return _expression(V.graph.current_node.meta["val"])


def _as_strided(lowering: Any, tensor: Any, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    """The offset counts from the storage's start. PyTorch 2.11 adds it to an input that itself starts further on."""
    view = lowering(tensor, size, stride, storage_offset)
    if storage_offset is not None and (view.get_layout().offset - storage_offset).expand() == 0:
        inputs = V.graph.current_node.graph.find_nodes(op="placeholder")
        start = sum(_expression(n.meta["val"].storage_offset()) for n in inputs if n.name == view.get_name())
        if start != 0:
            return lowering(tensor, size, stride, storage_offset - start)
    return view


def _as_slice(original: Any, base: Any, view: Any) -> Any:
    """PyTorch passes some views on as slices, and counts their start from the storage's rather than the base's."""
    return original(base, view) if statically_known_true(base.storage_offset() == 0) else None


@functools.cache
def mend() -> None:
    if PATCHES["inductor-slices"].applies_to(torch.__version__):
        auto_functionalize.try_use_slice = functools.partial(_as_slice, auto_functionalize.try_use_slice)
    if PATCHES["inductor-symbolic-offsets"].applies_to(torch.__version__) and _OFFSET not in lowerings:
        register_lowering(_OFFSET)(_storage_offset)
    if PATCHES["inductor-input-offsets"].applies_to(torch.__version__):
        lowerings[_AS_STRIDED] = functools.partial(_as_strided, lowerings[_AS_STRIDED])
