"""Buffers that keep their precision under `to`, and their values on the way through the meta device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class PreciseBuffers(nn.Module):
    """A module whose own buffers follow `to` onto a device, but not into a narrower dtype.

    Its constants, which no checkpoint holds, also keep their values under `to_empty`.
    """

    def __init__(self) -> None:
        super().__init__()
        # For each constant, its values while the buffer is on the meta device.
        self._constants: dict[str, Tensor | None] = {}

    def _add_constant(self, name: str, values: Tensor, *, persistent: bool) -> None:
        self.register_buffer(name, values, persistent=persistent)
        self._constants[name] = None

    def _values_of(self, name: str, buffer: Tensor, device: torch.device) -> Tensor:
        if not buffer.is_meta:
            return buffer
        if (kept := self._constants[name]) is not None:
            return kept
        if remake := getattr(buffer, "remake", None):  # as `attention.build_rope_table` offers
            return remake(device)
        raise ValueError(f"{name}: it was made on the meta device and has no values; make it with device='cpu'")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = dict(self.named_buffers(recurse=False, remove_duplicate=False))
        super()._apply(fn, recurse)
        for name, old in before.items():
            new = self.get_buffer(name)
            narrowed = old.numel() and new.element_size() < old.element_size()
            if name not in self._constants:
                if narrowed:
                    setattr(self, name, old.to(new.device))
            elif new.is_meta and old.is_meta:
                setattr(self, name, old)
            elif new is not old:
                values = self._values_of(name, old, new.device)
                self._constants[name] = values if new.is_meta else None
                with torch.inference_mode(False):
                    setattr(self, name, values.to(new.device, old.dtype if narrowed else new.dtype))
        return self
