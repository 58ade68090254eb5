"""The programs in the manual of 0.1.0 still run, and the files that it stored still open.

Never edit the folder 0.1.0. That release's tuning file and saved call are tested in tests/production.
"""

import json
import re
import shutil
from pathlib import Path

import pytest

from benchmarks.cli import main as benchmarks
from kernelcat.inventory.evidence import store
from tests.support import run_program

RELEASE = Path(__file__).with_name("0.1.0")
# The Python blocks of each page follow a line with its name.
_, *PARTS = re.split(r"^#### (\S+)\n", (RELEASE / "programs.txt").read_text(encoding="utf-8"), flags=re.MULTILINE)


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize("program", PARTS[1::2], ids=PARTS[::2])
def test_the_programs_of_its_manual_run(program, tmp_path):
    run_program(program, tmp_path / "program.py")


def test_its_evidence_opens_and_is_kept_beside_new_results(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELCAT_EVIDENCE", str(shutil.copytree(RELEASE, tmp_path / "evidence")))
    store.save("verify", "sm90", {"example.op triton/new": store.Evidence("0", True, 1, "")})

    compiled, verified = (store.load([store.own_folder()], command)["sm90"] for command in ("compile", "verify"))
    name = "attention.merge_state_triton triton/portable"
    assert compiled[name][0].kernels["416c8139b9ac"] == ["_merge_state", 0, 34, 0, 0]
    assert verified[name][0][:3] == ("6600d7ed47ae", True, 11)
    assert len(verified) == 3


@pytest.mark.parametrize("command", ["compile", "verify"])
def test_its_evidence_is_replaced_only_by_a_result_of_the_same_triton(command, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELCAT_EVIDENCE", str(shutil.copytree(RELEASE, tmp_path / "evidence")))
    name = "attention.merge_state_triton triton/portable"
    [old] = store.load([RELEASE], command)["sm90"][name]
    later, same = (store.Evidence("0", True, 1, "", versions=f"triton {version}") for version in ("3.9.0", "3.6.0"))
    for new, kept in ((later, [old, later]), (same, [same, later])):
        assert json.loads(store.save(command, "sm90", {name: new}).read_text())["version"] == 2
        assert store.load([store.own_folder()], command)["sm90"][name] == kept


def test_its_benchmark_file_is_printed(capsys):
    assert benchmarks(["--markdown", str(RELEASE / "benchmark.json")]) == 0
    assert "| D1 | 200 | 500 (8) | fails | 2.50 | 2.50 | 75% mem |" in capsys.readouterr().out
