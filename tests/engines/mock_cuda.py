"""Importing this makes the CPU pose as an H100: CUDA tensors are made on the CPU, and streams and events do nothing.

Triton kernels run in the interpreter, and kernelcat's ops on their references. Graphs are those of mock_graphs.py.
"""

import types

import torch
import torch._dynamo  # these look at the device as they are imported
import torch._inductor.compile_fx
import torchvision  # noqa: F401
import triton.language as tl
from torch.overrides import TorchFunctionMode
from triton.language.extra import cuda as tl_cuda
from triton.runtime import interpreter

from tests.engines import mock_graphs

CARD = types.SimpleNamespace(
    name="Mocked NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    total_memory=80 << 30,
    gcnArchName="",
    uuid="0",
    L2_cache_size=50 << 20,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
    warp_size=32,
    is_integrated=False,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
)


def returns(value):
    return lambda *args, **kwargs: value


class Idle:
    """A stream, event, pool or context."""

    device, device_index, cuda_stream = torch.device("cpu"), 0, 0
    __init__ = __exit__ = returns(None)
    query, elapsed_time = returns(True), returns(1.0)

    def __enter__(self):
        return self

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return returns(None)


ANSWERS = {
    "set_stream synchronize empty_cache empty_host_cache set_device_index set_device reset_peak_memory_stats": None,
    "memory_reserved memory_allocated max_memory_allocated current_device_index current_device": 0,
    "current_stream default_stream stream": Idle(),
    "get_memory_info mem_get_info": (70 << 30, CARD.total_memory),
    "memory_stats": {},
    "get_device_properties": CARD,
    "get_device_capability": (CARD.major, CARD.minor),
    "get_device_name": CARD.name,
    "graph_pool_handle": (0, 1),
}
for names, answer in ANSWERS.items():
    for name in names.split():
        setattr(torch.cuda, name, returns(answer))
        setattr(torch.accelerator, name, returns(answer))
for name in ("Stream", "Event", "MemPool", "use_mem_pool"):
    setattr(torch.cuda, name, type(name, (Idle,), {}))
torch.cuda.CUDAGraph, torch.cuda.graph = mock_graphs.Graph, mock_graphs.capture
torch.cuda.is_current_stream_capturing = mock_graphs.is_capturing
torch._C._cuda_getAllocatorBackend = returns("native")


def on_cpu(x):
    return torch.device("cpu") if isinstance(x, (str, torch.device)) and str(x).startswith("cuda") else x


class OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name in ("cuda", "pin_memory", "record_stream"):
            return args[0]
        kwargs = {key: on_cpu(value) for key, value in (kwargs or {}).items() if key != "pin_memory"}
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = "cpu"
        return function(*(map(on_cpu, args) if name == "to" else args), **kwargs)


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return torch._C.Generator("cpu")


def patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
    """Triton 3.6's interpreter cannot index with a tensor under numpy 2.5."""
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.reshape(-1)[0]))


OnCpu().__enter__()
torch.Generator = Generator
interpreter._patch_lang_tensor = patch_tensor
tl.debug_barrier = tl_cuda.gdc_wait = tl_cuda.gdc_launch_dependents = returns(None)
