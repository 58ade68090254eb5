"""`python -m tests.cuda.without_kernels`: each adapter on the installed FlashInfer, whose compiled modules are mocked.

All of FlashInfer's Python runs, with its checks, on CPU tensors that pose as an H100's. That shows that it takes our
calls, and that `prepare` loads each module that a launch asks for. It says nothing of the numbers. FlashInfer keeps
what it has loaded, so this needs a process of its own.
"""

import contextlib
import functools
import os
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

os.environ |= {"FLASHINFER_CUDA_ARCH_LIST": "9.0a", "CUDA_VISIBLE_DEVICES": ""}

import flashinfer
import torch

from kernelcat import list_kernels
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.op import Call
from kernelcat.registry.selector import call_reasons
from kernelcat.registry.targets import resolve, unmet

H100 = SimpleNamespace(name="NVIDIA H100", major=9, minor=0, multi_processor_count=132)
H100.shared_memory_per_multiprocessor, H100.shared_memory_per_block_optin = 228 << 10, 227 << 10
modules = {}


def mocked_module(spec):
    module = modules[spec.name] = MagicMock()
    module.workspace_size.return_value = 16, 16
    module.plan_with_staged_workspace_bytes.return_value = [], 16
    return module


def pose_as_h100():
    flashinfer.jit.core.JitSpec.build_and_load = mocked_module
    real = flashinfer.utils.get_compute_capability
    for name, module in list(sys.modules.items()):
        if name.startswith("flashinfer"):
            vars(module).update({key: lambda _: (9, 0) for key, value in vars(module).items() if value is real})
    torch.version.cuda = "13.0"
    torch.cuda.get_device_properties = lambda *_: H100
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.device = lambda _: contextlib.nullcontext()
    torch.cuda.current_stream, torch.cuda.Event = MagicMock(), MagicMock()
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.empty = functools.partial(lambda empty, *args, pin_memory=False, **kw: empty(*args, **kw), torch.empty)


def launches(spec):
    """Run the cases that `spec` accepts, and count the calls that they make into compiled modules."""
    op, before = CATALOG.op(spec.op), sum(len(module.method_calls) for module in modules.values())
    for name in cases_of(op).tests:
        if not call_reasons(spec, Call.of(op, op.bind((), cases_of(op).make(name, "meta")[0]))):
            call = cases_of(op).make(name, "cpu")[0]
            resolve(spec.prepare)(**call)
            prepared = set(modules)
            CATALOG.launcher(spec)(**call)
            assert set(modules) == prepared, f"{spec.op} {spec.label} {name} would build {set(modules) - prepared}"
    return sum(len(module.method_calls) for module in modules.values()) - before


if __name__ == "__main__":
    pose_as_h100()
    # Loading trtllm-gen downloads its kernels, so tests/paged/test_flashinfer.py replaces that module's getter.
    specs = [spec for spec in list_kernels(backend="cuda") if not spec.name.startswith("trtllm")]
    for spec in specs:
        assert not any(map(unmet, spec.requires)), spec.requires
        assert launches(spec), f"{spec.op} {spec.label} never reached FlashInfer"
    print(f"{len(specs)} adapters ran on FlashInfer {flashinfer.__version__}")
