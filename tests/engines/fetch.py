"""Unpack the wheels of one file in requirements/ for the mocked device: `python -m tests.engines.fetch NAME FOLDER`.

The engines are built for CUDA, so their GPU libraries are left out, or given stubs to link against.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from fnmatch import fnmatch
from pathlib import Path

# This library stays, since it declares the ops that vLLM's modules name as they are imported.
VLLM_OPS = "vllm/_C_stable_libtorch.abi3.so"
LEFT_OUT = (
    "*.data/*",
    "sgl_kernel/*.so",
    "sglang/*.so",
    "torchvision/*.so",
    "torchvision.libs/*",
    "vllm/*.so",
    "vllm/third_party/deep_gemm/*",
    "vllm/vllm-rs",
)
# What that library takes from the driver, and from a CUDA build of PyTorch.
STUBS = {
    "nvidia/cu13/lib/libcuda.so.1": ("cuGetProcAddress_v2", "cuPointerGetAttribute", "cuTensorMapEncodeTiled"),
    "torch_stubs/libtorch_cuda.so": (
        "aoti_torch_get_current_cuda_stream",
        "torch_c10_cuda_check_msg",
        "torch_c10_cuda_free_error_msg",
    ),
}
NO_DEVICE = 100  # cudaErrorNoDevice
# vLLM only names xgrammar's classes in annotations, unless a request has a grammar.
XGRAMMAR = """def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (), {})
"""


def unpack(requirements, site):
    # SGLang has wheels for some Pythons only, and none of its compiled files is used, so one fixed wheel serves all.
    pins = [line for line in requirements.read_text().splitlines() if not line.startswith("#")]
    foreign = [pin for pin in pins if pin.startswith("sglang==")]
    native = [pin for pin in pins if pin not in foreign]
    with tempfile.TemporaryDirectory() as wheels:
        download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:", "-d", wheels]
        subprocess.run([*download, *native], check=True)
        if foreign:
            subprocess.run(
                [*download, "--python-version=3.12", "--platform=manylinux_2_34_x86_64", *foreign], check=True
            )
        for wheel in Path(wheels).iterdir():
            with zipfile.ZipFile(wheel) as archive:
                for name in archive.namelist():
                    if name == VLLM_OPS or not any(fnmatch(name, pattern) for pattern in LEFT_OUT):
                        archive.extract(name, site)


def adapt_common(site):
    (site / "torchvision/_meta_registrations.py").write_text("")  # it describes the ops of a library that is left out


def adapt_vllm(site):
    (site / "xgrammar.py").write_text(XGRAMMAR)
    for library, functions in STUBS.items():
        (site / library).parent.mkdir(exist_ok=True)
        source = "".join(f"int {name}() {{ return {NO_DEVICE}; }}\n" for name in functions)
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", site / library]
        subprocess.run(command, input=source, text=True, check=True)


def adapt_sglang(site):
    package = site / "sgl_kernel/__init__.py"
    package.write_text(
        re.sub(r"_(load_architecture_specific_ops|preload_cuda_library)\(\)", "None", package.read_text())
    )


def fetch(name, site):
    shutil.rmtree(site, ignore_errors=True)
    unpack(Path(__file__).parent / f"requirements/{name}.txt", site)
    {"common": adapt_common, "vllm": adapt_vllm, "sglang": adapt_sglang}[name](site)
    (site / ".ready").touch()


if __name__ == "__main__":
    fetch(sys.argv[1], Path(sys.argv[2]))
