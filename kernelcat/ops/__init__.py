"""What each op means, by family: its reference, its checks, its cases and its specs.

Every module of a family is imported here, except its `cases`, which load on demand. The package also exports each
op's `can_use` as `can_use_<name>`, and whatever a family lists in its `__all__`.
"""

from __future__ import annotations

import importlib
import pkgutil
from types import ModuleType
from typing import Any

from kernelcat.ops.common.catalog import CATALOG


def _import_family(name: str) -> ModuleType:
    family = importlib.import_module(f"{__name__}.{name}")
    for module in pkgutil.iter_modules(family.__path__):
        if module.name != "cases":
            importlib.import_module(f"{family.__name__}.{module.name}")
    return family


_FAMILIES = [_import_family(module.name) for module in pkgutil.iter_modules(__path__) if module.name != "common"]


def _predicates() -> dict[str, str]:
    return {f"can_use_{op.name.rpartition('.')[2]}": op.name for op in CATALOG.ops()}


def __getattr__(name: str) -> Any:
    for family in globals().get("_FAMILIES", ()):
        if name in getattr(family, "__all__", ()):
            return getattr(family, name)
    if op := _predicates().get(name):
        return globals().setdefault(name, CATALOG.get_kernel(op).can_use)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*_predicates(), *(name for family in _FAMILIES for name in getattr(family, "__all__", ()))})
