"""Importing this runs vLLM's CUDA platform, GPU worker and GPU model runner on CPU tensors."""

import importlib
import itertools
import os
import sys
import types

import torch
from triton.backends import backends

from tests.engines.mock_cuda import CARD, returns

RANKS = 2

os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}
backends["nvidia"].driver.is_active = staticmethod(returns(True))
torch.Event, torch.Stream, torch.accelerator.device_count = torch.cuda.Event, torch.cuda.Stream, returns(RANKS)
torch._C._cuda_clearCublasWorkspaces = returns(None)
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
        "device_count": RANKS,
        "get_device_communicator_cls": "vllm.distributed.device_communicators.base_device_communicator"
        ".DeviceCommunicatorBase",
        "use_custom_op_collectives": False,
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


def _merge(output, output_lse, prefix, prefix_lse, suffix, suffix_lse, tokens_with_context=None, output_scale=None):
    from vllm.v1.attention.ops.merge_attn_states import _merge_attn_states_torch as merge

    merge(output, prefix, prefix_lse, suffix, suffix_lse, output_lse, tokens_with_context, output_scale)


def _gather(cache, rows, block_table, cu_seq_lens, batch_size, starts):
    """Each request's run of a latent cache, from its entry of `starts` on, packed into `rows`."""
    for request, (first, stop) in enumerate(itertools.pairwise(cu_seq_lens.tolist())):
        places = starts[request] + torch.arange(stop - first)
        rows[first:stop] = cache[block_table[request, places // cache.shape[1]], places % cache.shape[1]]


def _gather_and_dequantise(cache, rows, block_table, cu_seq_lens, requests, tokens, cache_dtype, scale, starts):
    values = cache.view(torch.float8_e4m3fn).float() * scale if cache_dtype.startswith("fp8") else cache
    _gather(values, rows, block_table, cu_seq_lens, len(block_table), starts)


_pose_as_cuda()
_native = torch.library.Library("_C", "IMPL")
_native.impl("weak_ref_tensor", lambda tensor: tensor.detach(), "CPU")
_native.impl("merge_attn_states", _merge, "CPU")
_cache_ops = torch.library.Library("_C_cache_ops", "IMPL")
_cache_ops.impl("gather_and_maybe_dequant_cache", _gather_and_dequantise, "CPU")
_cache_ops.impl("cp_gather_cache", _gather, "CPU")

# What every start imports, so that the forks of this process need not.
for _module in ("entrypoints.llm", "model_executor.models.llama", "v1.worker.gpu_worker", "v1.worker.gpu.model_runner"):
    importlib.import_module(f"vllm.{_module}")

# Spares each start a subprocess that inspects the model, and a large kernel that greedy sampling never runs.
sys.modules["vllm.model_executor.models.registry"]._run_in_subprocess = lambda function: function()
_sampling = {name: importlib.import_module(f"vllm.v1.sample.ops.topk_topp_{name}") for name in ("sampler", "triton")}
_sampling["triton"].apply_top_k_top_p_triton = _sampling["sampler"].apply_top_k_top_p_pytorch
