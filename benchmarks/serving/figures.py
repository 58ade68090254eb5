"""The chat workload's figures for one backend."""

from __future__ import annotations

import re
import statistics
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from triton.runtime import KernelInterface

from benchmarks.serving.workload import Served

_NAME_LENGTH = 160  # a C++ kernel's name has all its template arguments


@dataclass(frozen=True)
class Figures:
    """Times are from one pass over the workload, and GPU times from its first `users` conversations, profiled.

    Attributes:
        attention_kernels, other_kernels: seconds on the GPU by kernel name. Cache writes count as attention.
    """

    requests: int
    prompt_tokens: int
    output_tokens: int
    seconds: float
    first_token_median: float
    first_token_p95: float
    attention_kernels: dict[str, float]
    other_kernels: dict[str, float]

    @property
    def tokens_per_second(self) -> float:
        return self.output_tokens / self.seconds

    @property
    def attention_seconds(self) -> float:
        return sum(self.attention_kernels.values())


def kernel_seconds(work: Callable[[], object]) -> dict[str, float]:
    """Run `work`, and add up the time of each GPU kernel that it starts, those inside CUDA graphs included."""
    activity = torch.profiler.ProfilerActivity
    has_gpu = activity.CUDA in torch.profiler.supported_activities()
    with torch.autograd.profiler.profile(
        use_cpu=not has_gpu, use_device="cuda" if has_gpu else None, use_kineto=True
    ) as profile:
        work()
    seconds: Counter[str] = Counter()
    # The raw events, since building the profiler's tree of a million of them takes minutes.
    for event in profile.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation():
            seconds[event.name()] += event.duration_ns()
    return {name: nanoseconds / 1e9 for name, nanoseconds in seconds.most_common()}


def _our_kernel_names() -> set[str]:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("kernelcat.")]
    return {
        value.fn.__name__ for module in modules for value in vars(module).values() if isinstance(value, KernelInterface)
    }


def figures_of(served: Served, kernels: dict[str, float], engine_attention: str) -> Figures:
    """`engine_attention` is a pattern for the engine's own attention kernels. All of kernelcat's count too."""
    ours = _our_kernel_names()
    attention: dict[str, float] = {}
    others: dict[str, float] = {}
    for name, seconds in kernels.items():
        group = attention if name in ours or re.search(engine_attention, name) else others
        group[name[:_NAME_LENGTH]] = round(group.get(name[:_NAME_LENGTH], 0.0) + seconds, 6)
    waits = served.first_token_seconds
    return Figures(
        requests=len(waits),
        prompt_tokens=served.prompt_tokens,
        output_tokens=served.output_tokens,
        seconds=served.seconds,
        first_token_median=statistics.median(waits),
        first_token_p95=statistics.quantiles(waits, n=20, method="inclusive")[-1],
        attention_kernels=attention,
        other_kernels=others,
    )
