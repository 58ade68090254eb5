"""The options of a warm-up's calls: the model's numbers as they are, and its tensors with new values for each batch."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcat.serving.batches import MOST_ELEMENTS, SLOTS, Batch, number
from kernelcat.serving.values import INT8_STD, NORMAL_WEIGHTS, Values, laid_out_like

# The range of each option's values, where that is not around 0.
_RANGES = {"alibi_slopes": (0.002, 0.1), "sinks": (0.0, 4.0)} | dict.fromkeys(
    ("q_scale", "k_scale", "v_scale", "out_scale", "q_norm", "k_norm", "v_norm"), (0.5, 1.5)
)


def _moderate(std: float) -> float:
    """Within what fp8 holds well."""
    return min(max(std, 1 / 16), 32.0)


class OptionValues:
    """Whatever the model's scales are, its keys, values and scores are kept near 1. The tolerances are made for that.

    Attributes:
        table_width: that of the batch's block tables.
        angles: the rows of a RoPE table.
    """

    def __init__(self, options: Mapping[str, Any], batch: Batch, page_size: int, make: Values) -> None:
        self._options, self.batch, self._page_size, self.make = options, batch, page_size, make
        self.table_width = -(-batch.capacity // page_size)
        rows = len(table) if isinstance(table := options.get("cos_sin"), Tensor) and table.dim() else SLOTS
        # Triton may compile for whether the number is 1 or a multiple of 16.
        self.angles = max(min(rows, SLOTS + rows % 16), 1)

    def _factor(self, scale: str, default: float = 1.0) -> float:
        return abs(number(self._options, scale, default)) or default

    def cache_spread(self, scale: str, dtype: torch.dtype) -> tuple[float, float]:
        """The spread of the numbers in a cache that has this scale, and that of the values which they stand for."""
        std = INT8_STD if dtype == torch.int8 else _moderate(1 / self._factor(scale))
        return std, std * self._factor(scale)

    def query_spread(self, width: int, keys: float) -> float:
        """For keys of the spread `keys`."""
        return _moderate(1 / (self._factor("sm_scale", width**-0.5) * width**0.5 * self._factor("q_scale") * keys))

    def _places(self, rows: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """On the host, each query's number among its request's new tokens, and the tokens that were cached there."""
        if len(rows) == 2:
            return torch.arange(rows[1]).expand(rows), torch.full(rows, self.batch.requests[0][1])
        pairs = [(token, cached) for new, cached in self.batch.requests for token in range(new)]
        token, cached = torch.tensor((pairs + [(0, 0)] * rows[0])[: rows[0]]).unbind(1)
        return token, cached

    def _indices(self, name: str, like: Tensor, rows: tuple[int, ...]) -> Tensor | None:
        """An option that holds indices or bits, or None for any other."""
        batch, (token, cached) = self.batch, self._places(rows)
        match name:
            case "position_offsets":
                return self.make.ints((token + 1) // 2, like.dtype).contiguous()
            case "key_bounds":
                return self.make.ints(torch.stack([(cached + token) // 3, cached + token // 8 * 8 + 8], -1), like.dtype)
            case "tree_mask":  # a token sees itself, and every other one before it
                key = torch.arange(32 * like.shape[-1]).view(-1, 32)
                before = token[..., None, None] - key
                return self.make.ints((((before >= 0) & (before % 2 == 0)).long() << key % 32).sum(-1), like.dtype)
            case "positions":
                return self.make.integers((*like.shape[:-1], *rows), 0, self.angles, like.dtype)
            case "mrope_axis_map":
                return laid_out_like(like, self.make.integers(like.shape, 0, 3, like.dtype))
            case "cache_indirection":
                slots = self.table_width * self._page_size
                return self.make.integers((batch.size, slots), 0, batch.size, like.dtype)
            case "window_kv_offsets":
                return self.make.ints([0] * batch.size, like.dtype)
            case "q_ranges" | "kv_ranges":
                return self.make.ints(
                    [(0, n) for n in (batch.new if name == "q_ranges" else batch.lengths)], like.dtype
                )
        return None

    def drawn(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Values that suit an argument of this name."""
        if name == "custom_mask":
            return self.make.integers(shape, 0, 4, torch.uint8).clamp_(max=1).to(dtype)
        if name in NORMAL_WEIGHTS:
            return self.make.weights(name, shape, dtype)
        if name in _RANGES:
            return self.make.uniform(shape, *_RANGES[name], dtype)
        return self.make.stored(*shape, dtype=dtype if dtype.is_floating_point else torch.uint8).to(dtype)

    def _by_request(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A table with a part for each request. A large batch repeats one."""
        size = self.batch.size
        if size * math.prod(shape) <= MOST_ELEMENTS:
            return self.drawn(name, (size, *shape), dtype)
        return self.drawn(name, (1, *shape), dtype).expand(size, *shape)

    def like(self, name: str, like: Any, *rows: int) -> Any:
        """An option for this batch. The axes `rows` count its queries, if they are not simply the batch's rows."""
        rows = rows or (self.batch.rows,)
        if name == "aux_tensors" and like:
            return [self.like("out", tensor, *rows) for tensor in like]
        if not isinstance(like, Tensor):
            return like
        if not like.is_floating_point() and (indices := self._indices(name, like, rows)) is not None:
            return indices
        if name in ("cos_sin", "shift_cos_sin") and like.dim() == 2:
            count = self.angles if name == "cos_sin" else max(self.batch.lengths)
            return laid_out_like(like, self.make.cos_sin(count, like.shape[1], like.dtype))
        if name == "out_block_scales" and like.dim() == 2:  # swizzled
            return self.drawn(name, (-(-math.prod(rows) // 128) * 128, like.shape[1]), like.dtype)
        if name in ("out", "out_block_scales", "qv", "k", "v"):
            return self.drawn(name, (*rows, *like.shape[-2:]), like.dtype)
        if name in ("q_scale", "k_scale", "v_scale", "alibi_slopes") and like.dim() == 2:
            return self.drawn(name, (1, like.shape[1]), like.dtype).expand(self.batch.size, -1)
        if name in ("custom_mask", "relative_bias") and like.dim() == 4:
            shape = like.shape[1], self.batch.longest, max(self.batch.lengths)
            shared = len(like) == 1
            return self.drawn(name, (1, *shape), like.dtype) if shared else self._by_request(name, shape, like.dtype)
        return laid_out_like(like, self.drawn(name, like.shape, like.dtype))
