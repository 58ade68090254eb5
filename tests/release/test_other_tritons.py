"""Samples under the later Tritons that users have. Other tests use the installed one, which in CI is the oldest."""

import importlib.metadata
import os

import pytest
from packaging.version import Version

from tests.support import ROOT, python

NEWEST = ROOT / "build/triton"
BETWEEN = {version: ROOT / f"build/triton-{version}" for version in ("3.7.1", "3.8.0")}

SAMPLE = """
import sys, triton
from kernelcat.inventory.cli.main import main
print("Triton", triton.__version__)
main(sys.argv[1:])
"""


def under(folder, *words, **environment):
    if not folder.is_dir():
        pytest.skip("needs the Triton that `make fetch` unpacks")
    done = python(*words, PYTHONPATH=os.pathsep.join([str(folder), str(ROOT)]), **environment)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    return done.stdout


def test_kernels_match_the_reference_in_the_newest_interpreter():
    words = "verify", "--backend", "triton", "--case", "e4m3_cache"
    printed = under(NEWEST, "-c", SAMPLE, *words, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    [newest] = importlib.metadata.distributions(path=[str(NEWEST)])
    assert Version(newest.version) >= Version(importlib.metadata.version("triton"))
    assert printed.startswith(f"Triton {newest.version}\n")
    assert " 0 failed" in printed


def test_the_gluon_kernels_compile_with_the_newest():
    under(NEWEST, "-m", "tests.attention.compilation", "hopper_kernels_use_its_instructions")


def test_a_warm_up_finds_what_its_other_process_compiled_with_the_newest(tmp_path):
    under(NEWEST, "-m", "tests.inventory.compiled_elsewhere", TRITON_CACHE_DIR=str(tmp_path))


@pytest.mark.parametrize("version", BETWEEN)
def test_a_gluon_kernel_and_a_portable_one_compile_with_those_between(version, tmp_path):
    """sm110 is the card that the oldest Triton declines."""
    words = "-m", "tests.release.triton_sample", "hopper:sm90", "portable:sm110"
    assert under(BETWEEN[version], *words, TRITON_CACHE_DIR=str(tmp_path)) == f"{version}\n"


def test_the_portable_kernels_compile_for_amd_with_the_oldest_that_is_declared(tmp_path):
    under(BETWEEN["3.8.0"], "-m", "tests.release.amd_sample", TRITON_CACHE_DIR=str(tmp_path))


def test_a_custom_mask_compiles_for_amd_with_the_newest():
    under(NEWEST, "-c", "from tests.release.amd_sample import a_loaded_mask_compiles as check; check()")
