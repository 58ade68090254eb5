"""Merges of partial attention results, on FlashInfer's cascade kernels."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from kernelcat.kernels.cuda.layout import packed
from kernelcat.kernels.cuda.paged import LN2

# FlashInfer gives a token one thread block, which overflows with many heads. Rows are independent, so they are
# regrouped into tokens of at most this many.
_ROWS_PER_BLOCK = 8


def _relative_lses(lses: Tensor, unit: float = LN2) -> tuple[Tensor, Tensor]:
    """LSEs `[parts, ...]` as base-2 distances below their maximum, and that maximum. `unit` is log 2 in their base.

    Empty parts become -inf. Changing the base of a large LSE directly would round away the digits that set the weights.
    """
    lses = lses.masked_fill(lses.isinf(), -torch.inf)
    max_lse = lses.amax(0).nan_to_num_(torch.nan, neginf=0)
    return lses.sub_(max_lse).div_(unit), max_lse


def merge_pair(a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor) -> tuple[Tensor, Tensor]:
    """New merged outputs `[T, H, D]` and natural-log LSEs. An empty side's output must be finite."""
    import flashinfer

    lses, max_lse = _relative_lses(torch.stack([a_lse, b_lse]))
    group = math.gcd(max_lse.numel(), _ROWS_PER_BLOCK)
    lses = lses.reshape(2, -1, group).contiguous()
    first, second = (packed(side).view(-1, group, side.shape[2]) for side in (a, b))
    merged, lse = flashinfer.merge_state(first, lses[0], second, lses[1])
    return merged.view(a.shape), lse.view(max_lse.shape).mul_(LN2).add_(max_lse)


def _delivered(merged: Tensor, lse: Tensor, output: Tensor | None, output_lse: Tensor | None) -> tuple[Tensor, Tensor]:
    # FlashInfer gives a part whose LSE is NaN the weight 0, which would leave a row of zeros.
    merged.masked_fill_(lse.isnan()[..., None], torch.nan)
    return merged if output is None else output.copy_(merged), lse if output_lse is None else output_lse.copy_(lse)


def _empty_state(like: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    return like.new_zeros(shape), like.new_full(shape[:2], -torch.inf, dtype=torch.float32)


def merge_state(
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output: Tensor | None = None,
    output_lse: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if not prefix_output.numel():
        return _delivered(*_empty_state(prefix_output, prefix_output.shape), output, output_lse)
    # FlashInfer multiplies an empty side by 0, which keeps its NaN.
    prefix = prefix_output.masked_fill(prefix_lse.isinf()[..., None], 0)
    suffix = suffix_output.masked_fill(suffix_lse.isinf()[..., None], 0)
    return _delivered(*merge_pair(prefix, prefix_lse, suffix, suffix_lse), output, output_lse)


def _merge_parts(outputs: Tensor, lses: Tensor, base_2: bool) -> tuple[Tensor, Tensor]:
    import flashinfer

    if not outputs.numel():
        return _empty_state(outputs, outputs.shape[1:])
    group = math.gcd(outputs.shape[2], _ROWS_PER_BLOCK)

    def regrouped(parts: Tensor) -> Tensor:
        """A packed copy of `[N, T, H, ...]` as `[T * H / group, N, group, ...]`."""
        view = parts.unflatten(2, (-1, group)).movedim(0, 2)
        return view.new_empty(view.shape).copy_(view).flatten(0, 1)

    unit = 1.0 if base_2 else LN2
    relative, max_lse = _relative_lses(lses, unit)
    parts = regrouped(outputs).masked_fill_(regrouped(lses.isinf())[..., None], 0)
    merged, lse = flashinfer.merge_states(parts, regrouped(relative))
    return merged.view(outputs.shape[1:]), lse.view(max_lse.shape).mul_(unit).add_(max_lse)


def merge_states(
    outputs: Tensor, lses: Tensor, *, output: Tensor | None = None, output_lse: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _delivered(*_merge_parts(outputs, lses, base_2=False), output, output_lse)


def lse_combine(
    recv_output: Tensor, recv_lse: Tensor, is_lse_base_on_e: bool = True, return_lse: bool = False
) -> tuple[Tensor, Tensor | None]:
    lses = recv_lse.masked_fill(recv_lse.isnan(), -torch.inf)
    merged, lse = _merge_parts(recv_output, lses, base_2=not is_lse_base_on_e)
    return merged, lse if return_lse else None
