"""Low-rank adapters, of which each token picks one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class AdapterSlots(nn.Module):
    """Room for `slots` adapters of one projection, `width` ranks each. Loading one moves no buffer.

    Every token goes through all the slots' down projections in one product, and keeps the columns of its own. So no
    shape depends on which adapters a batch uses.
    """

    down: Tensor
    up: Tensor

    def __init__(self, inputs: int, outputs: int, slots: int, width: int, like: Tensor) -> None:
        super().__init__()
        self.register_buffer("down", like.new_zeros(slots, width, inputs), persistent=False)
        self.register_buffer("up", like.new_zeros(slots, width, outputs), persistent=False)

    def forward(self, x: Tensor, adapters: Tensor) -> Tensor:
        """What to add to the projection of `x [T, inputs]`, given each token's slot, or -1 for none.

        A token whose slot does not exist gets NaN.
        """
        slots, width = self.down.shape[:2]
        low = nn.functional.linear(x, self.down.flatten(0, 1)).unflatten(1, (slots, width))
        chosen = adapters[:, None, None]
        others = torch.where((chosen < -1) | (chosen >= slots), torch.nan, 0).to(low.dtype)
        own = chosen == torch.arange(slots, device=x.device)[:, None]
        return torch.where(own, low, others).flatten(1) @ self.up.flatten(0, 1)

    def contain(self, slots: slice = slice(None)) -> None:
        """Keep NaN and infinity to the tokens of their own slot. Call it after every change of the weights.

        The other tokens meet `up` with zeros, which would not cancel such a value. So it moves to its rank in `down`,
        whose products they drop.
        """
        broken = ~self.up[slots].isfinite()
        self.down[slots].masked_fill_(broken.any(2, keepdim=True), torch.nan)
        self.up[slots].masked_fill_(broken, 0)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`load_weights` does not fill the slots, so `to_empty` must not leave them unwritten."""
        before = self.down, self.up
        super()._apply(fn, recurse)
        if self.up is not before[1]:
            for old, new in zip(before, (self.down, self.up), strict=True):
                new.zero_() if old.is_meta else new.copy_(old)
            self.contain()  # A narrower dtype may have overflowed.
        return self
