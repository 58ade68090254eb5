"""Small integer tensors for answers that are worked out from the formulas."""

import torch

from tests.support import DEVICE, ints

# What an output holds where nothing was written.
_ = -9


def blank(*shape):
    return torch.full(shape, _, dtype=torch.int32, device=DEVICE)


def pool(rows=3, width=10):
    """A `req_to_token` in which position p of row r has the slot 100 * r + p."""
    return ints([[100 * row + position for position in range(width)] for row in range(rows)])
