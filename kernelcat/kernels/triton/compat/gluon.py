"""What differs between the versions of Gluon."""

import sys
from typing import Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

from kernelcat.compat.patches import is_within
from kernelcat.kernels.triton.compat import needs


def _either(module: object, newer: str, older: str) -> Any:
    return getattr(module, newer if hasattr(module, newer) else older)


tma_load = _either(tma, "async_load", "async_copy_global_to_shared")
copy_async = _either(async_copy, "async_load", "async_copy_global_to_shared")
sync_warps = _either(gl, "barrier", "thread_barrier")
reinterpret = _either(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")
# Triton 3.9 puts a barrier for the warps before every `mbarrier.arrive`, even directly after one.
ARRIVAL_SYNCS_WARPS = gl.constexpr(is_within(triton.__version__, ">=3.9"))


def _let_python_free_gluon() -> None:
    """Triton's C++ never releases the layout classes, whose methods keep their modules' globals alive.

    At exit, Python empties the globals of each module that something still refers to. So the classes get references.
    """
    gl.BlockedLayout.kept_modules = [module for name, module in sys.modules.copy().items() if gluon.__name__ in name]


if needs("gluon-leak"):
    _let_python_free_gluon()
