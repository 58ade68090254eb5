"""Filling Triton's disk cache from another process, on many cores. Importing this loads Triton.

A server must not fork, since it has threads, CUDA and perhaps a network card's registered memory. So a new Python runs
this module, and that one forks. It sees no GPU: it repeats the calls with unwritten tensors on the host, and compiles
what the launchers ask for. It reports no failure, because what fails there fails again when the server compiles it.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from kernelcat.kernels.triton.runtime import aot
from kernelcat.registry.targets import resolve
from kernelcat.serving.forks import Forks
from kernelcat.serving.model_calls import Keywords

# It imports from where this process does, and so not from the working directory.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"


class LauncherCall(NamedTuple):
    """A call with tensors on the host, and the spec's `target` that takes it."""

    target: str
    keywords: Keywords

    @property
    def can_travel(self) -> bool:
        """The other process imports only kernelcat, so it has neither a user's launcher nor a user's `score_mod`."""
        return self.target.startswith("kernelcat.") and not any(map(callable, self.keywords.values()))


def _view(storage: torch.UntypedStorage, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype).set_(storage, *layout)


class _LayoutPickler(pickle.Pickler):
    """It leaves out tensors' values. Views of one storage stay so, which is how a launcher recognises MLA."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return _view, (value.untyped_storage(), value.dtype, value.storage_offset(), value.shape, value.stride())
        if isinstance(value, torch.UntypedStorage):
            return torch.UntypedStorage, (value.nbytes(),)
        return NotImplemented


def without_values(value: Any) -> bytes:
    _LayoutPickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


@contextlib.contextmanager
def compiling(calls: Mapping[str, LauncherCall], workers: int) -> Iterator[Iterator[str]]:
    """Start to compile kernels for the current card, each given by its key and a call that needs it.

    The block gets an iterator, which waits for the process and gives each key that it has finished. Leaving the block
    ends the process, with its forks and their assemblers.
    """
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryFile() as order:
        order.write(without_values((calls, aot.current_gpu(), workers)))
        order.seek(0)
        streams: dict[str, Any] = {"stdin": order, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        command = [sys.executable, "-c", _PROGRAM, *sys.path]
        with subprocess.Popen(command, env=environment, errors="replace", start_new_session=True, **streams) as process:
            try:
                keys = filter(calls.__contains__, map(str.strip, process.stdout or ()))
                yield itertools.islice(keys, len(calls))  # its exit would take most of a second more
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    calls, gpu, workers = pickle.load(sys.stdin.buffer)
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    aot.prepare_to_fork()
    requests: dict[str, aot.KernelRequest] = {}
    with aot.standing_in(gpu), Forks(workers) as forks:
        for key, call in calls.items():
            if key not in requests:
                requests |= aot.requests_of(resolve(call.target), call.keywords)
        # The longest kernels go first, so that none of them is left to run alone at the end.
        keys = sorted(calls.keys() & requests.keys(), key=lambda key: -len(requests[key].kernel.src))
        for key in keys:
            forks.submit(key, functools.partial(requests[key].build, None))
        for _ in keys:
            print(forks.next_result()[0], flush=True)
