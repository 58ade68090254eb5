"""Tensors whose offsets pass 2^31 elements, though every stride fits in 32 bits. On the CPU they take little memory."""

import contextlib
import fcntl
import gc
import getpass
import itertools
import mmap
import tempfile
import time
from pathlib import Path

import pytest
import torch

from tests.support import DEVICE

_NO_RESERVE = 0x4000
# The GPU has one turn for each so many bytes: 13 GiB for the largest test, and the rest for the other workers.
_BYTES_PER_TURN = 19 << 30
_turn = []


def wait_for_memory():
    """Call before taking gibibytes of a GPU. Only a few workers have a turn at once, each until its test ends."""
    if DEVICE == "cpu" or _turn:
        return
    for number in itertools.cycle(range(max(torch.cuda.mem_get_info()[1] // _BYTES_PER_TURN, 1))):
        lock = Path(tempfile.gettempdir(), f"kernelcat-gpu-memory-{getpass.getuser()}-{number}").open("w")  # noqa: SIM115
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return _turn.append(lock)
        except BlockingIOError:
            lock.close()
            time.sleep(0.02)


def give_back():
    """At the end of a test. PyTorch would keep all that the test took from the other workers."""
    try:
        if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 29:
            gc.collect()
            torch.cuda.empty_cache()
    finally:
        while _turn:
            _turn.pop().close()


def far_apart(tensor, axis=0):
    """A copy whose last entry along `axis` lies over 2^31 elements away. The gaps are never touched."""
    wait_for_memory()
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
    if torch.cuda.mem_get_info()[1] < size + (2 << 30):
        pytest.skip(f"needs {(size >> 30) + 3} GiB of GPU memory")
    wait_for_memory()
    memory = torch.empty(size, dtype=torch.uint8, device=DEVICE)
    try:
        yield memory
    finally:
        memory.untyped_storage().resize_(0)
