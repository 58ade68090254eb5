"""Importing this runs vLLM's CUDA platform, GPU worker and GPU model runner on CPU tensors."""

import importlib
import os
import sys
import types

import torch
from triton.backends import backends

from tests.engines.mock_cuda import CARD, returns

os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}
backends["nvidia"].driver.is_active = staticmethod(returns(True))
torch.Event, torch.Stream, torch.accelerator.device_count = torch.cuda.Event, torch.cuda.Stream, returns(1)
sys.modules["vllm.vllm_flash_attn._vllm_fa3_C"] = types.ModuleType("absent")  # imported whatever the backend


def _pose_as_cuda():
    from vllm import platforms

    platforms.builtin_platform_plugins.clear()
    platforms.builtin_platform_plugins["cuda"] = returns("vllm.platforms.cuda.CudaPlatform")

    from vllm.platforms.cuda import CudaPlatform
    from vllm.platforms.interface import DeviceCapability

    answers = {
        "get_device_capability": DeviceCapability(CARD.major, CARD.minor),
        "get_device_name": CARD.name,
        "device_count": 1,
        "get_device_total_memory": CARD.total_memory,
        "num_compute_units": CARD.multi_processor_count,
        "get_current_memory_usage": 0,
        "is_pin_memory_available": False,
        "is_integrated_gpu": False,
        "is_arch_support_pdl": False,
        "set_device": None,
    }
    for name, answer in answers.items():
        setattr(CudaPlatform, name, classmethod(returns(answer)))
    CudaPlatform.dist_backend, CudaPlatform.dispatch_key = "gloo", "CPU"
    CudaPlatform.get_accelerator_view_from_cpu_tensor = classmethod(lambda cls, tensor: tensor)
    CudaPlatform.get_default_ir_op_priority = classmethod(
        lambda cls, config: sys.modules["vllm.config.kernel"].IrOpPriorityConfig.with_default(["native"])
    )

    from vllm.v1.worker.gpu import buffer_utils

    buffer_utils.is_uva_available = returns(True)


_pose_as_cuda()
_native = torch.library.Library("_C", "IMPL")
_native.impl("weak_ref_tensor", lambda tensor: tensor.detach(), "CPU")

# What every start imports, so that the forks of this process need not.
for _module in ("entrypoints.llm", "model_executor.models.llama", "v1.worker.gpu_worker", "v1.worker.gpu.model_runner"):
    importlib.import_module(f"vllm.{_module}")
