"""SGLang 0.5.20's own model runner on the mocked device: `python -m tests.release.old_sglang SHAPE [FLAG ...]`.

Prints, as JSON, how far its logits are from those of transformers, and the specs that served kernelcat's calls.
"""

import functools
import importlib.abc
import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import torch
import transformers

import kernelcat
from benchmarks.serving.judgement import distance
from benchmarks.serving.models import Model
from benchmarks.serving.weights import write_model

PROMPTS, NEXT = [list(range(3, 22)), [40, 41, 42]], [7, 9]


class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for packages that this version imports, and a model runner does not call."""

    PACKAGES = ("xgrammar", "IPython", "cuda", "deep_gemm", "flashinfer", "sgl_kernel")

    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in self.PACKAGES else None

    def exec_module(self, module):
        module.StructuralTag, module.is_arch_support_pdl = dict, lambda: True  # all that is really used
        module.__getattr__ = functools.partial(getattr, MagicMock())


def import_without_libraries():
    """As tests/engines/sglang/without_libraries.py does for a later version."""
    os.environ |= {
        "TORCHDYNAMO_DISABLE": "1",
        "SGLANG_FORCE_FUSED_OP_BACKEND": "torch",
        "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
        "SGLANG_IS_FLASHINFER_AVAILABLE": "false",
        "SGLANG_ENABLE_JIT_DEEPGEMM": "0",
    }
    models = Path(importlib.util.find_spec("sglang").origin).with_name("srt").glob("models/*.py")
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join({path.stem for path in models} - {"llama", "deepseek_v2"})
    sys.modules["orjson"] = importlib.import_module("meteorjson")  # the later version's, with the same functions
    sys.meta_path.insert(0, Absent())
    sys.modules["tests.engines.sglang.without_libraries"] = ModuleType("without_libraries")
    importlib.import_module("tests.engines.sglang.mock")


def start(folder, flags):
    from sglang.benchmark import one_batch
    from sglang.srt import runtime_context
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import PortArgs, prepare_server_args

    kernelcat.get_kernel = functools.partial(kernelcat.get_kernel, backend="triton")  # the real kernels, interpreted
    load_plugins()
    # A file, since torch's TCP rendezvous listens on every interface. With it, --nccl-port is never opened.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/rendezvous"
    fixed = """--attention-backend triton --host 127.0.0.1 --nccl-port 29500 --skip-tokenizer-init
        --context-length 64 --max-total-tokens 256 --max-running-requests 4 --mem-fraction-static 0.9
        --sampling-backend pytorch --grammar-backend none
        --cuda-graph-backend-decode disabled --cuda-graph-backend-prefill disabled"""
    settings = prepare_server_args(["--model-path", str(folder), *fixed.split(), *flags])
    runtime_context.publish(settings, role="scheduler")
    one_batch.get_tokenizer = lambda *args, **kwargs: None
    runner, _ = one_batch.load_model(settings, PortArgs.init_new(settings), 0, 0)
    runner.torch_runner.sample = lambda output, batch: None
    return runner, one_batch.prepare_synthetic_inputs_for_latency_test(len(PROMPTS), 0, PROMPTS)


@torch.no_grad()
def main(shape, *flags):
    folder = write_model(Model(shape), Path("model").absolute(), tiny=True)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation="eager")
    texts = [[*prompt, token] for prompt, token in zip(PROMPTS, NEXT, strict=True)]
    expected = torch.cat([oracle(torch.tensor([text])).logits[0, -2:] for text in texts])

    import_without_libraries()
    runner, requests = start(folder, flags)
    with kernelcat.trace() as calls:
        _, prefilled, batch = runner.extend(requests)
        logits = torch.stack([prefilled.clone(), runner.decode(torch.tensor(NEXT), batch)[1]], 1).flatten(0, 1)
    served = {spec.op.removeprefix("attention."): spec.name for spec, _, _ in calls.served}
    print(json.dumps({"error": distance(logits.float(), expected).worst_row, "served": served}))


if __name__ == "__main__":
    main(*sys.argv[1:])
