"""`live_settings.batch_invariant`, for code that is compiled and must follow the mode.

Dynamo cannot trace a context variable. It does read a module's attribute, and compiles again when that changes.
"""

from __future__ import annotations

from kernelcat.registry.settings import is_batch_invariant


def __getattr__(name: str) -> bool:
    if name != "batch_invariant":
        raise AttributeError(name)
    return is_batch_invariant()
