"""Importing this makes SGLang take its CUDA branches on CPU tensors."""

import importlib
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.engines.mock_cuda import Idle, returns

os.environ |= {
    "TORCHDYNAMO_DISABLE": "1",
    "SGLANG_FORCE_FUSED_OP_BACKEND": "torch",
    "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
    "SGLANG_IS_FLASHINFER_AVAILABLE": "false",
    "SGLANG_ENABLE_JIT_DEEPGEMM": "0",
}
cuda = torch.cuda
cuda.is_available = cuda.is_bf16_supported = returns(True)
cuda.manual_seed = cuda.manual_seed_all = cuda.init = cuda._lazy_init = returns(None)
cuda.device_count, cuda.current_blas_handle, cuda.device = returns(1), returns(0), Idle
torch.get_device_module = returns(cuda)
torch.version.cuda = "13.0"
init_process_group, new_group = dist.init_process_group, dist.new_group


def on_gloo(options):
    return {key: options[key] for key in options.keys() - {"pg_options", "device_id"}} | {"backend": "gloo"}


dist.init_process_group = lambda backend=None, **options: init_process_group(**on_gloo(options))
dist.new_group = lambda ranks=None, **options: new_group(ranks, **on_gloo(options))


def real_device(tensor):
    with torch._C.DisableTorchFunction():
        return torch._C.TensorBase.device.__get__(tensor)


def poses(tensor):
    """Only SGLang's own code sees CUDA tensors."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith("sglang.") and real_device(tensor).type == "cpu"


GPU = torch.device("cuda", 0)
torch.Tensor.is_cuda = property(lambda t: poses(t))
torch.Tensor.device = property(lambda t: GPU if poses(t) and t.is_floating_point() else real_device(t))


def _without_nvcc():
    """Keep SGLang off what it would build with nvcc or the CuTe DSL. None of it is attention."""
    import sglang

    kept = ("llama",)
    models = (Path(sglang.__file__).parent / "srt/models").glob("*.py")
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(path.stem for path in models if path.stem not in kept)
    from sglang.kernels.jit.utils.compile.loader import load_jit

    def not_built(kernel, *args, **kwargs):
        raise RuntimeError(f"{kernel} is not built on the mocked device")

    for name, module in list(sys.modules.items()):
        if name.startswith("sglang") and getattr(module, "__dict__", {}).get("load_jit") is load_jit:
            module.load_jit = not_built
    from sglang.srt.layers.dual_gemm import DualGemm

    DualGemm._select_mode = returns(None)


_without_nvcc()

# What every start imports, so that the forks of this process need not.
for _module in ("managers.scheduler", "model_executor.model_runner", "models.llama"):
    importlib.import_module(f"sglang.srt.{_module}")
