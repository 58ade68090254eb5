"""Times several implementations of one step in turns, so that all meet the same clocks and the same temperature."""

from __future__ import annotations

import functools
import itertools
import statistics
from collections.abc import Callable, Sequence

import torch

_WARM_ROUNDS, _TIMED_ROUNDS = 2, 7


@functools.cache
def _capture_place() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """A stream, and a graph whose memory pool all others share. A new pool for each would cost more than its timing."""
    stream, keeper = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(keeper, stream=stream):
        torch.zeros(1, device="cuda")
    return stream, keeper


def captured(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    (stream, keeper), graph = _capture_place(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()  # libraries set up their workspace for a stream on first use, which cannot be captured
        torch.cuda.synchronize()
        graph.capture_begin(pool=keeper.pool())
        try:
            work()
        finally:
            graph.capture_end()
    return graph


def seconds_in_turns(graphs: Sequence[torch.cuda.CUDAGraph]) -> list[float]:
    """The median time of each graph. Replays are queued back to back, so that no time includes a launch."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(1 + _TIMED_ROUNDS * len(graphs))]
    for graph in [*graphs] * _WARM_ROUNDS:
        graph.replay()
    marks[0].record()
    for graph, mark in zip(itertools.cycle(graphs), marks[1:]):
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    times = [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(marks)]
    return [statistics.median(times[first :: len(graphs)]) for first in range(len(graphs))]
