"""Checking indices in code that is written in PyTorch, and reporting the bad ones as a kernel does.

On the CPU, and under `KERNELCAT_CHECK=1`, a bad value raises at once. Otherwise nothing waits for the GPU, so the
checks work in CUDA graphs. Each function returns which values are bad. Mask with that result, or `torch.compile` will
drop the check as dead code.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from kernelcat.alarms import BOARD, Alarm, role_code
from kernelcat.compat import pytorch
from kernelcat.registry import settings
from kernelcat.registry.errors import MalformedCallError

_alarm_of = functools.cache(Alarm)


def report(op: str, argument: str, values: Tensor, bad: Tensor) -> Tensor:
    """Report the `values` of an argument that are `bad`."""
    if torch.compiler.is_compiling():
        return torch.ops.kernelcat.report_bad_indices(op, argument, values, bad)
    return _report(op, argument, values, bad)


def report_outside(op: str, argument: str, values: Tensor, size: int, used: Tensor | None = None) -> Tensor:
    """Report the values that are not in `0 .. size - 1`, among those that are `used`."""
    outside = (values < 0) | (values >= size)
    return report(op, argument, values, outside if used is None else outside & used)


def report_offsets(op: str, argument: str, offsets: Tensor, rows: int) -> Tensor:
    """Report offsets that do not start at 0, decrease, or exceed `rows`.

    The result is one flag for them all, since with one offset wrong no row's request is certain.
    """
    wrong = torch.cat([offsets[:1] != 0, offsets[1:] < offsets[:-1]]) | (offsets > rows)
    return report(op, argument, offsets, wrong).any()


def _report(op: str, argument: str, values: Tensor, bad: Tensor) -> Tensor:
    if bad.is_meta:
        return bad
    if not _raises_at_once(bad):
        # A pure store, into the spare word if all is well. Reading the word first could lose another stream's report.
        code = _alarm_of(op, argument).number << 32 | role_code(argument)
        _words_on(bad.device).scatter_(0, bad.any().long().view(1), code)
    elif bad.any():
        raise MalformedCallError(f"{op}: {argument}: {int(values.expand_as(bad)[bad][0])} is out of range")
    return bad


def _raises_at_once(bad: Tensor) -> bool:
    return not bad.is_cuda or (settings.current().check_values and not torch.cuda.is_current_stream_capturing())


def _words_on(device: torch.device) -> Tensor:
    """The pinned words as a tensor of `device`. `torch.as_tensor` would copy them for all GPUs but one."""
    words = BOARD.pin() if BOARD.pinned is None else BOARD.pinned
    storage = pytorch.storage_at(words.data_ptr(), device, words.nbytes)
    return torch.empty(0, dtype=words.dtype, device=device).set_(storage)


_LIBRARY = torch.library.Library("kernelcat", "FRAGMENT")
_LIBRARY.define("report_bad_indices(str op, str argument, Tensor values, Tensor bad) -> Tensor")
_LIBRARY.impl("report_bad_indices", lambda *args: _report(*args).clone(), "CompositeExplicitAutograd")
torch.library.register_fake("kernelcat::report_bad_indices", lambda *args: torch.empty_like(args[-1]), lib=_LIBRARY)
