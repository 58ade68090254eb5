"""Does in a fresh process what SGLang's scheduler does with plug-ins, then reaches its ops in each of its ways."""

import importlib
import os
import sys
from types import ModuleType

import pytest
import torch

from benchmarks.peers import sglang_loader
from kernelcat import NoKernelError, get_kernel
from tests.attention.calls import assert_levels, decode_call
from tests.support import case, ints

DECODE, TABLE = "attention.decode_attention_fwd", "attention.precompute_freqs_cis"
SPLITS = "attention.get_num_kv_splits_triton"
# Importing their modules takes a GPU driver, or AMD's aiter.
FOR_ROCM = ("attention.decode_attention_fwd_grouped_rope", "attention.unified_attention_3d_mtp_func")

assert sglang_loader.has(DECODE)
selector = importlib.import_module("sglang.kernels.selector")
shared = [op for op in selector.registry.ops() if op.startswith("attention.") and op not in FOR_ROCM]
early = sys.modules["sglang.srt.early"] = ModuleType("sglang.srt.early")
early.decode = selector.get_kernel(DECODE)
assert early.decode.__module__.startswith("sglang.")
their_splits = selector.get_kernel(SPLITS)

sys.modules["sglang.srt.runtime_context"].publish = lambda: None  # for the hook; old_sglang.py runs the real one
importlib.import_module("sglang.srt.plugins").load_plugins()

assert [op for op in shared if selector.get_kernel(op) is not get_kernel(op)] == [TABLE]
table, arguments = selector.get_kernel(TABLE), case("precompute_freqs_cis")
assert table.__wrapped__ is get_kernel(TABLE)
assert table(**arguments) is table(**arguments)
assert early.decode is get_kernel(DECODE)
module = importlib.import_module("sglang.kernels.ops.attention.decode_attention")
torch.compiler.disable(module.decode_attention_fwd)(*(call := decode_call([1, 3, 5, 7], [2, 2])).values())
assert_levels(call["o"], [2, 6])

shares, requests = ints([0, 0]), ints([0, 0])
selector.get_kernel("attention.dsa_cp_interleave_q_seqs_kernel")[(1,)](ints([3, 5]), shares, requests, 2, 2, 0)
assert (shares.tolist(), requests.tolist()) == ([2, 2], [0, 1])

# What is not in the registry stays SGLang's.
extend = importlib.import_module("sglang.kernels.ops.attention.extend_attention")
assert extend.extend_attention_fwd_unified.__module__ == extend.__name__

# The processes of a deterministic server inherit this. A CPU has only the reference, which is then refused.
os.environ["SGLANG_ENABLE_DETERMINISTIC_INFERENCE"] = "1"
assert importlib.import_module("kernelcat_sglang").route("get_num_kv_splits_triton") == []
assert selector.get_kernel(SPLITS) is their_splits
with pytest.raises(NoKernelError, match="not batch-invariant"):
    module.decode_attention_fwd(**case("decode_attention_fwd", device="cpu"))
print(len(shared), "ops routed")
