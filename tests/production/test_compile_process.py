"""The process that compiles for a warm-up is neither waited for in vain nor left behind."""

import os
import select

import pytest

from kernelcat.serving import compile_process
from kernelcat.serving.compile_process import LauncherCall, compiling

CALLS = dict.fromkeys(("first", "second"), LauncherCall("kernelcat.example:launch", {}))
SECONDS = 20


@pytest.fixture
def with_program(tmp_path, monkeypatch):
    """Gives the process a program. It and its forks hold a pipe open, whose end therefore shows that all are gone."""
    os.mkfifo(path := tmp_path / "pipe")
    pipe = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def use(program):
        opening = f"import os, time; pipe = open({str(path)!r}, 'w')"
        monkeypatch.setattr(compile_process, "_PROGRAM", f"{opening}\n{program}")
        return lambda seconds: bool(select.select([pipe], [], [], seconds)[0]) and not os.read(pipe, 1)

    monkeypatch.setattr(compile_process.aot, "current_gpu", lambda: None)
    yield use
    os.close(pipe)


def test_an_interrupted_warm_up_also_ends_the_forks_that_compile(with_program):
    ended = with_program(f"os.fork() and print('first', flush=True); time.sleep({SECONDS})")
    with compiling(CALLS, 2) as keys:
        assert next(keys) == "first"
        assert not ended(0)
    assert ended(SECONDS / 4)


def test_the_warm_up_goes_on_after_the_last_kernel_and_not_after_the_exit(with_program):
    ended = with_program(f"print('second\\nfirst', flush=True); time.sleep({SECONDS})")
    with compiling(CALLS, 2) as keys:
        assert list(keys) == ["second", "first"]
        assert not ended(0)
