"""What a user gets from a wheel or a git URL, and what a plug-in's author gets from that."""

import importlib.metadata
import json
import sys

import pytest
from packaging.requirements import Requirement

from kernelcat import list_kernels
from tests.registry.test_imports import imports_of
from tests.release.packages import PACKAGES, copied, install, run
from tests.support import DEVICE, ROOT

FIRST_CALL = f"""
import torch, kernelcat
part = torch.ones(1, 1, 64, device="{DEVICE}"), torch.zeros(1, 1, device="{DEVICE}")
out, lse = kernelcat.get_kernel("attention.merge_state_triton")(*part, 3 * part[0], part[1])
print(kernelcat.__file__, float(out.mean()))
"""


def files_in(folder):
    """Without what running the checkout leaves in it: bytecode, and the lock on recorded evidence."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path for path in paths if "__pycache__" not in path.parts and path.name != ".lock"}


@pytest.mark.parametrize("origin", ["from_wheel", "from_git"])
def test_the_command_line_and_a_first_call_work_outside_the_checkout(origin, request, tmp_path):
    site = request.getfixturevalue(origin)
    for package in PACKAGES:
        assert files_in(site / package) == files_in(ROOT / package)
    assert sorted(path.name for path in site.iterdir() if path.suffix != ".dist-info") == ["bin", *PACKAGES]
    listed = json.loads(run(site / "bin/kernelcat", "list", "--json", cwd=tmp_path, path=[site]))
    assert [record["target"] for record in listed] == [spec.target for spec in list_kernels()]
    assert run(sys.executable, "-c", FIRST_CALL, cwd=tmp_path, path=[site]) == f"{site}/kernelcat/__init__.py 2.0\n"


def test_every_import_is_a_declared_requirement(from_wheel):
    [installed] = importlib.metadata.distributions(path=[str(from_wheel)])
    declared = {Requirement(text).name.removesuffix("-python").replace("-", "_") for text in installed.requires}
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        # An engine's backend is only ever imported by that engine.
        host = {"vllm", "sglang"} & {*path.relative_to(ROOT).with_suffix("").parts}
        imported = {name.partition(".")[0] for name in imports_of(path)}
        assert imported - sys.stdlib_module_names - declared - host <= {*PACKAGES}, path


@pytest.mark.long
def test_an_installed_plugin_gets_the_tests_verify_and_bench(from_wheel, tmp_path):
    source = copied("examples/plugin", tmp_path)
    site = install(source, tmp_path / "site")

    def command(*words, status=0):
        return run(sys.executable, "-m", *words, cwd=tmp_path, path=[site, from_wheel], status=status)

    # A second plug-in is broken, which must disturb nothing.
    (broken := site / "broken-1.dist-info").mkdir()
    (broken / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (broken / "entry_points.txt").write_text("[kernelcat.plugins]\nbroken = absent_module:register\n")
    verified = " ".join(command("kernelcat", "verify", "output_gate").split())
    assert "skipping the plug-in broken (absent_module:register): ModuleNotFoundError" in verified
    assert "triton/example ok 4 of 5 cases passed" in verified
    if DEVICE == "cuda":
        assert "triton/example" in command("kernelcat", "bench", "output_gate")

    # One kernel now forgets an option, so exactly one of the inherited tests must fail.
    kernels = site / "kernelcat_example/kernels.py"
    kernels.write_text(kernels.read_text().replace("SWISH=bool(swish)", "SWISH=False"))
    report = command("pytest", "-v", "-p", "no:hypothesispytest", source / "tests", status=1)
    assert "reference[example.output_gate-triton/example-swish] FAILED" in report
    assert "reference[rms_normalize_triton-triton/example-plain_odd_dim] PASSED" in report
    assert "valid_one[example.output_gate-gate] PASSED" in report
    assert " 1 failed, " in report
