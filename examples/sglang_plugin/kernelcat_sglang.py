"""Routes SGLang's attention ops to kernelcat. Once this is installed, SGLang calls `route` in each of its processes.

SGLang's registry refuses a second spec of one backend, and its server imports kernels from their modules without
asking the registry. So this replaces the function that each spec points at, which serves both ways of reaching it.
"""

from __future__ import annotations

import functools
import importlib
import logging
import sys
from typing import Any

import kernelcat

_logger = logging.getLogger(__name__)


def _replace_everywhere(ours: dict[int, Any]) -> None:
    """Rebind the names, in the functions' own modules and in those that have imported them."""
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang.") and module is not None:
            names = vars(module)
            names.update({key: ours[id(value)] for key, value in list(names.items()) if id(value) in ours})


def route(pattern: str | None = None) -> list[str]:
    """Route the ops that both libraries have, or those of them that `pattern` names, and return their names."""
    importlib.import_module("sglang.kernels.ops.attention")  # fills the registry
    registry = importlib.import_module("sglang.kernels.registry").registry
    ours: dict[int, Any] = {}
    routed = []
    for op in dict.fromkeys(spec.op for spec in kernelcat.list_kernels(pattern)):
        for spec in registry.get(op):
            try:
                theirs = spec.load()
            except Exception as error:  # its module is for another platform, and the server cannot import it either
                _logger.warning("Not routing %s, since %s cannot be imported: %r", op, spec.target, error)
                continue
            kernel = kernelcat.get_kernel(op)
            # SGLang's layers share one RoPE table because its builder remembers what it returned.
            remembers = getattr(theirs, "cache_parameters", None)
            ours[id(theirs)] = functools.lru_cache(**remembers())(kernel) if remembers else kernel
            routed.append(op)
    _replace_everywhere(ours)
    importlib.import_module("sglang.kernels.selector").clear_cache()
    _logger.info("Routed %d attention ops to kernelcat", len(routed))
    return routed
