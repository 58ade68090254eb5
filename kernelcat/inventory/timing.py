"""Timers for calls on the current GPU, and the card's measured limits. All times are in seconds."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

Work = Callable[[], object]

# GPU time spent on the samples of one measurement.
_BUDGET = 0.025
_FEWEST_SAMPLES, _MOST_SAMPLES = 3, 50
# A replay costs a few microseconds of its own, so a short call is repeated within the graph to about this length.
_GRAPH_LENGTH = 0.001
_MOST_CALLS_PER_GRAPH = 50
# Calls between synchronisations in `host_time`, few enough that the driver's launch queue never fills.
_BURST = 100


class Limits(NamedTuple):
    bytes_per_second: float
    flops_per_second: float


def _samples(fn: Work, count: int) -> list[float]:
    """The GPU time of `count` calls, queued back to back behind one more that hides the first one's launch."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    for mark in marks:
        fn()
        mark.record()
    marks[-1].synchronize()
    return [marks[i].elapsed_time(marks[i + 1]) / 1e3 for i in range(count)]


def _rough_time(fn: Work) -> float:
    return max(_samples(fn, 1)[0], 1e-6)


def _median_time(fn: Work, rough: float) -> float:
    return statistics.median(_samples(fn, min(max(int(_BUDGET / rough), _FEWEST_SAMPLES), _MOST_SAMPLES)))


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _captured(fn: Work, calls: int) -> torch.cuda.CUDAGraph:
    # `torch.cuda.graph` would also empty the allocator's cache, which takes longer than the whole measurement.
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
        fn()  # libraries set up their workspace for a stream on first use, which cannot be captured
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            for _ in range(calls):
                fn()
        finally:
            graph.capture_end()
    return graph


def graph_time(fn: Work) -> float:
    """The GPU time of one call, without its host time: the median of CUDA-graph replays, after a warm-up."""
    graph = _captured(fn, 1)
    rough = _rough_time(graph.replay)
    calls = min(max(int(_GRAPH_LENGTH / rough), 1), _MOST_CALLS_PER_GRAPH)
    if calls > 1:
        graph = _captured(fn, calls)
    return _median_time(graph.replay, rough * calls) / calls


def event_time(fn: Work) -> float:
    """The median time of an eager call, for work that cannot be captured. It includes any wait for the host."""
    return _median_time(fn, _rough_time(fn))


def host_time(fn: Work, calls: int = 2000) -> float:
    """The time that the host spends in one eager call: the median over bursts that add up to `calls`."""
    fn()
    means = []
    for done in range(0, calls, _BURST):
        burst = min(_BURST, calls - done)
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(burst):
            fn()
        means.append((time.perf_counter() - start) / burst)
    torch.cuda.synchronize()
    return statistics.median(means)


def _bandwidth(size: int) -> float:
    source = torch.randn(size // 4, device="cuda")
    target = torch.empty_like(source)
    return 2 * size / event_time(lambda: torch.neg(source, out=target))


def _matmul_rate(side: int) -> float:
    # Random values matter: on zeros a card draws less power and clocks higher.
    dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    a, b, product = (torch.randn(side, side, device="cuda", dtype=dtype) for _ in range(3))
    return 2 * side**3 / event_time(lambda: torch.mm(a, b, out=product))


def limits() -> Limits:
    """What the card sustains on an elementwise pass over 2 GiB and an 8192³ matmul, or less if memory is short."""
    free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return Limits(_bandwidth(min(2 << 30, (free >> 22) << 20)), _matmul_rate(8192 if free >= 2 << 30 else 4096))
