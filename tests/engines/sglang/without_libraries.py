"""Importing this keeps SGLang off its compiled libraries, and off what it would build with nvcc or the CuTe DSL.

Each such kernel gives way to one that SGLang has in Triton or PyTorch. None of them is attention.
"""

import importlib.machinery
import os
import sys
import unittest.mock
from pathlib import Path

import torch

from tests.engines import first_configs

os.environ |= {
    "TORCHDYNAMO_DISABLE": "1",
    "SGLANG_FORCE_FUSED_OP_BACKEND": "torch",
    "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
    "SGLANG_IS_FLASHINFER_AVAILABLE": "false",
    "SGLANG_ENABLE_JIT_DEEPGEMM": "0",
}
MODELS = """baichuan bert deepseek_v2 gemma2 gemma3_causal gemma3_mm gemma4_causal gpt_oss kimi_linear lfm2 llama
llama4 llama_eagle nemotron_h qwen3_5_text qwen3_next whisper"""


def replace_everywhere(original, substitute):
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang"):
            for attribute, value in list(getattr(module, "__dict__", {}).items()):
                if value is original:
                    setattr(module, attribute, substitute)


def _few_models():
    """Importing all of them takes long."""
    import sglang

    models = (Path(sglang.__file__).parent / "srt/models").glob("*.py")
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join({path.stem for path in models} - set(MODELS.split()))


def _no_builds():
    from sglang.kernels.jit.utils.compile.loader import load_jit

    def not_built(kernel, *args, **kwargs):
        raise RuntimeError(f"{kernel} is not built here")

    replace_everywhere(load_jit, not_built)
    from sglang.kernels.ops.sampling import argmax_jit
    from sglang.srt.layers.dual_gemm import DualGemm

    DualGemm._select_mode = lambda *args: None
    argmax_jit.can_argmax = lambda logits: False


def _weak_reference(tensor):
    """The same memory, which the graph's pool may use again. On the mocked device there is no such pool."""
    if not tensor.is_cuda:
        return tensor
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _prefill_graphs():
    from sglang.srt.model_executor.runner_backend_utils import weak_ref_tensor
    from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import breakable_cuda_graph

    def is_capturing(stream):
        with torch.cuda.stream(stream):
            return torch.cuda.is_current_stream_capturing()

    weak_ref_tensor.weak_ref_tensor = _weak_reference
    breakable_cuda_graph._is_stream_capturing = is_capturing


def _draft_trees():
    from sglang.kernels.ops.speculative import reconstruct_tree, spec_tree, tree

    def verify(**tensors):
        spec_tree.verify_tree_greedy_triton(**{name.replace("retrive", "retrieve"): x for name, x in tensors.items()})

    spec_tree.sgl_build_tree_kernel_efficient = spec_tree.sgl_build_tree_kernel_triton
    tree.verify_tree_greedy = verify
    reconstruct_tree.reconstruct_indices_from_tree_mask = reconstruct_tree.reconstruct_indices_from_tree_mask_triton


def _merges():
    from sglang.srt.layers.attention import merge_state

    merge_state.merge_state_v2 = merge_state.merge_state_triton


def _experts():
    """SGLang's form in PyTorch counts each expert's tokens on the host, which no graph can. This runs them all."""
    from sglang.srt.layers.moe import fused_moe_native as native

    def linear(layer, name, x):
        product, bias = x @ getattr(layer, name).mT, getattr(layer, f"{name}_bias", None)
        return product if bias is None else (product + bias[:, None]).to(x.dtype)

    def every_expert(layer, x, routing, config):
        if config.activation != "silu" or config.apply_router_weight_on_input:
            raise NotImplementedError
        both = linear(layer, "w13_weight", x)
        if config.gemm1_alpha is None:
            gate, up = both.chunk(2, -1)
            inner = torch.nn.functional.silu(gate) * up
        else:
            inner = native.swiglu_gpt_oss_sigmoid_alpha(both, config.gemm1_alpha, config.gemm1_clamp_limit)
        chosen = routing.topk_ids == torch.arange(len(both), device=x.device)[:, None, None]
        return (linear(layer, "w2_weight", inner) * (chosen * routing.topk_weights).sum(-1, True)).sum(0).to(x.dtype)

    native.moe_forward_native = every_expert


def _deepseek():
    """SGLang has kernels for DeepSeek's own dims, which a tiny model does not reach."""
    from sglang.kernels.ops.attention.concat_mla import concat_mla_k
    from sglang.kernels.ops.gemm.fused_a_gemm import fused_a_gemm_weight_eligible

    def concatenate(k, k_nope, k_rope):
        k[..., : k_nope.shape[-1]], k[..., k_nope.shape[-1] :] = k_nope, k_rope

    replace_everywhere(concat_mla_k, concatenate)
    replace_everywhere(fused_a_gemm_weight_eligible, lambda *args, **kwargs: False)


def stand_in_for_server():
    """The HTTP server imports these for tool calls and sound files, which no test sends."""
    import sglang.srt.entrypoints.engine  # noqa: F401  it must see that they are absent

    for name in ("xgrammar", "xgrammar.structural_tag", "soundfile"):
        sys.modules[name] = unittest.mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None))


for adapt in (
    _few_models,
    _no_builds,
    _prefill_graphs,
    _draft_trees,
    _merges,
    _experts,
    _deepseek,
    first_configs.install,
):
    adapt()
