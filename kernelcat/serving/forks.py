"""Running functions in child processes, so that a compiler which aborts takes only its own task with it."""

from __future__ import annotations

import collections
import multiprocessing
import os
import re
import signal
import sys
import tempfile
from collections.abc import Callable, Hashable
from multiprocessing.connection import Connection, wait
from typing import IO, Any, NamedTuple

from kernelcat.registry.errors import cause

_LONGEST_MESSAGE = 300


class Failure(NamedTuple):
    """A task raised, or its process died."""

    message: str


class _Child(NamedTuple):
    key: Hashable
    process: Any
    log: IO[bytes]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def root_cause(error: BaseException) -> str:
    """Triton wraps an error once for each device function that it passed, and quotes that function's source."""
    chain = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    functions = [name for link in chain for name in re.findall(r"def (\w+)", getattr(link, "src", None) or "")[:1]]
    text = " ".join((getattr(chain[-1], "error_message", None) or cause(chain[-1])).split())
    text += f" (in {functions[-1]})" if functions else ""
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:100]} ... {text[100 - _LONGEST_MESSAGE :]}"


def last_words(status: int, log: str) -> str:
    """How a process ended, and the line of its output that most likely says why."""
    lines = log.strip().splitlines()
    telling = [line for line in lines if "error" in line.lower() or "assert" in line.lower()] or lines
    ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return ": ".join([f"died ({ending})", *(line.strip()[:_LONGEST_MESSAGE] for line in telling[-1:])])


def _serve(task: Callable[[], Any], results: Connection, log: IO[bytes]) -> None:
    # The parent alone talks to the terminal, and ends its children when it is interrupted.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    sys.stdout = sys.stderr = os.fdopen(2, "w", closefd=False)
    try:
        results.send(task())
    except Exception as error:
        results.send(Failure(root_cause(error)))


class Forks:
    """Runs each task in a fork of its own, at most `workers` at a time. Tasks need not be picklable; results must."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._waiting: collections.deque[tuple[Hashable, Callable[[], Any]]] = collections.deque()
        self._running: dict[Any, _Child] = {}

    def __enter__(self) -> Forks:
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._running.values():
            child.process.kill()
            child.process.join()
            child.log.close()

    @property
    def is_idle(self) -> bool:
        """Whether a worker has nothing to do."""
        return len(self._running) < self._workers

    def submit(self, key: Hashable, task: Callable[[], Any]) -> None:
        self._waiting.append((key, task))
        self._start()

    def next_result(self) -> tuple[Any, Any]:
        """Wait for any task. Returns its key, and its result or a `Failure`."""
        results: Any = wait(list(self._running))[0]
        child = self._running.pop(results)
        with results, child.log:
            try:
                result = results.recv()
                child.process.join()
            except EOFError:
                child.process.join()
                child.log.seek(0)
                ending = last_words(child.process.exitcode, child.log.read().decode(errors="replace"))
                result = Failure(f"the compiler {ending}")
        self._start()
        return child.key, result

    def _start(self) -> None:
        context = multiprocessing.get_context("fork")
        while self._waiting and self.is_idle:
            key, task = self._waiting.popleft()
            results, sender = context.Pipe(duplex=False)
            log = tempfile.TemporaryFile()  # noqa: SIM115
            process = context.Process(target=_serve, args=(task, sender, log), daemon=True)
            with sender:
                process.start()
            self._running[results] = _Child(key, process, log)
