"""A sample under the newest supported Triton. Other tests use the installed one, which in CI is the oldest."""

import importlib.metadata
import os

import pytest
from packaging.version import Version

from tests.support import ROOT, python

NEWEST = ROOT / "build/triton"

pytestmark = pytest.mark.skipif(not NEWEST.is_dir(), reason="needs the Triton that `make fetch` unpacks")

SAMPLE = """
import sys, triton
from kernelcat.inventory.cli.main import main
print("Triton", triton.__version__)
main(sys.argv[1:])
"""


def with_newest(*words, **environment):
    done = python(*words, PYTHONPATH=os.pathsep.join([str(NEWEST), str(ROOT)]), **environment)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    return done.stdout


def test_kernels_match_the_reference_in_its_interpreter():
    [newest] = importlib.metadata.distributions(path=[str(NEWEST)])
    assert Version(newest.version) >= Version(importlib.metadata.version("triton"))
    words = "verify", "--backend", "triton", "--case", "e4m3_cache"
    printed = with_newest("-c", SAMPLE, *words, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    assert printed.startswith(f"Triton {newest.version}\n")
    assert " 0 failed" in printed


def test_the_gluon_kernels_compile():
    with_newest("-m", "tests.attention.compilation", "hopper_kernels_use_its_instructions")
