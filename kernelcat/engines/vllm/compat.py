"""Our patches of vLLM: asking for the kernels' reports at the end of a step, and taking over its layers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from vllm.v1.worker.gpu.async_utils import AsyncOutput, AsyncPoolingOutput

from kernelcat import check_indices


def _checked(get_output: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(get_output)
    def checked(pending: Any) -> Any:
        output = get_output(pending)
        check_indices()
        return output

    return checked


@functools.cache
def check_each_step() -> None:
    """vLLM tells a backend nothing when a step ends. It waits for the GPU in `get_output`, so the check goes there."""
    for kind in (AsyncOutput, AsyncPoolingOutput):
        kind.get_output = _checked(kind.get_output)


def take_over(layer: Any, subclass: type, vllm_config: Any) -> None:
    """Give a finished layer its config, and the methods of our subclass of its class, whose `__init__` does not run.

    vLLM's table of pluggable layers holds for the whole process, and must be filled before the model is built. At that
    time a plug-in cannot know yet which backend was chosen.
    """
    layer.__class__, layer.vllm_config = subclass, vllm_config
