"""How a layer leaves its keys, or its selection of keys, for later layers of the same step."""

from __future__ import annotations

from typing import Any

import torch

from kernelcat.layers.paged_step import PagedStep


class HandoverError(RuntimeError):
    """A layer was called before the one whose result it reads."""


class Handover:
    """The layer `source` calls `give` in each step, and the later layers that share this object call `take`.

    It holds one step's value, so a set of layers serves one step at a time.
    """

    def __init__(self, source: int) -> None:
        self.source = source
        self._step: PagedStep | None = None
        self._value: Any = None

    def give(self, step: PagedStep, value: Any) -> None:
        self._step, self._value = step, value

    def take(self, step: PagedStep) -> Any:
        if self._step is None or not _may_be_same(self._step, step):
            raise HandoverError(f"this layer reads what layer {self.source} computes; run that first, on the same step")
        return self._value

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a model does not take the last step's tensors along."""
        return {"source": self.source, "_step": None, "_value": None}


def _may_be_same(first: PagedStep, second: PagedStep) -> bool:
    """Without a cache each layer makes a step of its own, and the compiler would specialise on a step's identity."""
    cacheless = first.block_tables.shape[1] == 0 and second.block_tables.shape[1] == 0
    if cacheless or torch.compiler.is_compiling():
        return first.slots.shape == second.slots.shape and first.block_tables.shape == second.block_tables.shape
    return first is second
