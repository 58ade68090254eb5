"""Compiling an autotuner's configurations side by side. It still times each of them, and chooses as it would."""

from __future__ import annotations

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_THREADS = 4


@functools.cache
def compile_configurations_in_threads() -> None:
    """A peer's prefill has up to 90 configurations, which one after the other would take minutes."""
    from triton.runtime import Autotuner

    time_one = Autotuner._bench

    def compile_all_first(tuner: Any, *args: Any, config: Any, **options: Any) -> Any:
        def compile_one(candidate: Any) -> None:
            with contextlib.suppress(Exception):  # the autotuner meets the same error, and deals with it
                tuner.fn.run(*args, **options | candidate.all_kwargs() | {"warmup": True})

        candidates = tuner.prune_configs(options)
        if config is candidates[0]:
            with ThreadPoolExecutor(_THREADS) as pool:
                pool.map(compile_one, candidates)
        return time_one(tuner, *args, config=config, **options)

    Autotuner._bench = compile_all_first
