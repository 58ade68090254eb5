"""The routing example, installed, and loaded by SGLang's own plug-in loader."""

import inspect
import json
import re
import runpy
import sys

import pytest

from benchmarks.peers import sglang_loader
from tests.engines.conftest import in_sglang  # noqa: F401
from tests.release.packages import copied, install, run
from tests.support import ROOT

needs_old = pytest.mark.skipif(sglang_loader.root() is None, reason="needs the SGLang 0.5.20 that `make fetch` unpacks")
# Between fp16 and fp32 logits of the tiny models. Attention to a wrong key is off by a tenth or more.
ROUNDING = 5e-3


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    return install(copied("examples/sglang_plugin", folder), folder / "site")


@pytest.fixture
def engine(request):
    return request.getfixturevalue("in_sglang")


def left_ops(printed):
    return dict(re.findall(r"^  attention\.(\w+): (.*)", printed, flags=re.MULTILINE))


@pytest.mark.parametrize(
    ("theirs", "misfit"),
    [
        (lambda q, k, scale=1.0, *, out=None: 0, None),
        (lambda q, k, scale: 0, None),
        (lambda q, k, *, out=None, scale=1.0: 0, None),
        (lambda q, k, scale=1.0, sinks=None, cap=0: 0, "kernelcat does not take sinks, cap"),
        (lambda q, k, **options: 0, "kernelcat does not take options"),
        (lambda k, q: 0, "kernelcat takes k in another place"),
        (lambda q, k, scale=1.0, out=None: 0, "kernelcat takes out in another place"),
        (lambda q, k, scale=None: 0, "kernelcat has another default for scale"),
        (lambda q, k=None: 0, "kernelcat has another default for k"),
        (lambda q: 0, "kernelcat also needs k"),
    ],
)
def test_a_function_is_replaced_only_if_each_of_its_calls_keeps_its_meaning(theirs, misfit):
    find = runpy.run_path(str(ROOT / "examples/sglang_plugin/kernelcat_sglang.py"))["_misfit"]
    assert find(inspect.signature(theirs), inspect.signature(lambda q, k, scale=1.0, *, out=None: 0)) == misfit


@needs_old
def test_the_attention_ops_in_sglangs_registry_become_ours(plugin, tmp_path):
    script, peer = ROOT / "tests/release/serve_sglang.py", str(sglang_loader.root().resolve())
    printed = run(sys.executable, script, cwd=tmp_path, path=[plugin, ROOT], BENCHMARKS_SGLANG=peer)
    assert printed.endswith("54 ops routed\n")
    assert "cannot be imported" in left_ops(printed)["unified_attention_3d_mtp_func"]


def in_old_version(engine, plugin, *words):
    """SGLang 0.5.20 goes ahead of the later version, whose dependencies it shares."""
    printed = engine.python("-m", "tests.release.old_sglang", *words, path=[plugin, sglang_loader.root().resolve()])
    [result] = [json.loads(line) for line in printed.splitlines() if line.startswith('{"error"')]
    assert result["error"] < ROUNDING
    return result["served"], left_ops(printed)


@needs_old
def test_mla_on_0_5_20(engine, plugin):
    served, _ = in_old_version(engine, plugin, "deepseek-v3", "--kv-cache-dtype", "bf16")
    assert served["extend_attention_fwd"] == served["decode_attention_fwd"] == "portable"


@needs_old
def test_deterministic_mode_on_0_5_20(engine, plugin):
    served, left = in_old_version(engine, plugin, "llama", "--enable-deterministic-inference")
    assert served["decode_attention_fwd"] == "unsplit"
    assert left["triton_sparse_mla_fwd"] == "kernelcat has no batch-invariant kernel"


def test_1_0_1_keeps_the_ops_whose_arguments_have_changed(engine, plugin):
    error, served = engine.call("tests.release.new_sglang:serve", str(plugin))
    assert error < ROUNDING
    assert "attention.compute_position_triton" in served
    left = left_ops(engine.output)
    assert left["extend_attention_fwd"] == "kernelcat does not take bf16_dot, block_boundaries"
    assert {"decode_attention_fwd", "get_num_kv_splits_triton", "normal_decode_set_metadata"} <= left.keys()
    assert not served & {f"attention.{op}" for op in left}
