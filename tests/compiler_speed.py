"""Importing this spares Triton's compiler work on the host. The code that it makes for the GPU stays the same.

`support.python` names `SharedCache` to the processes that it starts, so they import this when they first compile.
"""

import fcntl
import functools
import hashlib
import inspect
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import triton
import triton.language as tl
from triton.compiler import code_generator
from triton.runtime import build, jit
from triton.runtime.cache import FileCacheManager, get_cache_manager

# A process whose compilation has failed may keep its lock.
_LONGEST_WAIT_SECONDS = 45
_HEADER = '#include "cuda.h"\n#define PY_SSIZE_T_CLEAN\n#include <Python.h>\n'


class SharedCache(FileCacheManager):
    """A process that misses a kernel in Triton's cache waits for another that is already compiling it."""

    lock = None

    def get_group(self, filename):
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while super().get_group(filename) is None and not self._take_lock() and time.monotonic() < deadline:
            time.sleep(0.05)
        return super().get_group(filename)

    def _take_lock(self):
        """The lock lasts as long as this object, which Triton makes for one compilation."""
        self.lock = open(self.lock_path, "w")  # noqa: SIM115
        try:
            fcntl.lockf(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        return True


def _name_tuple_types_late():
    """A tuple's type spells out its name, and is made anew whenever one element is filled in."""
    plain_type = tl.tuple_type.__init__

    def tuple_type(self, types, fields=None):
        self.types, self.fields = types, fields or [""] * len(types)

    def name(self):
        plain_type(named := SimpleNamespace(), self.types, self.fields)
        return named.name

    tl.tuple_type.__init__, tl.tuple_type.name = tuple_type, property(name)


def _parse_once():
    """A device function is parsed again for each new set of argument types, and inspected again at each call."""
    plain_parse, trees, known = jit.JITCallable.parse, {}, functools.cache(inspect.signature)

    def parse(function):
        if function.src not in trees:
            trees[function.src] = plain_parse(function)
        return trees[function.src]

    def signature(function):
        return known(function) if inspect.isfunction(function) else inspect.signature(function)

    jit.JITCallable.parse = parse
    code_generator.inspect = SimpleNamespace(**vars(inspect) | {"signature": signature})


def _reserve_stack():
    """Python maps a block for its frames whenever a call crosses the last one's end, and unmaps it on return.

    The front end does so ten thousand times for one kernel. A huge frame gets a block with room for all those above it.
    """
    plain = code_generator.ast_to_ttir

    def ast_to_ttir(*args, **kwargs):
        return plain(*args, **kwargs)

    ast_to_ttir.__code__ = ast_to_ttir.__code__.replace(co_stacksize=1 << 17)
    code_generator.ast_to_ttir = ast_to_ttir


def _build_launchers_quickly():
    """Triton builds a C file with `-O3` for each signature, though all that the file does is to unpack arguments."""
    plain = build._build

    def precompiled_header(includes):
        cache = get_cache_manager(hashlib.sha256(f"{sys.version}{includes}".encode()).hexdigest())
        header = cache.get_file("launcher.h") or cache.put(_HEADER, "launcher.h")
        if not cache.has_file("launcher.h.gch"):
            with tempfile.TemporaryDirectory() as folder:
                built = plain("header", header, folder, [], includes, [], ["-O0", "-c"])
                cache.put(Path(built).read_bytes(), "launcher.h.gch")
        return header

    def quickly(name, source, folder, library_folders, includes, libraries, flags):
        if name == "__triton_launcher":
            flags = [*flags, "-O0", "-pipe", "-include", precompiled_header(includes)]
        return plain(name, source, folder, library_folders, includes, libraries, flags)

    build._build = quickly


triton.knobs.cache.manager_class = SharedCache
# Other releases have other private names.
if triton.__version__.startswith("3.6."):
    _name_tuple_types_late()
    _parse_once()
    _reserve_stack()
    _build_launchers_quickly()
