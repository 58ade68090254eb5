"""For `python -m benchmarks.serving --preload`, where vLLM lacks FlashInfer, DeepGEMM, the CuTe DSL and MoE kernels.

Each such kernel gives way to one that vLLM has in Triton, or to PyTorch. None of them is ours to compare, except that
vLLM's own Gated DeltaNet runs on its Triton kernels.
"""

import importlib
import os

import torch

from benchmarks.serving.drivers import vllm as driver
from tests.engines import first_configs
from tests.engines.vllm import experts

os.environ |= {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}
if not hasattr(torch.accelerator, "empty_host_cache"):  # PyTorch 2.11
    torch.accelerator.empty_host_cache = lambda: None
NO_WARM_UP = dict.fromkeys(("enable_flashinfer_autotune", "enable_cutedsl_warmup", "enable_jit_warmup"), False)


def _module(name):
    return importlib.import_module(f"vllm.{name}")


def _gated_delta_net():
    layer = _module("model_executor.layers.mamba.gdn.qwen_gdn_linear_attn")
    layer._resolve_gdn_prefill_backend = lambda config: ("auto", "triton")
    _module("model_executor.warmup.kernel_warmup").qwen_triton_warmup = lambda *args: None
    experts.replace_fused()


def _indexer():
    """vLLM builds none without DeepGEMM. A call of DeepGEMM would still fail."""
    _module("model_executor.layers.sparse_attn_indexer").has_deep_gemm = lambda: True


_BY_SHAPE = {"gpt-oss": experts.install, "qwen3-next": _gated_delta_net, "deepseek-v3.2": _indexer}


def _adapt_and_settle(launch, settings_of=driver.settings_of):
    """vLLM is imported only now, since it reads some of the driver's variables as it is imported."""
    _module("model_executor.models.registry")._run_in_subprocess = lambda function: function()
    in_pytorch = _module("v1.sample.ops.topk_topp_sampler").apply_top_k_top_p_pytorch
    _module("v1.sample.ops.topk_topp_triton").apply_top_k_top_p_triton = in_pytorch
    _BY_SHAPE.get(launch.setup.model.shape, lambda: None)()
    return settings_of(launch) | {"kernel_config": NO_WARM_UP}


driver.settings_of = _adapt_and_settle
first_configs.install()
