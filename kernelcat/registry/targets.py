"""Code and packages that are named by strings, so that listing a kernel imports nothing."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.metadata
from typing import Any

from packaging.requirements import Requirement
from packaging.version import InvalidVersion


def check_target(target: str) -> None:
    module, _, attribute = target.partition(":") if isinstance(target, str) else ("", "", "")
    if not module or not attribute:
        raise ValueError(f'expected a target of the form "module:attribute", got {target!r}')


# Even for a loaded module, `import_module` takes microseconds.
_module = functools.cache(importlib.import_module)


def resolve(target: str) -> Any:
    module, _, attribute = target.partition(":")
    return functools.reduce(getattr, attribute.split("."), _module(module))


@functools.cache
def unmet(requirement: str) -> str | None:
    """Why the installed packages do not satisfy `requirement`, or None. Reads package metadata and imports nothing."""
    wanted = Requirement(requirement)
    if wanted.marker and not wanted.marker.evaluate():
        return None
    try:
        version = importlib.metadata.version(wanted.name)
    except importlib.metadata.PackageNotFoundError:
        return f"needs {requirement}, which is not installed"
    with contextlib.suppress(InvalidVersion):
        if wanted.specifier.contains(version, prereleases=True):
            return None
    return f"needs {requirement}, but {version} is installed"
