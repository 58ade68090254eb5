"""`kernelcat doctor`: the devices, the versions, which backends work, and how to mend those that do not."""

from __future__ import annotations

import importlib.metadata
import itertools
import os
import platform
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
import typer

from kernelcat import __version__
from kernelcat.compat import patches
from kernelcat.inventory.cli.terminal import Row, bullets, print_table, say
from kernelcat.inventory.doctor import Finding, examine
from kernelcat.ops.common.catalog import CATALOG, describe
from kernelcat.registry import settings
from kernelcat.registry.spec import KernelBackend
from kernelcat.registry.targets import unmet
from kernelcat.serving.progress import progress

_DRIVER = Path("/proc/driver/nvidia/version")
_VARIABLES = re.compile(
    r"KERNELCAT_\w+|TRITON_(INTERPRET|CACHE_DIR|PTXAS_PATH)|FLASHINFER_DISABLE_JIT|CUDA_(VISIBLE_DEVICES|HOME)|CC"
)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _driver() -> str | None:
    found = re.search(r"\b\d{3}\.[\d.]+", _DRIVER.read_text()) if os.access(_DRIVER, os.R_OK) else None
    return found and found[0]


def _versions() -> Iterator[Row]:
    built_for = f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}"
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield "torch", f"{torch.__version__}, for {built_for if torch.version.cuda or torch.version.hip else 'the CPU'}"
    yield "kernelcat", __version__
    yield from ((name, _version(name)) for name in ("triton", "flashinfer-python", "numpy"))
    yield "NVIDIA driver", _driver() or "not found"
    yield "C compiler", shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang") or "not found"
    yield "nvcc", shutil.which("nvcc") or "not on the PATH"


def _devices(names: list[str]) -> Iterator[Row]:
    for name in names:
        device = describe(torch.device(name))
        limits = f"{device.sm_count} SMs, {device.shared_bytes} shared bytes a block"
        yield name, f"{device}, {limits}" if device.is_gpu else "no GPU is visible; calls go to the reference"


def _patches() -> Iterator[Row]:
    for library, active in itertools.groupby(patches.active(), lambda patch: patch.library):
        yield library, ", ".join(patch.name for patch in active)
    if _version("triton") != "not installed" and unmet(f"triton{patches.TESTED_TRITON}"):
        yield "launches", "take Triton's own, slower path, since this version of it is untested"


def _advice(has_gpu: bool) -> Iterator[str]:
    """For faults of the set-up, which the backends' own trials cannot show."""
    if not has_gpu and _driver():
        if not torch.version.cuda:
            yield "NVIDIA's driver is loaded, but this PyTorch is built without CUDA: install a CUDA build."
        elif "CUDA_VISIBLE_DEVICES" in os.environ:
            yield "NVIDIA's driver is loaded, but PyTorch sees no GPU: check CUDA_VISIBLE_DEVICES."
        else:
            yield f"PyTorch sees no GPU: it needs a driver for CUDA {torch.version.cuda}, and access to /dev/nvidia*."
    if has_gpu and settings.current().interpreter:
        yield "TRITON_INTERPRET is set, so Triton's kernels run on the CPU, very slowly: unset it."
    for plugin in CATALOG.plugins.outcomes():
        if plugin.failure:
            yield f"The plug-in {plugin.name} is skipped: mend or uninstall it, or leave it out of KERNELCAT_PLUGINS."
    yield from CATALOG.struck()


def doctor() -> None:
    """Show the devices and versions, try each backend, and say how to mend what does not work."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    plugins = [(p.name, p.failure or f"{len(p.specs)} specs from {p.target}") for p in CATALOG.plugins.outcomes()]
    variables = [(name, value) for name, value in sorted(os.environ.items()) if _VARIABLES.fullmatch(name)]
    facts: dict[str, list[Row]] = {"Devices": [*_devices(gpus or ["cpu"])], "Versions": [*_versions()]}
    facts |= {"Settings": [*variables], "Plug-ins": [*plugins], "Patches": [*_patches()]}
    print_table(("", ""), {title: rows for title, rows in facts.items() if rows})

    # One of each kind of card is tried.
    kinds = list({describe(torch.device(name)): name for name in reversed(gpus)}.values())[::-1] or ["cpu"]
    findings: dict[str, dict[KernelBackend, Finding]] = {name: {} for name in kinds}
    with progress(len(kinds) * len(KernelBackend)) as begin:
        for name in kinds:
            for backend in KernelBackend:
                begin(f"trying {backend} on {name}", "")
                findings[name][backend] = examine(backend, name)

    def row(backend: KernelBackend, finding: Finding) -> Row:
        return str(backend), finding.state, bullets([*finding.details, *(f"to mend: {r}" for r in finding.remedies())])

    say()
    groups = {f"Backends on {name}": [row(*item) for item in found.items()] for name, found in findings.items()}
    print_table(("backend", "state", "details"), groups)
    advice = list(_advice(bool(gpus)))
    broken = sum(finding.state == "BROKEN" for found in findings.values() for finding in found.values())
    say()
    say("\n".join([*advice, f"Faults found: {broken + len(advice)}."]))
    if broken or advice:
        raise typer.Exit(1)
