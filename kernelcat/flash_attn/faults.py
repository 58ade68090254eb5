"""The indices that these functions use themselves. Those that they only pass on are checked by the ops."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.flash_attn.batch import Tokens
from kernelcat.guards.indices import report


class Faults:
    """Which requests of one call of `function` have a bad index. They store nothing, and their results are NaN."""

    def __init__(self, function: str) -> None:
        self.function = function
        self.requests: Tensor | None = None

    def add(self, bad: Tensor) -> None:
        self.requests = bad if self.requests is None else self.requests | bad

    def checked(self, name: str, values: Tensor, most: Tensor | int, used: Tensor | None = None) -> Tensor:
        """A value for each request, with 0 in place of those outside `0 .. most`. Only those `used` can be bad."""
        outside = (values < 0) | (values > most)
        self.add(report(self.function, name, values, outside if used is None else outside & used))
        return values.masked_fill(outside, 0)

    def marked(self, queries: Tokens, result: Tensor) -> Tensor:
        """`result` has a row for each of the queries."""
        if self.requests is None or not queries.requests:
            return result
        request, token = queries.places()
        rows = self.requests[request] & (token >= 0)
        leading = queries.rows.dim() - 2
        return result.masked_fill(rows.view(*result.shape[:leading], *[1] * (result.dim() - leading)), torch.nan)
