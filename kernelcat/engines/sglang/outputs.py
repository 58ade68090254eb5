"""Asking for the kernels' reports at the end of a step, so that tokens sampled from NaN reach no client."""

from __future__ import annotations

import functools
from typing import Any

from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer

from kernelcat import check_indices


@functools.cache
def check_each_step() -> None:
    """SGLang tells a backend nothing when a step ends. It has waited for the tokens before it streams them."""
    stream_output = SchedulerOutputStreamer.stream_output

    @functools.wraps(stream_output)
    def checked(*args: Any, **kwargs: Any) -> None:
        check_indices()
        stream_output(*args, **kwargs)

    SchedulerOutputStreamer.stream_output = checked
