"""Importing this makes SGLang take its CUDA branches on CPU tensors."""

import importlib
import sys

import torch
import torch.distributed as dist

from tests.engines.mock_cuda import Idle, returns

cuda = torch.cuda
cuda.is_available = cuda.is_bf16_supported = returns(True)
cuda.manual_seed = cuda.manual_seed_all = cuda.init = cuda._lazy_init = returns(None)
cuda.device_count, cuda.current_blas_handle, cuda.device = returns(2), returns(0), Idle
torch.get_device_module = returns(cuda)
torch.version.cuda = "13.0"
cuda.Stream.wait_stream, cuda.StreamContext, cuda.Stream.cuda_stream = returns(None), Idle, property(id)
init_process_group, new_group = dist.init_process_group, dist.new_group


def on_gloo(options):
    return {key: options[key] for key in options.keys() - {"pg_options", "device_id"}} | {"backend": "gloo"}


dist.init_process_group = lambda backend=None, **options: init_process_group(**on_gloo(options))
dist.new_group = lambda ranks=None, **options: new_group(ranks, **on_gloo(options))


def real_device(tensor):
    with torch._C.DisableTorchFunction():
        return torch._C.TensorBase.device.__get__(tensor)


def poses(tensor, package="sglang."):
    """Only SGLang's own code sees CUDA tensors."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith(package) and real_device(tensor).type == "cpu"


def shown_device(tensor):
    """The scheduler keeps integers on the host too, and asserts that they are there."""
    return GPU if poses(tensor, "sglang." if tensor.is_floating_point() else "sglang.kernels.") else real_device(tensor)


GPU = torch.device("cuda", 0)
torch.Tensor.is_cuda = property(lambda t: poses(t))
torch.Tensor.device = property(shown_device)
torch.Tensor.record_stream = returns(None)

importlib.import_module("tests.engines.sglang.without_libraries")
# Each test is a fork of this process, so these are paid for once.
for module in ("entrypoints.engine", "models.registry", "speculative.standalone_worker_v2"):
    importlib.import_module(f"sglang.srt.{module}")
