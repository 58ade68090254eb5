"""Two faults of Inductor that make a custom op write to the wrong place when it is given a view, such as `pool[:, 1]`.

Such a view reaches Inductor as `as_strided(pool, sizes, strides, offset)`. Each repair acts only where its fault is.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._inductor.lowering import lowerings, register_lowering
from torch._inductor.virtualized import V

aten = torch.ops.aten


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


@functools.cache
def mend() -> None:
    if aten.sym_storage_offset.default not in lowerings:
        register_lowering(aten.sym_storage_offset.default)(_storage_offset)
    lowerings[aten.as_strided.default] = functools.partial(_as_strided, lowerings[aten.as_strided.default])
