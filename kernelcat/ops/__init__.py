"""Every op's handle under its short name, as in `from kernelcat.ops import paged_attention`.

The package also exports each handle's `can_use` as `can_use_<name>`, and whatever a family lists in its `__all__`.
`__init__.pyi` gives editors and type checkers the same names, with the signatures of the references.

A family is a folder that holds its ops' references, checks, cases and specs. All its modules are imported here, except
its `cases`, which load on demand.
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
_EXPORTED_BY = {name: family for family in _FAMILIES for name in getattr(family, "__all__", ())}


def __getattr__(name: str) -> Any:
    if name in _EXPORTED_BY:
        return getattr(_EXPORTED_BY[name], name)
    if name.startswith("_"):  # tools probe modules for such names, which must not load the plug-ins
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        handle = CATALOG.get_kernel(name.removeprefix("can_use_"))
    except LookupError as error:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}: {error}") from None
    return globals().setdefault(name, handle.can_use if name.startswith("can_use_") else handle)


def __dir__() -> list[str]:
    return sorted({*_EXPORTED_BY, *(prefix + op.short_name for op in CATALOG.ops() for prefix in ("", "can_use_"))})
