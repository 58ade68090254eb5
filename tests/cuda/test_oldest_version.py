"""The adapters on the Python code of the oldest FlashInfer that the specs accept."""

import importlib.metadata
import os

import pytest
from packaging.requirements import Requirement

from kernelcat import list_kernels
from tests.support import ROOT, python

OLDEST = ROOT / "build/flashinfer"

pytestmark = pytest.mark.skipif(not OLDEST.is_dir(), reason="needs the FlashInfer that `make fetch` unpacks")


def with_oldest(workspace, *words):
    path = os.pathsep.join([str(OLDEST), str(ROOT)])
    done = python(*words, PYTHONPATH=path, FLASHINFER_WORKSPACE_BASE=str(workspace), CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    return done.stdout


def test_it_takes_each_adapters_calls_and_builds_nothing_at_a_launch(tmp_path):
    [fetched] = importlib.metadata.distributions(name="flashinfer-python", path=[str(OLDEST)])
    [required] = {text for spec in list_kernels(backend="cuda") for text in spec.requires}
    assert f">={fetched.version}" in map(str, Requirement(required).specifier)
    assert with_oldest(tmp_path, "-m", "tests.cuda.without_kernels").endswith(f"on FlashInfer {fetched.version}\n")


def test_it_takes_the_calls_of_the_trtllm_gen_adapters(tmp_path):
    test = "tests/paged/test_flashinfer.py::test_flashinfers_own_functions_accept_the_adapters_calls"
    assert "skipped" not in with_oldest(tmp_path, "-m", "pytest", "-p", "no:cacheprovider", test)
