"""SGLang's real scheduler on the backend, with graphs, against transformers.

Each probe also has chunked prefill, padded graphs and a prefix from the radix cache, or the driver raises.
"""

import re
from dataclasses import replace

import pytest

from benchmarks.serving.drivers.sglang import SCALED_LLAMA
from benchmarks.serving.models import DEEPSEEK_V3, GEMMA3, GPT_OSS, LLAMA

SCENARIOS, OTHERS = "tests.engines.sglang.scenarios", "tests.engines.sglang.other_models"
# Of the worst row of logits. One key more or less in a row gives about 1e-2.
FLOAT32, FLOAT16, FP8 = 1e-4, 5e-3, 0.15


def test_llama_in_mixed_batches_and_prefill_graphs(in_sglang):
    result = in_sglang.call(f"{SCENARIOS}:serve_mixed")
    assert result["error"] < FLOAT32
    assert {"mixed graph", "extend eager", "extend graph", "decode graph"} <= result["steps"].keys()


def test_a_bad_index_in_a_replayed_graph_raises_before_the_steps_tokens_leave(in_sglang):
    assert in_sglang.call(f"{SCENARIOS}:report_in_the_last_step").startswith("replayed: slots")


def test_gpt_oss_with_sinks_in_unified_memory(in_sglang):
    result = in_sglang.call(f"{SCENARIOS}:serve", GPT_OSS, "--enable-unified-memory --page-size 4")
    assert result["error"] < FLOAT32
    assert result["maps"] == [["page_map"], ["page_map"]]


def test_gemma_2_with_caps_and_a_window_pool_in_the_hnd_layout(in_sglang):
    result = in_sglang.call(f"{OTHERS}:serve_gemma2", environment={"SGLANG_USE_HND_KVCACHE": "1"})
    assert result["error"] < FLOAT32
    assert result["maps"] == [[], ["slot_map"]] and result["cache_dims"] == 4


def test_mla_is_absorbed_and_expanded(in_sglang):
    result = in_sglang.call(f"{SCENARIOS}:serve_latent", DEEPSEEK_V3)
    assert result["error"] < FLOAT32
    assert result["forms"] == {"has_prefix=False", "has_prefix=True", "chunk 0", "chunk 1"}


SCALED_MLA = replace(SCALED_LLAMA, shape=DEEPSEEK_V3.shape)


@pytest.mark.parametrize("model", [SCALED_LLAMA, SCALED_MLA], ids=["llama", "mla"])
def test_an_fp8_cache_has_the_checkpoints_scales(in_sglang, model):
    result = in_sglang.call(f"{SCENARIOS}:serve_fp8", model)
    assert FLOAT16 < result["error"] < FP8
    assert 2 < result["largest_key"] * model.kv_scales[0] < 10  # of normal numbers


def test_a_chain_of_drafts(in_sglang):
    result = in_sglang.call(f"{SCENARIOS}:speculate", LLAMA, 3, 1, 4)
    assert result["error"] < FLOAT32 and result["nodes"] > 20
    assert result["ranks"] == {0} and result["error_at_the_end"] < FLOAT32


def test_a_tree_of_drafts_on_pages_of_a_window_pool(in_sglang):
    result = in_sglang.call(f"{SCENARIOS}:speculate", GEMMA3, 3, 2, 6, "--page-size 4")
    assert result["error"] < FLOAT32 and result["nodes"] > 20
    assert result["ranks"] == {0, 1} and result["error_at_the_end"] < FLOAT32


def test_eagle_drafts_the_trees_that_it_does_on_sglangs_triton_backend(in_sglang):
    (error, ours), (_, theirs) = (
        in_sglang.call(f"{SCENARIOS}:draft_with_eagle", name) for name in ("kernelcat", "triton")
    )
    assert error < FLOAT32
    assert ours == theirs and len(ours) > 1


def test_a_tree_of_ngrams(in_sglang):
    result = in_sglang.call(f"{SCENARIOS}:speculate_from_ngrams")
    assert result["error"] < FLOAT32 and result["nodes"] > 20


def test_deterministic_mode_runs_only_the_batch_invariant_kernel(in_sglang):
    result = in_sglang.call(f"{SCENARIOS}:serve_deterministically")
    assert result["error"] < FLOAT16
    assert result["specs"] == {"triton/unsplit"} and result["radix_cache"]


@pytest.mark.parametrize("scarce", [False, True])
def test_the_tokens_of_an_image_see_each_other(in_sglang, scarce):
    result = in_sglang.call(f"{OTHERS}:see_images", scarce=scarce)
    assert result["error"] < FLOAT32 and result["control"] > 100 * FLOAT32
    assert re.search(r"request \S+ ended with .*abort.*does not fit in a chunk", result["too_large"])


def test_cross_attention(in_sglang):
    result = in_sglang.call(f"{OTHERS}:transcribe")
    assert result["error"] < FLOAT32 and result["steps"]["decode graph"]


@pytest.mark.parametrize("windowed", [False, True], ids=["bert", "embedding_gemma"])
def test_encoders(in_sglang, windowed):
    assert in_sglang.call(f"{OTHERS}:encode", windowed)["error"] < FLOAT32


def test_alibi(in_sglang):
    assert in_sglang.call(f"{OTHERS}:serve_with_alibi")["error"] < FLOAT32


def test_llama_4_attends_within_chunks(in_sglang):
    assert in_sglang.call(f"{OTHERS}:serve_llama4")["error"] < FLOAT32


def test_gemma_4_shares_caches_between_layers(in_sglang):
    assert in_sglang.call(f"{OTHERS}:serve_gemma4")["error"] < FLOAT32


def test_a_shared_fp8_cache_is_read_in_the_scales_of_the_layer_that_writes_it(in_sglang):
    """A checkpoint need not repeat them for the last layer, which has no keys of its own."""
    (found, largest), (repeated, _) = (in_sglang.call(f"{OTHERS}:serve_gemma4_in_fp8", layers) for layers in (2, 3))
    assert 2 < largest / 8 < 10  # of normal numbers
    assert found.equal(repeated)


def test_a_hybrid_model_wraps_the_backend(in_sglang):
    result = in_sglang.call(f"{OTHERS}:serve_hybrid")
    assert result["error"] < FLOAT16 and result["wrapper"] == "ShortConvHybridAttnBackend"
