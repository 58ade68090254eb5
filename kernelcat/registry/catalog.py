"""The registered ops and specs, and their handles."""

from __future__ import annotations

import contextlib
import difflib
import fnmatch
import threading
from collections.abc import Iterator

from kernelcat.registry.fork_safety import fork_safe
from kernelcat.registry.handle import Kernel
from kernelcat.registry.host import Host
from kernelcat.registry.op import BUILT_IN_PREFIX, Op
from kernelcat.registry.plugins import Plugins
from kernelcat.registry.selector import Selector, ranked
from kernelcat.registry.spec import KernelBackend, KernelSpec


def strike_message(spec: KernelSpec, reason: str) -> str:
    return f"{spec.op}: {spec.label} is struck from selection in this process, because it {reason}."


class Catalog:
    """Ops and their specs. Every method may be called from any thread."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self._lock = fork_safe(threading.Lock())
        self._ops: dict[str, Op] = {}
        self._specs: dict[str, tuple[KernelSpec, ...]] = {}
        self._handles: dict[tuple[str, KernelBackend | None, str | None], Kernel] = {}
        self.plugins = Plugins(self.all_or_nothing)
        self.selector = Selector(host, self._ops, self._specs, self.plugins)
        self.decide, self.launcher = self.selector.decide, self.selector.launcher

    def register_op(self, op: Op) -> Op:
        """Add an op, with its reference as the last fallback. Adding an equal op again does nothing."""
        self.plugins.load()
        with self._lock:
            if op.name not in self._ops:
                self._specs[op.name] = (op.reference_spec,)
                self._ops[op.name] = op
            elif self._ops[op.name] != op:
                raise ValueError(f"a different op is already registered as {op.name}")
            return self._ops[op.name]

    def register_kernel(self, spec: KernelSpec) -> KernelSpec:
        """Add a spec; existing handles see it at their next call. Adding an equal spec again does nothing."""
        op = self.op(spec.op)
        for what, given, known in (
            ("feature", spec.features, op.feature_names),
            ("tensor role", spec.format_signature.roles, op.roles),
        ):
            if unknown := sorted(set(given) - set(known)):
                raise ValueError(f"{op.name} has no {what} {unknown[0]!r}; it has {', '.join(sorted(known)) or 'none'}")
        with self._lock:
            for other in self._specs[op.name]:
                if (other.backend, other.name) == (spec.backend, spec.name):
                    if other != spec:
                        raise ValueError(f"{op.name} already has a different spec named {spec.label}")
                    return other
            self._specs[op.name] += (spec,)
            self._forget_choices(op.name)
        return spec

    def strike(self, spec: KernelSpec, reason: str) -> None:
        """Give `spec` no further call in this process, not even through a pin. `reason` goes on from "it"."""
        with self._lock:
            self.selector.struck.setdefault(spec, reason)
            self._forget_choices(spec.op)

    def struck(self) -> list[str]:
        """A sentence for each spec that has been struck."""
        return [strike_message(*item) for item in list(self.selector.struck.items())]

    def _forget_choices(self, op: str) -> None:
        """The recorded launches of the op's handles go with their choices."""
        for handle in self._handles.values():
            if handle.op.name == op:
                handle._forget()

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[list[KernelSpec]]:
        """Undo the block's registrations if it raises. Otherwise the yielded list ends up with the new specs."""
        before = dict(self._specs)
        added: list[KernelSpec] = []
        try:
            yield added
        except BaseException:
            with self._lock:
                for name in self._ops.keys() - before.keys():
                    del self._ops[name], self._specs[name]
                self._specs.update(before)
                for spec in [spec for spec in self.selector.struck if spec not in before.get(spec.op, ())]:
                    del self.selector.struck[spec]
                for key, handle in list(self._handles.items()):
                    handle._forget()
                    if key[0] not in before or key[2] not in (None, *(spec.name for spec in before[key[0]])):
                        del self._handles[key]
            raise
        added += (spec for name, specs in self._specs.items() for spec in specs[len(before.get(name, ())) :])

    def get_kernel(self, op: str, backend: KernelBackend | str | None = None, *, name: str | None = None) -> Kernel:
        """The callable for `op`. Pinned to a `backend`, or to one spec of it by `name`, it runs that or raises."""
        key = (op, None if backend is None else KernelBackend(backend), name)
        if handle := self._handles.get(key):
            return handle
        if (full := self.full_name(op)) != op:
            return self.get_kernel(full, backend, name=name)
        declared = self.op(op)
        if name is not None:
            if backend is None:
                raise ValueError(f"{op}: a spec name needs its backend too")
            if name not in (names := [spec.name for spec in self._specs[op] if spec.backend is key[1]]):
                raise LookupError(f"{op} has no {key[1]} spec named {name!r}; it has {', '.join(names) or 'none'}")
        with self._lock:
            return self._handles.setdefault(key, Kernel(self.selector, declared, *key[1:]))

    def list_kernels(self, pattern: str | None = None, backend: KernelBackend | str | None = None) -> list[KernelSpec]:
        """The specs of the ops that `pattern` names (in full, by a part or by a glob), in the order tried."""
        wanted = None if backend is None else KernelBackend(backend)
        return [
            spec for op in self.ops(pattern) for spec in ranked(self._specs[op.name]) if wanted in (None, spec.backend)
        ]

    def full_name(self, name: str) -> str:
        """The op that a short name stands for; any other name is returned. No plug-in takes over a built-in name."""
        self.plugins.load()
        for candidate in (name, f"{BUILT_IN_PREFIX}{name}"):
            if candidate in self._ops:
                return candidate
        found = sorted(op.name for op in list(self._ops.values()) if op.short_name == name)
        if len(found) > 1:
            raise LookupError(f"{name!r} may mean {' or '.join(found)}; use the full name")
        return found[0] if found else name

    def op(self, name: str) -> Op:
        self.plugins.load()
        if name in self._ops:
            return self._ops[name]
        # Most names share their prefix, which would make every one of them look close.
        endings = {known: known.rpartition(".")[2] for known in list(self._ops)}
        word = str(name).rpartition(".")[2].lower()
        close = difflib.get_close_matches(word, list(endings.values()), cutoff=0.6)
        close += [ending for ending in endings.values() if word and word in ending]
        nearest = list(dict.fromkeys(known for ending in close for known in endings if endings[known] == ending))[:3]
        hint = f"did you mean {' or '.join(nearest)}?" if nearest else "`kernelcat list` shows them all"
        raise LookupError(f"unknown op {name!r}; {hint}")

    def ops(self, pattern: str | None = None) -> list[Op]:
        self.plugins.load()
        names = sorted(self._ops)
        if pattern:
            exact = [name for name in names if pattern in (name, name.rpartition(".")[2])]
            globs = (pattern, f"*.{pattern}")
            names = exact or [n for n in names if pattern in n or any(fnmatch.fnmatchcase(n, glob) for glob in globs)]
        return [self._ops[name] for name in names]

    def specs(self, op: str) -> tuple[KernelSpec, ...]:
        return self._specs[op]
