"""Whole models in the real engine against transformers, in chunked prefill, mixed batches and decode."""

import pytest

from benchmarks.serving.models import DEEPSEEK_V3, GPT_OSS, LLAMA

# How far a row of logits may be, as a share of its norm. A wrong mask or scale gives 0.1 to 0.7.
FP32, FP16, FP8 = 1e-3, 1e-2, 0.09
ON_A_CACHE = {"paged_attention", "write_paged_kv"}
SPARSE = {"apply_rope", "write_index_keys", "select_keys", "sparse_attention"}
TWO_RANKS = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}


@pytest.fixture
def serve(in_vllm):
    def serve(function, *args, layout="LBNHC", checked=False, **settings):
        """If `checked`, the references raise on a bad index, as the kernels would report it."""
        breakable = "0" if settings.get("compiled") else "1"  # piecewise graphs without torch.compile
        environment = {"VLLM_USE_BREAKABLE_CUDAGRAPH": breakable, "VLLM_KV_CACHE_LAYOUT": layout}
        environment |= {"KERNELCAT_CHECK": "1"} if checked else {}
        served = in_vllm.call(f"tests.engines.vllm.serving:{function}", *args, environment=environment, **settings)
        assert served["new_kinds_of_call"] == set(), "these would compile while serving"
        return served

    return serve


def test_llama_with_a_draft_model_and_cached_prefixes(serve):
    draft = LLAMA.changed(num_hidden_layers=1)
    served = serve("text", LLAMA, "FULL_AND_PIECEWISE", draft=draft, sizes=(12, 48), to_the_end=True)
    assert served["error"] < FP32 and served["ops"] == ON_A_CACHE
    assert served["replays"] and served["cached_tokens"] and served["accepted_tokens"]


def test_gpt_oss_with_sinks_and_a_pool_for_its_windows_in_graphs_of_mixed_batches(serve):
    served = serve("text", GPT_OSS, "FULL", layout="BLHNC", last_step_reports=True)
    assert served["error"] < FP32 and served["replays"]
    assert served["reported"].startswith("replayed: slots")


def test_gemma_4_with_two_head_sizes_and_a_shared_cache_that_prompts_skip(serve):
    assert serve("text", "gemma4", "NONE", kv_sharing_fast_prefill=True)["error"] < FP32


def test_skipping_shared_layers_is_refused_in_breakable_graphs(serve):
    with pytest.raises(AssertionError, match="does not serve --kv-sharing-fast-prefill in breakable graphs"):
        serve("text", "gemma4", "PIECEWISE", kv_sharing_fast_prefill=True)


def test_bloom_with_alibi_on_small_blocks_in_piecewise_graphs(serve):
    served = serve("text", "bloom", "PIECEWISE", block_size=8, layout="LHBNC")
    assert served["error"] < FP32 and served["replays"]


def test_an_fp8_cache_with_the_checkpoints_scales_under_torch_compile(serve):
    served = serve("text", LLAMA, "FULL_AND_PIECEWISE", kv_cache_dtype="fp8", compiled=True)
    # transformers rounds alike here, and is 0.1 away if it does not. A value near a tie may still go the other way.
    assert served["error"] < FP16 and served["replays"]


def test_gemma_3s_images_in_a_graph_that_was_captured_without_any(serve):
    served = serve("images", "FULL")
    assert served["error"] < FP32 and served["control"] > 0.1 and served["replays"]


def test_whispers_cross_attention(serve):
    served = serve("speech", "FULL_DECODE_ONLY")
    assert served["error"] < FP32 and served["control"] > 0.1 and served["replays"]


def test_an_encoder_with_two_sided_windows(serve):
    served = serve("embeddings", "FULL")
    assert served["error"] < FP32 and served["ops"] == {"attention"} and served["replays"]


def test_mla_with_a_prefix_that_is_expanded_in_several_chunks(serve):
    served = serve("text", DEEPSEEK_V3, "FULL_AND_PIECEWISE", dtype="float16", prefix_chunk=32)
    assert served["error"] < FP16 and served["ops"] == ON_A_CACHE | {"attention"}
    assert served["replays"] and served["cached_tokens"]


def test_mla_on_an_fp8_cache(serve):
    served = serve("text", DEEPSEEK_V3, "FULL_DECODE_ONLY", dtype="float16", kv_cache_dtype="fp8")
    assert FP16 < served["error"] < FP8 and served["replays"]


def test_two_ranks_share_out_the_heads_and_the_context_of_windowed_and_capped_layers(serve):
    served = serve("text", "gemma2", "FULL_DECODE_ONLY", disable_hybrid_kv_cache_manager=True, **TWO_RANKS)
    assert served["error"] < FP32


