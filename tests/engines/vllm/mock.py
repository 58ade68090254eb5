"""Importing this runs vLLM's CUDA platform, GPU worker and GPU model runner on CPU tensors."""

import importlib
import itertools
import os
import sys
import types

import torch
from triton.backends import backends

from tests.engines.mock_cuda import CARD, returns
from tests.engines.mock_graphs import _as_one_step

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

    from vllm.distributed.device_communicators import base_device_communicator, cuda_communicator

    class OverGloo(base_device_communicator.DeviceCommunicatorBase):
        ca_comm = fi_pcie_ipc_ar_comm = None

    for name in ("all_gather", "all_reduce", "reduce_scatter"):  # a replay must wait for each
        setattr(OverGloo, name, _as_one_step(getattr(OverGloo, name)))

    cuda_communicator.CudaCommunicator = OverGloo


def _merge(output, output_lse, prefix, prefix_lse, suffix, suffix_lse, tokens_with_context=None, output_scale=None):
    from vllm.v1.attention.ops.merge_attn_states import _merge_attn_states_torch as merge

    merge(output, prefix, prefix_lse, suffix, suffix_lse, output_lse, tokens_with_context, output_scale)


def _weigh_by_lse(out, lses, rank, context, is_lse_base_on_e):
    """A rank's share of the merged output, and the merged LSE. vLLM's kernel is too slow in the interpreter."""
    lse = lses.logsumexp(0)
    return (out * (lses[rank] - lse).exp().nan_to_num()[..., None]).to(out.dtype), lse


def _embed_shard(out, tokens, weight, first, stop, *added_vocabulary):
    out[:] = weight[(tokens - first).clamp(0, stop - first - 1)] * ((first <= tokens) & (tokens < stop))[:, None]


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
_native.impl("vocab_parallel_embedding", _embed_shard, "CPU")
_cache_ops = torch.library.Library("_C_cache_ops", "IMPL")
_cache_ops.impl("gather_and_maybe_dequant_cache", _gather_and_dequantise, "CPU")
_cache_ops.impl("cp_gather_cache", _gather, "CPU")

vllm = sys.modules["vllm"]
# What most starts import, so that the forks of this process need not.
_COMMON = """entrypoints.llm entrypoints.common.cli_args v1.engine.core v1.worker.gpu_worker v1.worker.gpu.model_runner
model_executor.models.transformers.causal model_executor.models.deepseek_v2 model_executor.warmup.kernel_warmup
v1.attention.ops.dcp v1.sample.ops.topk_topp_triton"""
for _module in _COMMON.split():
    importlib.import_module(f"vllm.{_module}")

vllm.v1.attention.ops.dcp.correct_attn_out = _weigh_by_lse
# Spares each start a subprocess that inspects the model, and the sampling kernels that greedy requests never run.
vllm.model_executor.models.registry._run_in_subprocess = lambda function: function()
vllm.v1.worker.gpu.model_runner.GPUModelRunner._dummy_sampler_run = returns(None)
_sampling = vllm.v1.sample.ops
_sampling.topk_topp_triton.apply_top_k_top_p_triton = _sampling.topk_topp_sampler.apply_top_k_top_p_pytorch
# This compiles vLLM's own Gated DeltaNet kernels, which the interpreter cannot run.
vllm.model_executor.warmup.kernel_warmup.qwen_triton_warmup = returns(None)
