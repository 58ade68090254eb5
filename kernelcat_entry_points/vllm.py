"""Gives vLLM the name KERNELCAT. vLLM imports the backend behind it only when that name is chosen."""

from __future__ import annotations

import itertools
import logging
import sys
from typing import Any

NAME = "KERNELCAT"
_BACKEND = "kernelcat.engines.vllm.backend.BackendForLayer"


def register() -> None:
    """The `vllm.general_plugins` entry point, which runs in each of vLLM's processes."""
    try:
        member()
    except (ImportError, AttributeError):  # this version of vLLM takes no new names
        if _on_the_command_line():
            sys.exit("kernelcat cannot add a backend to this version of vLLM: install vllm==0.36.0, or drop the flag.")


def member() -> Any:
    """Our member of vLLM's enum of backends, which is added at the first call."""
    from vllm.v1.attention.backends import registry

    backends = registry.AttentionBackendEnum
    if NAME not in backends.__members__:
        # vLLM would announce the name in every log, also of engines that never use it.
        logger = logging.getLogger(registry.__name__)
        logger.disabled, was_disabled = True, logger.disabled
        try:
            added = backends.register(NAME, _BACKEND)
        finally:
            logger.disabled = was_disabled
        # A spawned process unpickles its config before it loads any plug-in, so unpickling must add the member.
        added.__reduce_ex__ = lambda protocol: (member, ())
    return backends[NAME]


def _on_the_command_line() -> bool:
    words = [word.upper().replace("_", "-") for argument in sys.argv for word in argument.split("=")]
    return ("--ATTENTION-BACKEND", NAME) in itertools.pairwise(words)
