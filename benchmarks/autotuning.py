"""The peers' autotuners compile while the workers share the GPU, and choose only once a worker has it to itself.

A choice made on a shared card would follow the other workers' load, and Triton would store it for the timed run.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any
from unittest import mock

# The GPU time for one configuration. With Triton's 25 and 100, the recurrent peers would take over a minute.
_WARMUP_MS, _TIMED_MS = 1, 5


class _Untimed(Exception):
    """Ends a search before Triton stores its outcome."""


def _compile(tuner: Any, *args: Any, config: Any, **options: Any) -> list[float]:
    """Stands in for timing a configuration. All that load are equally good."""
    try:
        _ = tuner.fn.run(*args, **options | config.all_kwargs() | {"warmup": True}).run  # reading this loads it
    except Exception:  # the timed search meets the same error, and deals with it
        return [math.inf]
    return [0.0]


def compiling_only() -> contextlib.AbstractContextManager[Any]:
    """Within the block, an autotuner without a stored choice compiles its configurations, and runs any one of them."""
    from triton.runtime import Autotuner

    stored_or_searched = Autotuner.check_disk_cache

    def without_storing(tuner: Any, key: Any, configs: Any, search: Callable[[], None]) -> bool:
        def search_and_leave() -> None:
            search()
            raise _Untimed

        try:
            return stored_or_searched(tuner, key, configs, search_and_leave)
        except _Untimed:
            return False

    return mock.patch.multiple(Autotuner, _bench=_compile, check_disk_cache=without_storing)


def timing_briefly() -> contextlib.AbstractContextManager[Any]:
    """Within the block, Triton's timer takes some tens of samples instead of some hundreds."""
    from triton import testing

    brief = functools.partial(testing.do_bench, warmup=_WARMUP_MS, rep=_TIMED_MS)
    return mock.patch.object(testing, "do_bench", brief)
