"""Tensors whose offsets pass 2^31 elements, though every stride fits in 32 bits. On the CPU they take little memory."""

import contextlib
import mmap

import pytest
import torch

from tests.support import DEVICE

_NO_RESERVE = 0x4000


def far_apart(tensor, axis=0):
    """A copy whose last entry along `axis` lies over 2^31 elements away. The gaps are never touched."""
    moved = tensor.movedim(axis, 0)
    step = (2**31 // (len(moved) - 1) // 16 + 1) * 16
    strides = (step, *moved[0].contiguous().stride())
    return torch.empty_strided(moved.shape, strides, dtype=tensor.dtype, device=DEVICE).copy_(moved).movedim(0, axis)


@contextlib.contextmanager
def arena_of(size):
    """Bytes for many far views to share. On a GPU they are given back at the end, even if views remain."""
    if DEVICE == "cpu":
        # An offset that wraps round lands in the first half, and does not crash.
        pages = mmap.mmap(-1, 2 * size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        yield torch.frombuffer(pages, dtype=torch.uint8, offset=size)
        return
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < size + (2 << 30):
        pytest.skip(f"needs {(size >> 30) + 3} GiB of free GPU memory")
    memory = torch.empty(size, dtype=torch.uint8, device=DEVICE)
    try:
        yield memory
    finally:
        memory.untyped_storage().resize_(0)
        torch.cuda.empty_cache()
