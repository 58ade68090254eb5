"""How a kernel tells the host of a bad index without anyone waiting for the GPU.

The process has one 64-bit word of pinned host memory, which is 0 while all is well. A kernel that meets a bad index
stores there which launcher it belongs to and which index it was. A replayed CUDA graph does the same, since the word
never moves. Every later call reads the word, which costs as much as reading any other host memory.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import warnings

import torch

ADDRESS_BITS = 48
"""A kernel receives one integer: the word's address in these low bits, and the number of its `Alarm` above them."""


class BadIndexError(ValueError, IndexError):
    """An earlier call on a GPU was given an index or a bound that does not fit its tensors. This call has not run."""


def role_code(role: str) -> int:
    """The positive 31-bit number that stands for an index's name in a kernel."""
    return int.from_bytes(role.encode(), "little") % 2147483629 + 1


class Board:
    """Holds the word. It is ordinary memory, which suits Triton's interpreter, until a GPU first needs it."""

    def __init__(self) -> None:
        self.alarms: list[Alarm] = []
        # Never freed, because captured graphs hold the address.
        self._pinned: dict[int, torch.Tensor] = {}
        self.pinned: torch.Tensor | None
        self.unpin()

    def unpin(self) -> None:
        self.word, self.pinned = ctypes.c_int64(0), None

    def pin(self) -> torch.Tensor:
        """The word as the second element of a tensor, whose first takes the stores that report nothing."""
        # CUDA maps pinned memory into every GPU at its host address. Of two threads here, one's tensor wins.
        words = self._pinned.setdefault(os.getpid(), torch.zeros(2, dtype=torch.int64, device="cpu", pin_memory=True))
        self.word, self.pinned = ctypes.c_int64.from_address(words.data_ptr() + 8), words
        return words

    def raise_pending(self) -> None:
        if report := self.word.value:
            self.word.value = 0
            raise BadIndexError(self.alarms[(report >> 32) - 1].message(report & 0xFFFFFFFF))


BOARD = Board()


class Alarm:
    """The indices that one op's kernels check. Make it once, at the top of the launcher's module.

    A kernel names an index by its role. `arguments` are the roles that the op calls the same, and `roles` give the
    op's names for the others, as in `Alarm("attention.some_op", "positions", slots="slot_mapping")`.
    """

    def __init__(self, op: str, *arguments: str, **roles: str) -> None:
        self.op = op
        self._arguments = {role_code(role): name for role, name in ({a: a for a in arguments} | roles).items()}
        BOARD.alarms.append(self)
        self.number = BOARD.alarms.index(self) + 1

    def on(self, device: torch.device) -> int:
        """The `alarm` argument of a kernel on `device`.

        It raises what an earlier call has reported, so a launcher asks for it once, before it launches anything.
        """
        BOARD.raise_pending()
        if BOARD.pinned is None and device.type == "cuda":
            BOARD.pin()
        # Odd, so that Triton does not compile one kernel for multiples of 16 and another for the rest.
        return self.number << ADDRESS_BITS | ctypes.addressof(BOARD.word) | 1

    def message(self, code: int) -> str:
        return (
            f"{self.op}: {self._arguments[code]}: out of range in an earlier call, which left NaN in the affected rows "
            "and skipped the affected writes. With KERNELCAT_CHECK=1 that call itself raises, and shows the value"
        )


def check_indices(wait: bool = False) -> None:
    """Raise `BadIndexError` if a kernel has met a bad index since the last such error.

    Every call of a kernel does this too. Ask after replaying a CUDA graph, or at the end of a step. It covers the work
    that the GPU has finished, which with `wait` is all that was given to the current device.
    """
    if wait and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    BOARD.raise_pending()


@atexit.register
def _warn_of_the_last_call() -> None:
    try:
        BOARD.raise_pending()
    except BadIndexError as error:
        warnings.warn(str(error), RuntimeWarning, stacklevel=1)


# A forked child does not inherit pinned memory, and would crash on reading it.
os.register_at_fork(after_in_child=BOARD.unpin)
