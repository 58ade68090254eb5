"""`kernelcat verify` passes right kernels, and fails each kind of wrong one."""

import pytest

from kernelcat import Op, register_op
from tests.inventory import toy
from tests.support import python


def test_without_a_gpu_it_runs_triton_in_the_interpreter_and_says_so():
    run = python("-m", "kernelcat", "verify", "attention.merge_state_triton", CUDA_VISIBLE_DEVICES="", COLUMNS="80")
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith("No GPU: verifying on the CPU, with Triton's interpreter.\n")
    assert "triton/portable ok" in " ".join(run.stdout.split())
    assert "] attention.merge_state_triton" in run.stderr


def test_a_right_kernel_passes_and_what_it_declines_is_reported(kernelcat, toy_catalog):
    toy.add()
    toy.add(name="absent", requires=["kernelcat-absent"])
    run = kernelcat("verify")
    assert run.status == 0
    assert run.out.splitlines()[2:] == [
        "  kernel       result   details",
        "toy.scale",
        "  cuda/absent  skipped  - needs kernelcat-absent, which is not installed",
        "  cuda/scale   ok       3 of 4 cases passed",
        "                        - 1 skipped: does not honour bias",
        "  reference    ok       4 of 4 cases passed",
        "",
        "Kernels: 2 passed, 0 failed, 1 skipped.",
    ]


@pytest.mark.parametrize(
    ("launcher", "fault"),
    [
        ("slightly_off", "plain: out has a relative error of 5.0e-04, above 2.0e-05"),
        ("skips_a_row", "plain: out has NaN"),
        ("spoils_its_input", "plain: x was changed"),
        ("ignores_strides", "wrote outside a strided view"),
        ("crashes", "plain: raised RuntimeError: out of resources"),
    ],
)
def test_a_wrong_kernel_fails(kernelcat, toy_catalog, launcher, fault):
    toy.add(launcher)
    run = kernelcat("verify scale")
    assert run.status == 1
    assert f"cuda/{launcher} FAILED" in run.prose
    assert fault in run.prose
    assert run.prose.endswith("Kernels: 1 passed, 1 failed, 0 skipped.")


def test_backend_and_case_narrow_the_run(kernelcat, toy_catalog):
    toy.add("ignores_strides")
    assert kernelcat("verify --backend reference").status == 0
    assert kernelcat("verify --case plain --case no_bias").status == 0
    assert kernelcat("verify --case strided").status == 1


def test_an_op_without_cases_is_reported_and_verifying_nothing_is_no_success(kernelcat, toy_catalog):
    register_op(Op("toy.bare", toy.scale))
    everything, alone = kernelcat("verify"), kernelcat("verify bare")
    assert "toy.bare reference skipped the op declares no cases" in everything.prose
    assert (everything.status, alone.status) == (0, 1)


def test_it_stops_at_the_kernel_that_breaks_the_gpu(kernelcat, toy_catalog, monkeypatch):
    toy.add("crashes")
    monkeypatch.setattr("kernelcat.inventory.cli.commands.verify.still_works", lambda device: False)
    run = kernelcat("verify")
    assert run.status == 1
    assert run.prose.endswith("cuda/crashes left the GPU unusable on case plain: raised RuntimeError: out of resources")
