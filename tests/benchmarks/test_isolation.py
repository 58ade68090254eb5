import functools
import operator
import os
import time

import torch

from benchmarks.agreement import compare
from benchmarks.workers import Last, Lost, each_result


def outcomes(*calls, timeout=60):
    """Each call is made in a worker; only the standard library can be named there under every import mode."""
    tasks = [functools.partial(*call) for call in calls]
    return [result for _, result in each_result(operator.methodcaller("__call__"), tasks, 1, timeout)]


def test_a_crash_or_an_error_costs_one_task():
    assert outcomes((os._exit, 3), (int, "x"), (abs, -1)) == [
        Lost("crashed with status 3"),
        Lost("ValueError: invalid literal for int() with base 10: 'x'"),
        1,
    ]


def test_a_hang_is_cut_short():
    assert outcomes((time.sleep, 600), timeout=0.2) == [Lost("timed out")]


def test_a_worker_is_reused_until_a_task_spoils_it():
    first, second, spoiled, third = outcomes((os.getpid,), (os.getpid,), (Last, "kept"), (os.getpid,))
    assert first == second != third
    assert spoiled == "kept"


def test_a_peer_must_agree_within_rounding_and_exactly_on_integers():
    ours = {"o": torch.ones(2, 8, dtype=torch.bfloat16), "slots": torch.tensor([100000, 7])}
    assert compare({"o": ours["o"] * 1.01}, ours, {torch.bfloat16})[1] == ""
    assert compare({"o": ours["o"] * 1.5}, ours, {torch.bfloat16}) == (0.5, "o differs by 5.0e-01")
    assert compare({"slots": torch.tensor([100000, 8])}, ours, {torch.bfloat16})[1].startswith("slots differs")
    assert compare({"other": 1}, ours, ()) == (None, "no result could be compared")
