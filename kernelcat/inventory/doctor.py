"""Finding out whether a backend works, by running kernels of it in a fresh process. `kernelcat doctor` prints this."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG, describe
from kernelcat.registry.selector import Situation, machine_reasons
from kernelcat.registry.settings import Settings
from kernelcat.registry.spec import KernelBackend, KernelSpec
from kernelcat.serving.forks import last_words, root_cause
from kernelcat.verification import verify

_MERGE, _CONTEXT = "attention.merge_state_triton", "attention.context_attention_fwd"
# FlashInfer may have to build a module for each op, so it gets the smallest.
_OPS = {KernelBackend.TRITON: (_MERGE, _CONTEXT), KernelBackend.CUDA: (_MERGE,), KernelBackend.REFERENCE: (_MERGE,)}
_SECONDS = 600

_REMEDIES = {
    r"needs triton": "pip install 'triton>=3.6', or a CUDA build of PyTorch, which brings it (Linux only)",
    r"needs flashinfer": "pip install 'kernelcat[cuda]'; the Triton kernels do not need it",
    r"C compiler|No such file.*(cc|clang)'": "install a C compiler (apt install gcc), or name one in CC",
    r"Python\.h": "install Python's headers (apt install python3-dev)",
    r"libcuda|-lcuda": "install NVIDIA's driver library, or name the folder of libcuda.so.1 in TRITON_LIBCUDA_PATH",
    r"not prebuilt": "unset FLASHINFER_DISABLE_JIT, or install FlashInfer's prebuilt modules",
    r"nvcc|CUDA_HOME|ninja": "install ninja and the CUDA toolkit (CUDA_HOME), or FlashInfer's prebuilt modules",
    r"ptxas": "unset TRITON_PTXAS_PATH, or point it at the ptxas of a CUDA toolkit that knows this card",
    r"PermissionError|Read-only|NotADirectory|No space left": "name a writable folder in TRITON_CACHE_DIR",
    r"driver.*(too old|insufficient)|image is invalid": "update NVIDIA's driver",
    r"no kernel image": "install a build of PyTorch that supports this card",
    r"out of memory": "free some of the card's memory, or choose another card with CUDA_VISIBLE_DEVICES",
    r"cannot be imported": "reinstall the package that fails to import, in the version made for this PyTorch",
}


class Finding(NamedTuple):
    """The state "absent" is no fault: the backend is not installed, or is not for this device."""

    state: Literal["works", "absent", "BROKEN"]
    details: list[str]

    def remedies(self) -> list[str]:
        found = [remedy for sign, remedy in _REMEDIES.items() if any(re.search(sign, line) for line in self.details)]
        return found or ["`kernelcat verify` shows which kernels are affected"] * (self.state == "BROKEN")


def _refusals(backend: KernelBackend, device: str) -> dict[KernelSpec, list[str]]:
    """On the CPU, Triton is judged as its interpreter."""
    situation = Situation(describe(torch.device(device)), Settings(interpreter=True), backend)
    return {
        spec: machine_reasons(spec, situation) for op in _OPS[backend] for spec in CATALOG.list_kernels(op, backend)
    }


def _run(spec: KernelSpec, device: str) -> list[str]:
    cases = cases_of(CATALOG.op(spec.op))
    assert cases is not None
    try:
        outcome = verify.verify(spec, cases, next(iter(cases.tests)), device)
    except Exception as error:
        return [root_cause(error)]
    return [outcome] if isinstance(outcome, str) else outcome


def _name(spec: KernelSpec) -> str:
    return f"{spec.op.partition('.')[2]} ({spec.name})"


@contextlib.contextmanager
def _empty_cache() -> Iterator[str]:
    """A new folder inside Triton's cache, so that neither a missing compiler nor a read-only cache goes unnoticed."""
    home = os.environ.get("TRITON_HOME", "~")
    cache = Path(os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache")).expanduser()
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        yield folder


def _examine_here(backend: KernelBackend, device: str) -> Finding:
    specs = [spec for spec, reasons in _refusals(backend, device).items() if not reasons]
    if faults := [f"{_name(spec)}: {fault}" for spec in specs for fault in _run(spec, device)]:
        return Finding("BROKEN", faults)
    how = ", in the interpreter" if backend is KernelBackend.TRITON and device == "cpu" else ""
    return Finding("works", [f"{', '.join(map(_name, specs))} matched float64{how}"])


def examine(backend: KernelBackend, device: str) -> Finding:
    if all((refusals := _refusals(backend, device)).values()):
        # Where the device rules a backend out, that comes first, and installing its package would not help.
        return Finding("absent", next(iter(refusals.values()))[:1])
    if backend is KernelBackend.REFERENCE:
        return _examine_here(backend, device)
    # A broken backend may crash or hang its process, and Triton's mode cannot change once it is imported.
    environment = os.environ | {"TRITON_INTERPRET": str(int(device == "cpu")), "PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        with (
            _empty_cache() if backend is KernelBackend.TRITON and device != "cpu" else contextlib.nullcontext() as cache
        ):
            environment |= {"TRITON_CACHE_DIR": cache} if cache else {}
            command = [sys.executable, "-m", __name__, backend.value, device]
            run = subprocess.run(command, env=environment, capture_output=True, errors="replace", timeout=_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return Finding("BROKEN", [root_cause(error)])
    if run.returncode:
        return Finding("BROKEN", [f"the process {last_words(run.returncode, run.stderr)}"])
    finding = Finding(*json.loads(run.stdout.splitlines()[-1]))
    # A C compiler says what is missing only on stderr.
    complaints = [line for line in run.stderr.splitlines() if re.search(r"fatal error|cannot find -l", line)]
    return finding._replace(details=finding.details + complaints[:1]) if finding.state == "BROKEN" else finding


if __name__ == "__main__":
    print(f"\n{json.dumps(_examine_here(KernelBackend(sys.argv[1]), sys.argv[2]))}")
