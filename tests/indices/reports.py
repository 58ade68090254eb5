"""Seeing what a kernel, or code in PyTorch, does with a bad index where it cannot raise at once."""

import contextlib
from unittest import mock

import pytest
import torch

from kernelcat import BadIndexError, check_indices, get_kernel
from kernelcat.alarms import BOARD
from kernelcat.guards import indices
from tests.indices.guards import FilledAllocations, confined_to_arguments
from tests.support import DEVICE


def blaming(argument, op, /, *args, **kwargs):
    """The result of an op's Triton kernel, which must report `argument`. A handle on a CPU would refuse it at once."""
    launcher = get_kernel(f"attention.{op}", "triton").bind(*args, **kwargs)
    with confined_to_arguments(), FilledAllocations():
        returned = launcher(*args, **kwargs)
    with pytest.raises(BadIndexError, match=f"^attention.{op}: {argument}: "):
        check_indices(wait=True)
    return returned


@contextlib.contextmanager
def reporting(culprit):
    """The block must report "op: argument". The report arrives after it, as it does in a graph or on a busy GPU."""
    words = torch.zeros(2, dtype=torch.int64, device=DEVICE)
    with mock.patch.multiple(indices, _raises_at_once=lambda _: False, _words_on=lambda _: words):
        yield
    BOARD.word.value = int(words[1])
    with pytest.raises(BadIndexError, match=f"^{culprit}: "):
        check_indices()


@contextlib.contextmanager
def raising(pattern):
    """The block must raise: at once on the CPU, and on a GPU by the time that its work is done."""
    with pytest.raises(ValueError, match=pattern):
        yield
        check_indices(wait=True)
    # Several kernels may have met the same index.
    with contextlib.suppress(BadIndexError):
        check_indices(wait=True)
