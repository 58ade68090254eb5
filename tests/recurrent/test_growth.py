"""At ten times the tokens, the recurrent ops take about ten times the time and memory at most."""

import pytest
import torch

from tests.far_memory import wait_for_memory
from tests.linear.test_serving import Allocations, launcher, plan  # noqa: F401
from tests.support import capture, case

each_prompt = pytest.mark.parametrize(
    ("op", "name"),
    [
        ("causal_conv1d", "nemotron_mixed"),
        ("gated_rms_norm", "nemotron_prefill"),
        ("gated_delta_rule", "qwen3_next_mixed"),
        ("gated_delta_rule", "kimi_linear_mixed"),
        ("mamba2", "nemotron_super_mixed"),
        ("mamba2", "nemotron_nano_prefill"),
    ],
)


def prompt(op, name, tokens, device):
    return case(op, name, device, **{"shape": (tokens, 8, 1024)} if op == "gated_rms_norm" else {"new": (tokens,)})


@each_prompt
def test_memory(plan, op, name):  # noqa: F811
    def allocated(tokens):
        call = prompt(op, name, tokens, "meta")
        with Allocations() as allocations:
            plan(op, call)
        return allocations.total

    assert 0 < allocated(81920) < 10.1 * allocated(8192)


@pytest.mark.gpu
@each_prompt
def test_time(op, name):
    def shortest_time(tokens):
        """Other processes share the card, but leave some replays of a call this short alone."""
        call, run = prompt(op, name, tokens, "cuda"), launcher(op)
        graph, _ = capture(lambda: run(**call))
        marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(40)]
        for start, end in marks:
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        return min(start.elapsed_time(end) for start, end in marks)

    wait_for_memory()
    assert shortest_time(20480) < 12 * shortest_time(2048)
