"""Runs single files of vLLM's or SGLang's kernels, unmodified, without importing the engine around them.

The files are looked for in the folders of `BENCHMARKS_ENGINES`, and then on the import path. Their imports from the
engine are answered here, so `sys.modules` gets no `vllm` or `sglang` that another peer could stumble on.
"""

from __future__ import annotations

import builtins
import functools
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

# The modules whose kernels other files launch. All others are stood in for.
_SHARED = ("vllm.models.qwen4_exp.nvidia.ops.qsa_indexer", "vllm.models.deepseek_v4.common.ops.cache_utils")


class _Absent:
    """Any part of the engine that no timed kernel needs. It is false, and serves as a base class or a decorator."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return args[0] if len(args) == 1 and callable(args[0]) else self

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type, ...]:
        return ()

    def __getitem__(self, key: Any) -> Any:
        return self

    def __bool__(self) -> bool:
        return False

    __or__ = __ror__ = __getitem__


class _StandIn(_Absent):
    def __init__(self, **known: Any) -> None:
        vars(self).update(known)

    def __getattr__(self, name: str) -> Any:
        return getattr(_Absent(), name)


@functools.cache
def _engine() -> _StandIn:
    """What the kernels' launchers ask of the engine, answered for the current NVIDIA GPU."""
    import triton
    import triton.language as tl

    major, minor = torch.cuda.get_device_capability()
    sm, sm_count = 10 * major + minor, torch.cuda.get_device_properties(0).multi_processor_count

    def number(capability: int | tuple[int, int]) -> int:
        return capability if isinstance(capability, int) else 10 * capability[0] + capability[1]

    platform = _StandIn(
        is_cuda=lambda: True,
        fp8_dtype=lambda: torch.float8_e4m3fn,
        is_arch_support_pdl=lambda: major >= 9,
        get_device_capability=lambda: (major, minor),
        has_device_capability=lambda least: sm >= number(least),
        is_device_capability=lambda wanted: sm == number(wanted),
        is_device_capability_family=lambda family: major == family // 10,
        num_compute_units=lambda *_: sm_count,
    )
    return _StandIn(
        triton=triton,
        tl=tl,
        HAS_TRITON=True,
        current_platform=platform,
        current_arch=lambda: SimpleNamespace(num_sms=sm_count, is_sm=lambda wanted: major == wanted),
        envs=_StandIn(VLLM_SPARSE_INDEXER_MAX_LOGITS_MB=512),
        cdiv=triton.cdiv,
        next_power_of_2=triton.next_power_of_2,
        round_up=lambda size, unit: triton.cdiv(size, unit) * unit,
        get_fp8_min_max=lambda: (-448.0, 448.0),
        aligned_new_empty=lambda shape, dtype, device, **_: torch.empty(shape, dtype=dtype, device=device),
    )


def _import(name: str, scope: Any = None, local: Any = None, names: Any = (), level: int = 0) -> Any:
    if name in _SHARED:
        return module(name)
    if level or name.partition(".")[0] in ("vllm", "sglang"):
        return _engine()
    return builtins.__import__(name, scope, local, names, level)


def _find(file: str) -> Path:
    for folder in (*os.environ.get("BENCHMARKS_ENGINES", "").split(os.pathsep), *sys.path):
        if (path := Path(folder, file)).exists():
            return path
    raise ModuleNotFoundError(f"{file} was not found; see benchmarks/README.md")


@functools.cache
def module(name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"{__name__}.{name}", _find(name.replace(".", "/") + ".py"))
    assert spec is not None
    assert spec.loader is not None
    sys.modules[spec.name] = loaded = importlib.util.module_from_spec(spec)
    vars(loaded)["__builtins__"] = vars(builtins) | {"__import__": _import}
    spec.loader.exec_module(loaded)
    return loaded


@functools.cache
def load_library(name: str) -> None:
    """Register the ops of one of vLLM's compiled libraries under `torch.ops`."""
    torch.ops.load_library(_find(f"vllm/{name}.abi3.so"))
