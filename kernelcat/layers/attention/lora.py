"""Low-rank adapters, of which each token picks one."""

from __future__ import annotations

import torch
from torch import Tensor, nn


class AdapterSlots(nn.Module):
    """Room for `slots` adapters of one projection, `width` ranks each. Loading one moves no buffer.

    Every token goes through all the slots' down projections in one product, and keeps the columns of its own. So no
    shape depends on which adapters a batch uses.
    """

    down: Tensor
    up: Tensor
    owner: Tensor

    def __init__(self, inputs: int, outputs: int, slots: int, width: int, like: Tensor) -> None:
        super().__init__()
        self.register_buffer("down", like.new_zeros(slots, width, inputs), persistent=False)
        self.register_buffer("up", like.new_zeros(slots, width, outputs), persistent=False)
        self.register_buffer("owner", torch.arange(slots * width, device=like.device) // width, persistent=False)

    def forward(self, x: Tensor, adapters: Tensor) -> Tensor:
        """What to add to the projection of `x [T, inputs]`, given each token's slot, or -1 for none."""
        low = nn.functional.linear(x, self.down.flatten(0, 1))
        return torch.where(adapters[:, None] == self.owner, low, 0) @ self.up.flatten(0, 1)
