"""Other packages' ops and specs, found through their entry points."""

from __future__ import annotations

import importlib.metadata
import os
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from kernelcat.registry.errors import PluginWarning, cause
from kernelcat.registry.fork_safety import delaying_forks
from kernelcat.registry.spec import KernelSpec

GROUP = "kernelcat.plugins"


@dataclass(frozen=True)
class Plugin:
    """What became of one entry point: the specs that it added, its ops' references included, or why it was skipped."""

    name: str
    target: str
    specs: tuple[KernelSpec, ...] = ()
    failure: str | None = None


def _being_imported(entry: importlib.metadata.EntryPoint) -> bool:
    """A program may import a plug-in before it imports us. The plug-in's function then does not exist yet."""
    parts = entry.value.partition(":")[0].strip().split(".")
    modules = (sys.modules.get(".".join(parts[:count])) for count in range(1, len(parts) + 1))
    return any(getattr(getattr(module, "__spec__", None), "_initializing", False) for module in modules)


def _chosen() -> set[str] | None:
    """The names in `KERNELCAT_PLUGINS`, or None for all."""
    listed = os.environ.get("KERNELCAT_PLUGINS")
    return None if listed is None else set(listed.replace(",", " ").split())


class Plugins:
    """Loads each plug-in once, wholly or not at all. The catalog calls `load` before it looks anything up."""

    def __init__(self, all_or_nothing: Callable[[], AbstractContextManager[list[KernelSpec]]]) -> None:
        self.due = False
        self._all_or_nothing = all_or_nothing
        self._lock = threading.RLock()
        self._loading = False
        self._waiting: list[importlib.metadata.EntryPoint] | None = None
        self._outcomes: list[Plugin] = []
        self._chosen: set[str] | None = None

    def outcomes(self) -> list[Plugin]:
        self.load()
        return list(self._outcomes)

    def load(self) -> None:
        if not self.due:
            return
        with delaying_forks(), self._lock:
            if self._loading:  # a plug-in is using the catalog
                return
            self._loading = True
            try:
                self._load_waiting()
            finally:
                self._loading = False
                self.due = self._waiting != []

    def check_variable(self) -> None:
        """Plug-ins cannot be unloaded, so a later choice of them is refused."""
        if self._waiting is not None and _chosen() != self._chosen:
            raise ValueError(
                "KERNELCAT_PLUGINS: it has changed since the plug-ins were loaded; set it before first use"
            )

    def _load_waiting(self) -> None:
        if self._waiting is None:
            self._chosen = _chosen()
            self._waiting = self._installed()
        for entry in [entry for entry in self._waiting if not _being_imported(entry)]:
            outcome = self._run(entry)
            self._waiting.remove(entry)
            self._report(outcome)

    def _installed(self) -> list[importlib.metadata.EntryPoint]:
        try:
            found = sorted(importlib.metadata.entry_points(group=GROUP), key=lambda entry: (entry.name, entry.value))
        except Exception as error:  # any package's damaged metadata
            self._report(Plugin("*", GROUP, failure=f"the entry points cannot be read: {cause(error)}"))
            return []
        if (names := self._chosen) is None:
            return found
        for name in sorted(names - {entry.name for entry in found}):
            self._report(Plugin(name, "named in KERNELCAT_PLUGINS", failure="it is not installed"))
        return [entry for entry in found if entry.name in names]

    def _run(self, entry: importlib.metadata.EntryPoint) -> Plugin:
        try:
            with self._all_or_nothing() as added:
                if not callable(register := entry.load()):
                    raise TypeError(f'expected "module:function", got a {type(register).__name__}')
                register()
        except (Exception, SystemExit) as error:
            return Plugin(entry.name, entry.value, failure=cause(error))
        return Plugin(entry.name, entry.value, tuple(added))

    def _report(self, plugin: Plugin) -> None:
        self._outcomes.append(plugin)
        if plugin.failure:
            message = f"skipping the plug-in {plugin.name} ({plugin.target}): {plugin.failure}"
            warnings.warn(message, PluginWarning, stacklevel=1)
