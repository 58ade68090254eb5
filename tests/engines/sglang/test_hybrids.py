"""Hybrid models in SGLang's real scheduler, with their recurrent layers on kernelcat's ops, against transformers."""

import pytest

from tests.engines.sglang.test_models import FLOAT32

HYBRIDS = "tests.engines.sglang.hybrids"
# By default SGLang keeps the convolution's states in bf16, whose rounding would hide small faults.
EXACT = {"SGLANG_MAMBA_CONV_DTYPE": "float32"}
NO_PREFILL_GRAPHS = "--cuda-graph-backend-prefill disabled"


@pytest.mark.parametrize(
    ("model", "op"),
    [
        ("qwen3_next", "gated_delta_rule"),
        pytest.param("kimi_linear", "gated_delta_rule", marks=pytest.mark.slow),
        ("nemotron_h", "mamba2"),
    ],
)
def test_mixed_batches_graphs_and_saved_states(in_sglang, model, op):
    flags = "--enable-mixed-chunk --cuda-graph-backend-prefill breakable"
    result = in_sglang.call(f"{HYBRIDS}:serve", model, flags, environment=EXACT)
    assert result["error"] < FLOAT32
    assert result["ops"] == {"causal_conv1d", op} and not result["not_warmed_up"]
    assert result["cached"] == (64, 64 + 159)
    assert result["steps"] == {"mixed graph", "extend eager", "extend graph", "decode graph"}


def test_a_tree_of_drafts_in_graphs(in_sglang):
    result = in_sglang.call(f"{HYBRIDS}:speculate", "qwen3_next", 2, NO_PREFILL_GRAPHS, environment=EXACT)
    assert result["error"] < FLOAT32 and not result["not_warmed_up"]
    assert result["cached"] == (3 * 64,) and "target_verify graph" in result["steps"]
    assert max(result["committed"]) > 2  # a grandchild of the root, which does not follow the draft before it


def test_a_chain_of_drafts_in_unified_memory(in_sglang):
    flags = f"--enable-unified-memory --cuda-graph-backend-decode disabled {NO_PREFILL_GRAPHS}"
    result = in_sglang.call(f"{HYBRIDS}:speculate", "qwen3_5", 1, flags, environment=EXACT)
    assert result["error"] < FLOAT32 and not result["not_warmed_up"]
    assert result["cached"] == (3 * 64,) and result["committed"] == {0, 1, 2}


def test_qwen3_5_on_two_tensor_parallel_ranks(in_sglang):
    assert in_sglang.call(f"{HYBRIDS}:serve_on_two_ranks", "qwen3_5", environment=EXACT) < FLOAT32
    assert in_sglang.output.count("kernelcat runs the linear layers") == 2


@pytest.mark.parametrize("flags", ["--linear-attn-decode-backend triton", "--enable-deterministic-inference"])
def test_a_setting_that_needs_sglangs_kernels_keeps_them_and_says_so(in_sglang, flags):
    assert in_sglang.call(f"{HYBRIDS}:linear_backend", flags) == "GDNAttnBackend"
    assert f"on SGLang's kernels, because of {flags.split()[0]}." in in_sglang.output


def test_wrong_kernels_are_struck_before_they_serve(in_sglang):
    ops = ["causal_conv1d", "fill_block_tables", "gated_delta_rule", "pack_tree_mask"]
    ops += ["paged_attention", "write_paged_kv"]
    scenario = f"{HYBRIDS}:speculate", "qwen3_next", 2, NO_PREFILL_GRAPHS
    result, struck = in_sglang.call("tests.engines.planting:serve", ops, *scenario, environment=EXACT)
    assert result["error"] < FLOAT32 and struck == [(op, "spoiling") for op in ops]
    assert "UncheckedWarning" not in in_sglang.output
