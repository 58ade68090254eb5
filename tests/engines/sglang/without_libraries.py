"""Importing this keeps SGLang off its compiled libraries, and off what it would build with nvcc or the CuTe DSL.

Each such kernel gives way to one that SGLang has in Triton or PyTorch. None of them is attention.
"""

import importlib.machinery
import os
import sys
import unittest.mock
from pathlib import Path

import torch
from triton.runtime.autotuner import Autotuner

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


def stand_in_for_server():
    """The HTTP server imports these for tool calls and sound files, which no test sends."""
    import sglang.srt.entrypoints.engine  # noqa: F401  it must see that they are absent

    for name in ("xgrammar", "xgrammar.structural_tag", "soundfile"):
        sys.modules[name] = unittest.mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None))


def _no_tuning():
    Autotuner.run = lambda self, *args, **kwargs: self.fn.run(*args, **kwargs, **self.configs[0].all_kwargs())


for adapt in (_few_models, _no_builds, _prefill_graphs, _draft_trees, _merges, _no_tuning):
    adapt()
