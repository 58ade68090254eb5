"""`kernelcat verify` passes right kernels, and fails each kind of wrong one."""

import pytest
import torch

from kernelcat import Op, get_kernel, register_op
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.verification import verify
from tests.inventory import toy
from tests.support import DEVICE, python, spec_of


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
        ("reports_a_bad_index", "plain: reported a bad index: toy.scale: x"),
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


def test_allocations_are_poisoned_also_where_a_program_has_turned_that_off(monkeypatch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    with verify.poisoned_allocations():
        assert torch.empty(1000).isnan().all()
    assert not torch.utils.deterministic.fill_uninitialized_memory


def test_a_recorded_launch_is_judged_on_other_tensors(toy_catalog, monkeypatch):
    if DEVICE == "cpu":  # where nothing is recorded
        monkeypatch.setattr(verify, "_is_recorded", lambda *_: True)
    assert verify.verify(toy.add("recorded"), toy.CASES, "plain", DEVICE) == []
    (fault,) = verify.verify(toy.add("keeps_an_address"), toy.CASES, "plain", DEVICE)
    assert fault.startswith("out has a relative error") and fault.endswith("in a recorded launch")


@pytest.mark.gpu
def test_the_launch_that_is_judged_last_is_a_real_replay(monkeypatch):
    from kernelcat.kernels.triton.runtime import replay

    monkeypatch.setattr(replay._Script, "launch", lambda self, step: None)
    spec = spec_of("merge_state_triton")
    # A handle that has not seen the case makes its first call without a recording.
    get_kernel(spec.op, spec.backend, name=spec.name)._forget()
    faults = verify.verify(spec, cases_of(CATALOG.op(spec.op)), "allocated", DEVICE)
    assert faults and all(fault.endswith("in a recorded launch") for fault in faults)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [({"launcher": "missing"}, "cannot be imported"), ({"prepare": "tests.inventory.toy:crashes"}, "cannot be built")],
)
def test_a_kernel_that_does_not_load_is_skipped_unless_the_run_is_strict(kernelcat, toy_catalog, fields, reason):
    toy.add(name="broken", **fields)
    toy.add(name="absent", requires=["kernelcat-absent"])
    lenient, strict = kernelcat("verify"), kernelcat("verify --strict")
    assert (lenient.status, strict.status) == (0, 1)
    assert f"cuda/broken skipped - {reason}" in lenient.prose
    assert f"cuda/broken FAILED 0 of 4 cases passed - plain: {reason}" in strict.prose
    assert "cuda/absent skipped" in strict.prose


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
