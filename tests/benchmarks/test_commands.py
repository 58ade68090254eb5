"""The benchmarks' commands: what they refuse before a long run, and their exit status."""

import sys
from unittest import mock

import pytest

from benchmarks import cli
from benchmarks.results import OURS, Task
from benchmarks.serving import __main__ as serving
from benchmarks.workers import Lost


@pytest.mark.parametrize(
    ("words", "message"),
    [("chat vllm --json absent/chat.json", "no folder absent"), ("show absent.json", "absent.json")],
)
def test_the_serving_benchmark_refuses_a_bad_file_before_anything_runs(words, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["serving", *words.split()])
    monkeypatch.setattr(serving, "Launcher", lambda *_: pytest.fail("the run has begun"))
    with pytest.raises(SystemExit, match="2"):
        serving.main()
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("peer", "failure", "status"),
    [(OURS, None, 0), (OURS, "CompilationError", 1), (OURS, Lost("timed out"), 1), ("FLA", "CompilationError", 0)],
)
def test_compiling_fails_if_one_of_our_own_calls_does(peer, failure, status, monkeypatch):
    task, runner = Task("attention.mamba2", "decode", peer), mock.Mock()
    runner.ask.return_value, runner.each.return_value = [task], [(task, failure)]
    monkeypatch.setattr(cli, "Runner", lambda *_: runner)
    assert cli.main(["--compile-only"]) == status
