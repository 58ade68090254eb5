"""Keeps our kernels' keys in Triton's disk cache the same from one process to the next."""

from __future__ import annotations

from typing import Any

from triton.runtime.jit import DependenciesFinder


def make_independent_of_order() -> None:
    """Triton adds a callee's global constants to its caller's key only if the callee has been hashed before.

    A kernel's key would so depend on which kernels ran earlier, and a process that meets them in another order would
    compile them again. This hashes each of our callees first, and leaves other libraries' keys as they are.
    """
    add_callee = getattr(DependenciesFinder, "_update_hash", None)
    if add_callee is None:
        return

    def hash_then_add(finder: Any, callee: Any) -> None:
        if callee.__module__.startswith("kernelcat."):
            _ = callee.cache_key
        add_callee(finder, callee)

    DependenciesFinder._update_hash = hash_then_add
