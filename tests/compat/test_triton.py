"""Each patch of Triton is needed by exactly the versions that it declares, and mends its fault."""

import json
import os

import pytest

from kernelcat.compat import triton_cards
from kernelcat.compat.patches import PATCHES, TESTED_TRITON, is_within
from tests.support import ROOT, python

# `make fetch` unpacks three. To try another: pip install --no-deps --target build/triton-X triton==X
UNPACKED = sorted(ROOT.glob("build/triton*"))


@pytest.mark.parametrize("folder", [None, *UNPACKED], ids=lambda folder: folder.name if folder else "installed")
def test_the_faults_are_those_declared_and_all_are_mended(folder):
    path = {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])} if folder else {}
    done = python("-m", "tests.compat.triton_faults", **path)
    assert (done.returncode, done.stderr) == (0, "")
    report = json.loads(done.stdout)
    assert report["after"] == {}
    ours = [patch for patch in PATCHES.values() if patch.library == "triton"]
    assert set(report["before"]) == {patch.name for patch in ours if patch.applies_to(report["version"])}
    assert is_within(report["version"], TESTED_TRITON), "it has passed, so add it to TESTED_TRITON"


@pytest.mark.parametrize(
    ("version", "tested"),
    [("3.5.1", False), ("3.6.0", True), ("3.6.0rc1", True), ("3.9.2+git1a2b", True), ("3.10.0.dev1", False)],
)
def test_a_development_build_counts_as_its_release(version, tested):
    assert is_within(version, ">=3.6,<3.10") == tested


@pytest.mark.slow
@pytest.mark.parametrize("sm", sorted(triton_cards.ALWAYS_KNOWN))
def test_the_cards_that_are_spared_the_trial_would_pass_it(sm, monkeypatch):
    monkeypatch.setattr(triton_cards, "ALWAYS_KNOWN", ())
    assert triton_cards.refusal.__wrapped__(sm) is None
