"""Keeps our kernels' keys in Triton's disk cache the same from one process to the next."""

from __future__ import annotations

import zlib
from typing import Any

from triton.runtime.jit import DependenciesFinder


def _is_ours(module: object) -> bool:
    """A kernel that another library has generated may have None for its module's name."""
    return isinstance(module, str) and module.startswith("kernelcat.")


def _make_independent_of_order() -> None:
    """Triton adds a callee's global constants to its caller's key only if the callee has been hashed before.

    A kernel's key would so depend on which kernels ran earlier, and a process that meets them in another order would
    compile them again. This hashes each of our callees first, and leaves other libraries' keys as they are.
    """
    add_callee = DependenciesFinder._update_hash

    def hash_then_add(finder: Any, callee: Any) -> None:
        if _is_ours(callee.__module__):
            _ = callee.cache_key
        add_callee(finder, callee)

    DependenciesFinder._update_hash = hash_then_add


def _make_independent_of_addresses() -> None:
    """Triton lists the constants in a key by name, and those of one name by the address of their module's globals.

    A kernel that reaches two of one name would so get another key in some processes. This puts a number that follows
    from the module's name in place of the address, for our modules alone.
    """
    record = DependenciesFinder.record_reference

    def record_by_module(finder: Any, value: Any, var_dict: Any = None, name: Any = None) -> None:
        record(finder, value, var_dict, name)
        module = (var_dict or {}).get("__name__", "")
        if _is_ours(module) and (entry := finder.used_global_vals.pop((name, id(var_dict)), None)):
            finder.used_global_vals[name, zlib.crc32(module.encode())] = entry

    DependenciesFinder.record_reference = record_by_module


REPAIRS = {"cache-key-order": _make_independent_of_order, "cache-key-addresses": _make_independent_of_addresses}
