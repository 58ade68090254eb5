"""Imports SGLang's kernels from an unpacked wheel, unmodified, without installing or starting its server."""

from __future__ import annotations

import functools
import importlib
import os
import runpy
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch

# Their initialisers import the server, so these packages are entered without running them.
_SKIPPED_INITIALISERS = (
    "sglang",
    "sglang.kernels",
    "sglang.kernels.ops",
    *(f"sglang.kernels.ops.{name}" for name in ("attention", "attention.dsv4", "kvcache", "mamba")),
    "sglang.srt",
    "sglang.srt.layers",
)


def root() -> Path | None:
    named = os.environ.get("BENCHMARKS_SGLANG")
    return next((Path(f) for f in ([named] if named else sys.path) if Path(f, "sglang", "kernels").is_dir()), None)


def version() -> str | None:
    if (folder := root()) is None:
        return None
    stamp = folder / "sglang" / "_version.py"
    return runpy.run_path(str(stamp))["__version__"] if stamp.exists() else "of unknown version"


def has_cpp_sources() -> bool:
    """False for a copy that holds only the wheel's Python files."""
    return (folder := root()) is not None and (folder / "sglang/kernels/jit/include").is_dir()


def _answer_no(name: str) -> Any:
    if name.partition("_")[0] not in ("is", "use", "cpu", "log"):
        raise AttributeError(name)
    return lambda *args, **kwargs: False


def _undecorated(function: Any = None, **options: Any) -> Any:
    return function if callable(function) else _undecorated


def _no_server() -> NoReturn:
    raise ValueError("there is no server")  # the kernels catch this, and use their defaults


def _sm() -> int:
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor


def _platform() -> dict[str, Any]:
    """What the kernels ask of the server's helpers, answered for an NVIDIA GPU."""
    import triton

    def pair(text: str) -> tuple[int, ...]:
        return tuple(int(part) for part in text.split(".")[:2])

    return {
        "__getattr__": _answer_no,
        "cdiv": lambda a, b: (a + b - 1) // b,
        "ceil_align": lambda a, b: triton.cdiv(a, b) * b,
        "device_context": torch.cuda.device,
        "get_bool_env_var": lambda name, default="false": str(os.environ.get(name, default)).lower() in ("1", "true"),
        "get_cuda_version": lambda: pair(torch.version.cuda or "0.0"),
        "get_device_core_count": lambda index=0: torch.cuda.get_device_properties(index).multi_processor_count,
        "get_device_name": lambda index=0: torch.cuda.get_device_name(index),
        "get_device_sm": _sm,
        "get_hip_version": lambda: (0, 0, 0),
        "is_cuda": torch.cuda.is_available,
        "is_sm90_supported": lambda: _sm() // 10 == 9,
        "next_power_of_2": lambda n: 1 if n <= 1 else 1 << (n - 1).bit_length(),
        "register_custom_op": _undecorated,
        "register_fake_if_exists": _undecorated,
        "torch_release": pair(torch.__version__),
    }


def _install(name: str, **attributes: Any) -> None:
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update({"__path__": [], **attributes})


@functools.cache
def _enter() -> Path:
    """Make the kernels importable, and return the wheel's folder."""
    if (folder := root()) is None:
        raise ModuleNotFoundError("no unpacked SGLang wheel was found; see benchmarks/README.md")
    # Its default backend for this op runs on sm120 alone.
    os.environ.setdefault("SGLANG_SM120_FLASHMLA_BACKEND", "triton")
    for name in _SKIPPED_INITIALISERS:
        _install(name, __path__=[str(folder.joinpath(*name.split(".")))])
    helpers = ("utils", *(f"utils.{name}" for name in ("common", "custom_op", "device", "patch_torch")))
    for name in (*helpers, "layers.deep_gemm_wrapper"):
        _install(f"sglang.srt.{name}", **_platform())
    _install("sglang.utils", __getattr__=_answer_no)
    _install("sglang.srt.runtime_context", get_exec=_no_server, get_resources=_no_server)
    _install("sglang.srt.batch_invariant_ops", __getattr__=_answer_no)
    # The gated norm asks whether prefill is captured piece by piece, which by default it is not.
    graphs = {"Backend": SimpleNamespace(TC_PIECEWISE=None), "Phase": SimpleNamespace(PREFILL=None)}
    _install("sglang.srt.model_executor.cuda_graph_config", check_cuda_graph_backend=lambda *_: False, **graphs)
    # One op asserts the class of a cache pool, and then reads one attribute of it.
    _install("sglang.srt.mem_cache.swa_memory_pool", SWAKVPool=SimpleNamespace)
    if not has_cpp_sources():
        # The real module insists on them, though just one op uses a C++ kernel, and that has a Triton fallback.
        os.environ.setdefault("SGLANG_OPT_USE_MINIMAX_DECODE_TOPK_RADIX", "0")
        _install(
            "sglang.kernels.jit.utils.compile.paths",
            KERNEL_PATH=folder / "sglang" / "kernels" / "jit",
            **{f"DEFAULT_{name}": [] for name in ("INCLUDE", "CFLAGS", "LDFLAGS")},
        )
    return folder


@functools.cache
def _targets() -> dict[str, str]:
    """What SGLang's own registration file maps each op to."""
    runpy.run_path(str(_enter() / "sglang/kernels/ops/attention/__init__.py"))
    return {spec.op: spec.target for spec in importlib.import_module("sglang.kernels.registry").registry.all_specs()}


def module(name: str) -> Any:
    _enter()
    return importlib.import_module(f"sglang.{name}")


def has(op: str) -> bool:
    return op in _targets()


def function(op: str, *, submodule: str = "", suffix: str = "") -> Any:
    """The function registered for `op`, or its neighbour in a submodule or with a longer name."""
    module, _, name = _targets()[op].partition(":")
    return getattr(importlib.import_module(f"{module}.{submodule}".rstrip(".")), name + suffix)
