"""`kernelcat doctor`, on a sound machine and on broken ones."""

import pytest
import torch

from kernelcat import KernelBackend, get_kernel
from kernelcat.compat import patches
from kernelcat.inventory import doctor
from kernelcat.inventory.cli.commands import doctor as command
from tests.support import DEVICE, case


def test_a_sound_machine_has_working_backends(kernelcat, monkeypatch):
    monkeypatch.setenv("KERNELCAT_CHECK", "0")
    run = kernelcat("doctor")
    assert "triton works - merge_state_triton (portable), context_attention_fwd" in run.prose
    assert "reference works" in run.prose
    assert f"torch {torch.__version__}" in run.prose
    assert "KERNELCAT_CHECK 0" in run.prose
    assert "launch-interception, older-cards, interpreter-floats" in run.prose
    assert "torch dynamo-views" in run.prose
    assert "untested" not in run.prose
    assert (torch.cuda.get_device_name() if DEVICE == "cuda" else "no GPU is visible") in run.prose
    assert run.status == ("Faults found: 0." not in run.prose)


def test_a_backend_that_ends_its_process_is_broken_and_gets_a_remedy(kernelcat, monkeypatch, tmp_path):
    (tmp_path / "triton.py").write_text("import os\nos.write(2, b'error: libcuda.so cannot be found')\nos._exit(9)")
    monkeypatch.syspath_prepend(tmp_path)
    run = kernelcat("doctor")
    assert "triton BROKEN - the process died (exit status 9): error: libcuda.so cannot be found" in run.prose
    assert "to mend: install NVIDIA's driver library" in run.prose
    assert run.status == 1


def test_an_untested_triton_is_pointed_out(monkeypatch):
    monkeypatch.setattr(patches, "TESTED_TRITON", "<3")
    assert "Triton's own, slower path" in dict(command._patches())["launches"]


def test_a_wrong_answer_is_a_fault(monkeypatch):
    monkeypatch.setattr(doctor.verify, "expected_results", lambda *_: {"nothing": 0})
    assert doctor.examine(KernelBackend.REFERENCE, "cpu").state == "BROKEN"


def test_a_driver_without_a_usable_gpu_is_pointed_out(monkeypatch, tmp_path):
    (driver := tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.86.15  Thu")
    monkeypatch.setattr(command, "_DRIVER", driver)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert ("NVIDIA driver", "570.86.15") in command._versions()
    assert "install a CUDA build" in next(command._advice(has_gpu=False))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variable", "value", "remedy"),
    [("CC", "/absent/gcc", "C compiler"), ("TRITON_CACHE_DIR", "/dev/null/x", "writable")],
)
def test_what_triton_needs_is_missed_even_with_its_kernels_cached(monkeypatch, variable, value, remedy):
    monkeypatch.setenv(variable, value)
    finding = doctor.examine(KernelBackend.TRITON, "cuda:0")
    assert finding.state == "BROKEN"
    assert remedy in finding.remedies()[0], finding


@pytest.mark.gpu
def test_flashinfer_works_where_the_selector_can_use_it(kernelcat, monkeypatch):
    if not (kernel := get_kernel("attention.merge_state_triton", "cuda")).can_use(**case("merge_state_triton")):
        pytest.skip(kernel.explain(**case("merge_state_triton")))

    def examine(backend, device, plain=doctor.examine):
        return doctor.Finding("absent", ["not tried"]) if backend is KernelBackend.TRITON else plain(backend, device)

    monkeypatch.setattr(doctor, "examine", examine)
    run = kernelcat("doctor")
    assert "cuda works - merge_state_triton (flashinfer) matched float64" in run.prose, run.out
    assert run.status == 0, run.out
