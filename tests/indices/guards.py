"""Catching a kernel that leaves its tensors, or leaves part of them unwritten."""

import contextlib
import ctypes
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from kernelcat.alarms import BOARD
from kernelcat.serving.storage_views import extent, mapped, spans_of, view_of

ZONE = 1 << 16
# In every dtype these bytes are a finite number that no case produces, and as an index they are out of range.
FILL = 0x5B


def unwritten(tensor):
    """What an element of this tensor holds while its bytes are all `FILL`."""
    return torch.full((tensor.itemsize,), FILL, dtype=torch.uint8, device=tensor.device).view(tensor.dtype)[0]


class Guarded:
    """A copy of a call, in which each stretch of memory lies between two guard zones."""

    def __init__(self, call, tensors, attributes):
        self.zones, moved = [], {}
        for span in spans_of(tensors):
            memory = torch.full((len(span) + 2 * ZONE,), FILL, dtype=torch.uint8, device=span.data().device)
            data = memory[ZONE:-ZONE].copy_(span.data())
            self.zones += [memory[:ZONE], memory[-ZONE:]]
            moved |= {id(t): view_of(data, span.offset(t), t.dtype, t.shape, t.stride()) for t in span.tensors}

        def relocated(value):
            held = []
            copy = mapped(value, lambda tensor: held.append(tensor) or moved.get(id(tensor), tensor), attributes)
            return copy if held else value

        self.call = {name: relocated(value) for name, value in call.items()}

    def intact(self):
        return bool((torch.cat(self.zones) == FILL).all())


class FilledAllocations(TorchFunctionMode):
    """`torch.empty` and its kin give `FILL`, which unlike NaN cannot be taken for the mark of a bad index."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty):
            result.untyped_storage().fill_(FILL)
        return result


def _tensors_in(values):
    for value in values:
        if isinstance(value, tuple):
            yield from _tensors_in(value)
        elif isinstance(value, torch.Tensor):
            yield value


@contextlib.contextmanager
def confined_to_arguments():
    """In Triton's interpreter, fail any load or store that is not within a tensor that the kernel was launched with."""
    if torch.cuda.is_available():
        yield
        return
    from triton.runtime import interpreter

    allowed = {}
    plain_launch = interpreter.GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        ranges = [(t.data_ptr(), t.data_ptr() + extent(t)[1] - extent(t)[0]) for t in _tensors_in(args)]
        ranges.append((word := ctypes.addressof(BOARD.word), word + 8))
        starts, ends = np.array(sorted(ranges), dtype=np.uint64).T
        allowed.update(starts=starts, ends=np.maximum.accumulate(ends), kernel=executor.fn.__name__)
        return plain_launch(executor, *args, **kwargs)

    def confined(method, pointers_at, mask_at):
        plain = getattr(interpreter.InterpreterBuilder, method)

        def access(builder, *args):
            pointers = args[pointers_at].data
            pointers = pointers[np.broadcast_to(args[mask_at].data.astype(bool), pointers.shape)]
            before = np.searchsorted(allowed["starts"], pointers, side="right")
            inside = (before > 0) & (pointers < allowed["ends"][before - 1])
            assert inside.all(), f"{allowed['kernel']} leaves its tensors in {method}"
            return plain(builder, *args)

        return mock.patch.object(interpreter.InterpreterBuilder, method, access)

    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", launch),
        confined("create_masked_load", 0, 1),
        confined("create_masked_store", 0, 2),
        confined("create_atomic_rmw", 1, 3),
    ):
        yield
