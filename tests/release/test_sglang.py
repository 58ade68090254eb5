"""The routing example, installed, and loaded by SGLang's own plug-in loader over its own registry."""

import sys

import pytest

from benchmarks.peers import sglang_loader
from tests.release.packages import copied, install, run
from tests.support import ROOT


@pytest.mark.skipif(sglang_loader.root() is None, reason="needs an unpacked SGLang wheel, which `make fetch` fetches")
def test_the_attention_ops_in_sglangs_registry_become_ours(tmp_path):
    site = install(copied("examples/sglang_plugin", tmp_path), tmp_path / "site")
    script, peer = ROOT / "tests/release/serve_sglang.py", str(sglang_loader.root().resolve())
    printed = run(sys.executable, script, cwd=tmp_path, path=[site, ROOT], BENCHMARKS_SGLANG=peer)
    assert printed.endswith("54 ops routed\n")
