"""Worker processes that are replaced when a task crashes them, hangs, or spoils their CUDA context.

The process that drives them imports neither PyTorch nor kernelcat, so this shares no code with `serving.forks`.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

# Workers fork from a server that has imported PyTorch but never touched CUDA, so a replacement starts quickly.
_CONTEXT = multiprocessing.get_context("forkserver")


class Last(NamedTuple):
    """Wraps the result of a task after which its process must not be used again."""

    result: Any


class Lost(NamedTuple):
    """Stands in for the result of a task that gave none."""

    reason: str


def preload(*modules: str) -> None:
    _CONTEXT.set_forkserver_preload(list(modules))


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:240]


def _serve(pipe: Connection, function: Callable[[Any], Any]) -> None:
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            task = pipe.recv()
            try:
                result = function(task)
            except Exception as error:
                result = Last(Lost(one_line(error)))
            pipe.send(result)


class _Worker:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.pipe, theirs = _CONTEXT.Pipe()
        self.process = _CONTEXT.Process(target=_serve, args=(theirs, function), daemon=True)
        self.process.start()
        theirs.close()

    def start(self, task: Any, timeout: float) -> None:
        self.task, self.deadline = task, time.monotonic() + timeout
        with contextlib.suppress(ConnectionError):  # `outcome` reports a dead worker
            self.pipe.send(task)

    def outcome(self) -> Any:
        """Call it once the pipe is ready or the deadline has passed."""
        if not self.pipe.poll():
            return Last(Lost("timed out"))
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(5)
            return Last(Lost(f"crashed with status {self.process.exitcode}"))

    def stop(self) -> None:
        self.process.kill()
        self.pipe.close()


def each_result(
    function: Callable[[Any], Any], tasks: Iterable[Any], jobs: int, timeout: float
) -> Iterator[tuple[Any, Any]]:
    """Yield each task with `function(task)`, or with `Lost`, as up to `jobs` processes finish them."""
    waiting = deque(tasks)
    busy: list[_Worker] = []
    idle: list[_Worker] = []
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                busy.append(idle.pop() if idle else _Worker(function))
                busy[-1].start(waiting.popleft(), timeout)
            while idle:  # each holds GPU memory
                idle.pop().stop()
            ready = wait([w.pipe for w in busy], max(min(w.deadline for w in busy) - time.monotonic(), 0))
            for worker in [w for w in busy if w.pipe in ready or w.deadline <= time.monotonic()]:
                result = worker.outcome()
                busy.remove(worker)
                if isinstance(result, Last):
                    worker.stop()
                    worker.process.join(10)  # a hung kernel would share the card with the next task
                    result = result.result
                else:
                    idle.append(worker)
                yield worker.task, result
    finally:
        for worker in busy + idle:
            worker.stop()
