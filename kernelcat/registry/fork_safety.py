"""Making `fork` safe. A child has only the thread that forked, so nothing that another thread held is ever released."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

_Lock = TypeVar("_Lock")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def fork_safe(lock: _Lock) -> _Lock:
    """`lock`, which a child finds released. It must guard only steps that can be left half done."""
    _locks.add(lock)
    return lock


_changed = threading.Condition(fork_safe(threading.Lock()))
_depths: collections.Counter[int] = collections.Counter()  # by thread, how many `delaying_forks` blocks it is in
_forking: set[int] = set()


@contextlib.contextmanager
def delaying_forks() -> Iterator[None]:
    """Another thread's `fork` waits for the block. It is for work that imports, since Python locks each module."""
    thread = threading.get_ident()
    with _changed:
        _changed.wait_for(lambda: not _forking or thread in _depths or thread in _forking)
        _depths[thread] += 1
    try:
        yield
    finally:
        with _changed:
            _depths[thread] -= 1
            if not _depths[thread]:
                del _depths[thread]
                _changed.notify_all()


def _before_fork() -> None:
    thread = threading.get_ident()
    with _changed:
        _forking.add(thread)
        # A thread that forks from within a block cannot wait, since the others may be waiting for it.
        _changed.wait_for(lambda: not _depths or thread in _depths)


def _in_parent() -> None:
    with _changed:
        _forking.discard(threading.get_ident())
        _changed.notify_all()


def _in_child() -> None:
    for lock in _locks:
        lock._at_fork_reinit()
    _forking.clear()
    for thread in _depths.keys() - {threading.get_ident()}:
        del _depths[thread]


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
