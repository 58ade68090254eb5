"""`kernelcat docs`, and the site."""

import re

import pytest

from kernelcat import KernelSpec, list_kernels
from kernelcat.inventory.evidence import pages, store
from kernelcat.ops.common.catalog import CATALOG
from tests.support import ROOT, python

MERGE = "attention.merge_state_triton"


def test_the_manuals_printed_pages_are_current(kernelcat, monkeypatch):
    monkeypatch.chdir(ROOT)
    run = kernelcat("docs --check")
    assert run.status == 0, run.out


def test_the_check_fails_until_the_pages_are_written(kernelcat, tmp_path):
    assert kernelcat(f"docs {tmp_path} --check").status == 1
    assert list(tmp_path.glob("*.md")) == []
    assert [kernelcat(f"docs {tmp_path} {flag}").status for flag in ("", "--check")] == [0, 0]
    reference = (tmp_path / "ops.md").read_text()
    assert {f"attention.{name}" for name in re.findall(r"^### (\w+)", reference, re.M)} == {
        s.op for s in list_kernels()
    }
    (tmp_path / "ops.md").write_text(reference.replace("sm80+", "sm70+", 1))
    run = kernelcat(f"docs {tmp_path} --check")
    assert (run.status, "ops.md is out of date" in run.prose, "support.md is current" in run.prose) == (1, True, True)
    assert kernelcat(f"docs {tmp_path / 'absent'}").status == 2


def test_the_table_shows_the_shipped_grades_of_our_kernels_alone(kernelcat, monkeypatch, tmp_path):
    spec = list_kernels(MERGE, "triton")[0]
    name, source = store.name_of(spec), store.fingerprint(spec)
    monkeypatch.setattr(store, "SHIPPED", store.own_folder())
    store.save("compile", "sm80", {name: store.Evidence(source, True, 1, "", versions="triton 3.8.0")})
    store.save("verify", "sm90", {name: store.Evidence("0", True, 1, "")})
    monkeypatch.setenv("KERNELCAT_EVIDENCE", str(tmp_path / "own"))
    store.save("verify", "sm86", {name: store.Evidence(source, True, 1, "")})
    monkeypatch.setitem(CATALOG._specs, MERGE, (*CATALOG.specs(MERGE), KernelSpec(MERGE, "triton", "theirs:merge")))
    table = pages.printed()["support.md"]
    cells = f"declared | fits (3.8) | {'declared | ' * 3}stale (was passed) | {'declared | ' * 6}declared |"
    assert f"#merge_state_triton) | `triton/portable` | {cells}\n" in table
    assert "theirs" not in table


def test_the_site_builds_strictly_with_every_page_in_its_navigation(tmp_path):
    pytest.importorskip("mkdocs")
    run = python("-m", "mkdocs", "build", "--strict", "--site-dir", str(tmp_path))
    assert run.returncode == 0, run.stderr
    home = (tmp_path / "index.html").read_text(encoding="utf-8")
    assert "paged_attention" in home
    navigation = set(re.findall(r'class="reference internal" href="([\w-]+)/"', home))
    assert navigation == {"benchmarks", "changelog", "contributing"} | {p.stem for p in (ROOT / "docs").glob("*.md")}
