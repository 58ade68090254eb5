"""The rehearsal of one kind of layer, given by its dims and options."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kernelcat.ops.common.catalog import CATALOG
from kernelcat.ops.common.dtypes import INDICES
from kernelcat.ops.paged.pools import POOLS
from kernelcat.ops.paged.quantised import NVFP4
from kernelcat.registry.op import Op
from kernelcat.serving.model_calls import ALIASES, BUILDERS, MADE_HERE, CallBuilder, Keywords, LayerShape
from kernelcat.serving.storage_views import mapped
from kernelcat.serving.values import Blanks, layout_of
from kernelcat.serving.warm_up import Stage

_ON_SLOT_LISTS = ("attention.decode_attention_fwd", "attention.extend_attention_fwd")
_ONLY_PAGED = (torch.int8, NVFP4)
_MOVE = "attention.move_paged_kv"


def ops_named(names: Collection[str] | None, kv_dtype: torch.dtype | None) -> list[Op]:
    if names is None:
        names = [name for name in BUILDERS if name not in _ON_SLOT_LISTS or kv_dtype not in _ONLY_PAGED]
    if isinstance(names, str):
        raise TypeError(f"warm_up: ops: expected a collection of names, got the string {names!r}")
    full = [name if name in BUILDERS else f"attention.{name}" for name in names]
    if not full or not BUILDERS.keys() >= set(full):
        known = ", ".join(name.partition(".")[2] for name in BUILDERS)
        raise ValueError(f"warm_up: ops: expected some of {known}, got {list(names)}")
    return [CATALOG.op(name) for name in dict.fromkeys(full)]


def check_caches(caches: Any, ops: Sequence[Op], device: torch.device) -> None:
    tensors = isinstance(caches, (list, tuple)) and all(x is None or isinstance(x, torch.Tensor) for x in caches)
    if not tensors or not 1 <= len(caches) <= len(POOLS):
        raise TypeError(f"warm_up: caches: expected a tuple of {', '.join(POOLS)}, or of the first of them")
    if strays := [cache.device for cache in caches if cache is not None and cache.device != device]:
        raise ValueError(f"warm_up: caches: expected tensors on {device}, got one on {strays[0]}")
    if not any(op.name == _MOVE for op in ops):
        raise TypeError("warm_up: caches: expected None, since move_paged_kv is not among the ops")


@dataclass(frozen=True)
class LayerRehearsal:
    model: LayerShape
    ops: Sequence[Op]

    def __post_init__(self) -> None:
        model, ops = self.model, self.ops
        if model.shared_kv and model.v_dim > model.head_dim:
            raise ValueError(f"warm_up: v_dim: expected at most head_dim with shared_kv, got {model.v_dim}")
        taken = {name for op in ops for name in op.signature.parameters}
        for name in model.options:
            if name in MADE_HERE:
                raise TypeError(f"warm_up: {name} follows from the dims and the batch, and cannot be given")
            if name not in taken and ALIASES.get(name) not in taken:
                raise TypeError(f"warm_up: {name} is an argument of none of {', '.join(op.name for op in ops)}")

    def __call__(self, stage: Stage) -> None:
        for op in self.ops:
            for batch in self.model.batches(op.name, stage.card.sm_count):
                if stage.wants(op):
                    builder = CallBuilder(self.model, batch, stage.make, stage.card.sm_count)
                    with stage.if_it_fits():
                        for call in BUILDERS[op.name](builder, op.signature.parameters.keys()):
                            stage.check(op, call)
            if op.name == _MOVE and self.model.caches and stage.wants(op):
                for call in self._idle_moves(stage):
                    stage.run(op, call)

    def _idle_moves(self, stage: Stage) -> Iterator[Keywords]:
        """Moves that do nothing, on the engine's own caches, since the kernels are compiled for their strides."""
        caches, device = self.model.caches, stage.make.device
        if isinstance(stage.make, Blanks):
            caches, device = mapped(caches, layout_of, ()), torch.device("meta")
        call = {"v_cache": None} | dict(zip(POOLS, caches, strict=False))
        given = {name: value for name, value in self.model.options.items() if name in ("kv_layout", "whole_pages")}
        for dtype, whole_pages in itertools.product(INDICES, (False, True)):
            moves = dict.fromkeys(("sources", "destinations"), torch.full((2,), -1, dtype=dtype, device=device))
            yield call | moves | {"whole_pages": whole_pages} | given

    def for_later(self) -> LayerRehearsal:
        return replace(self, model=replace(self.model, options=mapped(self.model.options, layout_of, ()), caches=()))
