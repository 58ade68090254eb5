"""The memory layouts that FlashInfer's kernels assume and do not check."""

from __future__ import annotations

import torch
from torch import Tensor

_VECTOR_BYTES = 16
_MOST_OFFSET = 2**31 - 1


def is_vectorised(tensor: Tensor) -> bool:
    """Whether every row (the last axis) is dense and starts on a 16-byte boundary."""
    steps = (stride * tensor.element_size() for stride in tensor.stride()[:-1])
    return tensor.stride(-1) == 1 and not any(offset % _VECTOR_BYTES for offset in (tensor.data_ptr(), *steps))


def is_packed(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and is_vectorised(tensor)


def packed(tensor: Tensor) -> Tensor:
    return tensor if is_packed(tensor) else tensor.new_empty(tensor.shape).copy_(tensor)


def readable(tensor: Tensor) -> Tensor:
    """For inputs that may be strided, but are addressed with 32-bit offsets."""
    reach = sum(size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor if is_vectorised(tensor) and reach <= _MOST_OFFSET else tensor.new_empty(tensor.shape).copy_(tensor)


def writable(output: Tensor) -> Tensor:
    """`output` if a kernel can write it, else a stand-in. Either way, `output.copy_` of it finishes the job."""
    return output if is_packed(output) else output.new_empty(output.shape)


def gathered(cache: Tensor, slots: Tensor) -> Tensor:
    """`cache[slots]`, for fp8 too."""
    return cache.view(torch.uint8)[slots].view(cache.dtype) if cache.element_size() == 1 else cache[slots]


def key_value_pair(like_k: Tensor, like_v: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Empty keys and values that have equal strides, whatever their widths."""
    widths = [like_k.shape[-1], like_v.shape[-1]]
    k, v = like_k.new_empty(rows, *like_k.shape[1:-1], sum(widths)).split(widths, dim=-1)
    return k, v


def host_offsets(indptr: Tensor) -> tuple[slice, Tensor]:
    """The range that `indptr` covers, and its offsets from the start of that range as int32 on the host."""
    offsets = indptr.cpu()
    first, last = int(offsets[0]), int(offsets[-1])
    return slice(first, last), (offsets - first).int()


def offsets_of(lengths: Tensor) -> Tensor:
    """[0, l0, l0 + l1, ...] as int32 on the host."""
    return torch.nn.functional.pad(lengths.cpu().cumsum(0), (1, 0)).int()


def expand_ranges(starts: Tensor, lengths: Tensor, total: int) -> Tensor:
    """The ranges `starts[i] .. starts[i] + lengths[i] - 1`, one after another. `total` is the sum of the lengths."""
    shifts = starts - (lengths.cumsum(0) - lengths)
    return shifts.repeat_interleave(lengths, output_size=total) + torch.arange(total, device=starts.device)
