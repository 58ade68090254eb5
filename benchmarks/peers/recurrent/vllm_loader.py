"""Imports vLLM's Triton kernels from an unpacked wheel, unmodified, without importing its engine."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

_KERNELS = Path("vllm", "third_party", "flash_linear_attention")
# Their initialisers import the engine, so these packages are entered without running them.
_SKIPPED_INITIALISERS = (
    "vllm",
    "vllm.utils",
    "vllm.model_executor",
    "vllm.models",
    "vllm.models.kimi_k3",
    "vllm.models.kimi_k3.nvidia",
    "vllm.models.kimi_k3.nvidia.ops",
    "vllm.third_party.flash_linear_attention.ops",
)


def _root() -> Path:
    for folder in sys.path:
        if Path(folder, _KERNELS).is_dir():
            return Path(folder)
    raise ModuleNotFoundError("no unpacked vLLM wheel is on the import path; see benchmarks/README.md")


def _platform() -> SimpleNamespace:
    """What the kernels ask of `current_platform`, answered for an NVIDIA GPU."""
    major, minor = torch.cuda.get_device_capability()
    answers = {
        "is_cuda": True,
        "is_cuda_alike": True,
        "is_cpu": False,
        "is_rocm": False,
        "is_xpu": False,
        "is_arch_support_pdl": major >= 9,
        "get_device_name": torch.cuda.get_device_name(),
        "get_device_capability": SimpleNamespace(major=major, minor=minor),
    }
    return SimpleNamespace(
        **{name: lambda *_, answer=answer: answer for name, answer in answers.items()},
        has_device_capability=lambda sm, **_: 10 * major + minor >= sm,
        is_device_capability=lambda sm, **_: 10 * major + minor == sm,
        is_device_capability_family=lambda sm, **_: major == sm // 10,
    )


def _stand_ins() -> dict[str, dict[str, Any]]:
    """The engine's modules that the kernels import, each with the names that they take from it."""
    import triton
    from triton.language.extra import libdevice

    return {
        "logger": {"init_logger": lambda name: mock.Mock()},
        "platforms": {"current_platform": _platform()},
        "triton_utils": {"HAS_TRITON": True, "triton": triton, "tl": triton.language, "tldevice": libdevice}
        # By default, it uses tensor descriptors on Intel's cards alone.
        | {"use_tensor_descriptor": lambda: False, "tensor_descriptor_compatible": None},
        "triton_utils.allocation": {"set_triton_allocator": None},
        "model_executor.custom_op": {"CustomOp": _CustomOp},
        "utils.gpu_sync_debug": {"gpu_sync_allowed": contextlib.nullcontext},
        "utils.torch_utils": {"async_tensor_h2d": lambda data, device, dtype: data.to(device, dtype)},
        "utils.platform_utils": {
            "cuda_get_device_properties": None,
            "get_device_name_as_file_name": lambda: torch.cuda.get_device_name().replace(" ", "_"),
            "num_compute_units": lambda index=0: torch.cuda.get_device_properties(index).multi_processor_count,
        },
        "v1.attention.backends.utils": {"NULL_BLOCK_ID": 0, "PAD_SLOT_ID": -1},
    }


class _CustomOp(torch.nn.Module):
    @staticmethod
    def register(name: str) -> Any:
        return lambda layer: layer


@functools.cache
def _enter() -> None:
    folder = _root()
    for name in _SKIPPED_INITIALISERS:
        # Another peer may already have imported a part of the package.
        package = vars(sys.modules.setdefault(name, ModuleType(name)))
        package["__path__"] = [*package.get("__path__", ()), str(folder.joinpath(*name.split(".")))]
    for name, attributes in _stand_ins().items():
        vars(sys.modules.setdefault(f"vllm.{name}", ModuleType(name))).update(attributes)


def module(name: str) -> Any:
    _enter()
    return importlib.import_module(f"vllm.{name}")