def test_two_ranks_share_out_mlas_context_while_they_verify_a_plain_models_drafts(serve):
    drafts = {"draft": LLAMA.changed(num_hidden_layers=1, num_key_value_heads=1), "sizes": (12,)}
    served = serve("text", DEEPSEEK_V3, "FULL_DECODE_ONLY", dtype="float16", layout="BLNHC", **drafts, **TWO_RANKS)
    assert served["error"] < FP16 and served["draft_tokens"]


def test_qwen3_next_with_drafts_and_states_that_are_cached_within_a_step(serve):
    draft = LLAMA.changed(num_hidden_layers=1)
    served = serve("conversations", "qwen3_next", "FULL_AND_PIECEWISE", draft=draft, sizes=(12, 80), checked=True)
    assert served["error"] < FP32 and served["ops"] == ON_A_CACHE | {"causal_conv1d", "gated_delta_rule"}
    assert served["cached_tokens"] == [64, 0, 64, 64]
    assert served["replays"] and 0 < served["accepted_tokens"] < served["draft_tokens"]


def test_nemotrons_mamba_2_in_graphs_of_mixed_batches(serve):
    served = serve("text", "nemotron_h", "FULL", checked=True)
    assert served["error"] < FP32 and served["ops"] == ON_A_CACHE | {"causal_conv1d", "mamba2"}
    assert served["replays"]


def test_falcon_h1_has_the_same_mamba_2_layer(serve):
    served = serve("text", "falcon_h1", "FULL_DECODE_ONLY")
    assert served["error"] < FP32 and served["ops"] == ON_A_CACHE | {"causal_conv1d", "mamba2"}


def test_deepseek_v32_attends_to_the_keys_that_our_indexer_chooses(serve):
    served = serve("text", "deepseek_v32", "FULL_AND_PIECEWISE", checked=True)
    assert served["error"] < FP32 and served["ops"] == SPARSE | {"write_paged_kv"}
    assert served["replays"] and served["cached_tokens"]


def test_deepseek_v32_on_flashmlas_fp8_rows(serve):
    rows = {"dtype": "bfloat16", "kv_cache_dtype": "fp8_ds_mla"}
    served = serve("text", "deepseek_v32_that_drops_no_keys", "FULL", sizes=(4,), last_step_reports=True, **rows)
    assert served["error"] < FP8 and served["ops"] == SPARSE | {"write_fp8_rows"}
    assert served["reported"].startswith("replayed: slots")


def test_glm_5_shares_selections_between_layers_and_between_drafts(serve):
    served = serve("text", "glm5", "FULL_DECODE_ONLY", draft="mtp", sizes=(12,), checked=True)
    assert served["error"] < FP32 and served["ops"] == SPARSE | {"write_paged_kv"}
    assert served["replays"] and served["draft_tokens"]


@pytest.mark.parametrize(
    ("model", "ops"),
    [
        ("nemotron_h", ON_A_CACHE | {"causal_conv1d", "mamba2"}),
        pytest.param("deepseek_v32", SPARSE | {"write_paged_kv"}, marks=pytest.mark.slow),
    ],
    ids=["hybrid", "sparse"],
)
@pytest.mark.parametrize("scenario", ["text", "text_without_profiling"])
def test_wrong_kernels_are_struck_before_they_serve(in_vllm, model, ops, scenario):
    target, environment = f"tests.engines.vllm.serving:{scenario}", {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}
    served, struck = in_vllm.call("tests.engines.planting:serve", ops, target, model, "NONE", environment=environment)
    assert served["error"] < FP32 and struck == [(op, "spoiling") for op in sorted(ops)]
    assert served["ops"] == ops and "UncheckedWarning" not in in_vllm.output


@pytest.mark.parametrize(
    ("model", "op", "on_the_cache"),
    [
        ("nemotron_h", "mamba2", ON_A_CACHE),
        pytest.param("qwen3_next", "gated_delta_rule", ON_A_CACHE, marks=pytest.mark.slow),
        pytest.param("deepseek_v32", "select_keys", set(), marks=pytest.mark.slow),
    ],
    ids=["mamba", "delta", "sparse"],
)
def test_the_check_takes_nothing_from_the_cache_and_ends_before_serving(in_vllm, model, op, on_the_cache):
    environment = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}
    found = in_vllm.call("tests.engines.vllm.memory:peaks", model, op, check=20, scratch=8, environment=environment)
    assert (found["profile"], found["warm_up"]) == (8, 8)
    assert found["checked_in_the_warm_up"] == on_the_cache and found["checked_while_serving"] == []
