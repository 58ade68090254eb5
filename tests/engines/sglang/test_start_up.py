"""What SGLang's launcher accepts and refuses with kernelcat installed."""

import pytest

from benchmarks.serving.drivers.sglang import drafting
from benchmarks.serving.models import DEEPSEEK_V3, GPT_OSS, LLAMA

START_UP = "tests.engines.sglang.start_up"


def named(architecture, model_type="llama", **settings):
    return LLAMA.config() | {"architectures": [architecture], "model_type": model_type, **settings}


# SGLang checks each of these against a closed list of backends.
ACCEPTED = {
    "gpt-oss": (GPT_OSS.config(), ""),
    "Gemma 4": (named("Gemma4ForCausalLM", "gemma4_text"), ""),
    "Llama 4": (named("Llama4ForCausalLM", "llama4_text"), ""),
    "EXAONE 4": (named("Exaone4ForCausalLM", "exaone4", sliding_window_pattern=4), ""),
    "trees on pages": (LLAMA.config(), f"{drafting(3, 2, 6)} --page-size 16"),
    "unified memory": (GPT_OSS.config(), "--enable-unified-memory"),
    "deterministic MLA": (DEEPSEEK_V3.config(), "--enable-deterministic-inference"),
}
WHISPER = {"architectures": ["WhisperForConditionalGeneration"], "model_type": "whisper"}
# By the words that the refusal must have.
REFUSED = {
    "--kv-cache-dtype nvfp4": (LLAMA.config(), "--kv-cache-dtype nvfp4"),
    "DFLASH": (LLAMA.config(), "--speculative-algorithm DFLASH"),
    "assistant": (LLAMA.config(), "--speculative-algorithm FROZEN_KV_MTP"),
    "context parallelism": (LLAMA.config(), "--tp-size 2 --dcp-size 2"),
    "--enable-two-batch-overlap": (LLAMA.config(), "--enable-two-batch-overlap"),
    "--dllm-algorithm": (LLAMA.config(), "--dllm-algorithm LowConfidence"),
    "--enable-mis": (LLAMA.config(), "--enable-mis"),
    "--use-ray": (LLAMA.config(), "--use-ray"),
    "prefill graphs": (LLAMA.config(), "--cuda-graph-backend-prefill full"),
    "Step5ForCausalLM": (named("Step5ForCausalLM"), ""),
    "UnlimitedOCRForCausalLM": (named("UnlimitedOCRForCausalLM", sliding_window_size=128), ""),
    "DeepseekV3ForCausalLM": (DEEPSEEK_V3.changed(index_topk=2048, index_head_dim=128, index_n_heads=64).config(), ""),
    "--page-size 16": (WHISPER, "--page-size 16"),
}


@pytest.fixture(scope="module")
def settled(in_sglang):
    return in_sglang.call(f"{START_UP}:settle_each", ACCEPTED | REFUSED)


@pytest.mark.parametrize("name", ACCEPTED)
def test_lists_of_backends_let_kernelcat_through(settled, name):
    assert settled[name] == ("kernelcat", None)


@pytest.mark.parametrize("words", REFUSED)
def test_a_refusal_is_one_line_with_an_alternative(settled, words):
    refusal = settled[words]
    assert refusal.startswith("kernelcat does not serve") and "\n" not in refusal
    assert words in refusal.partition(": use ")[0] and refusal.endswith(" instead.")


def test_another_version_is_refused_only_if_it_asks(in_sglang):
    usual, refusal = in_sglang.call(f"{START_UP}:settle_on_version", "0.5.20")
    assert usual == ("triton", None)
    assert "SGLang 0.5.20" in refusal and "sglang==1.0.1" in refusal and "\n" not in refusal


def test_an_engine_that_does_not_ask_keeps_its_default_and_imports_no_kernelcat(in_sglang):
    assert in_sglang.call(f"{START_UP}:start_without_asking") == (True, ("fa3", None), [])


def test_a_models_keyword_is_applied_or_refused(in_sglang):
    error, refusal = in_sglang.call(f"{START_UP}:pass_keywords")
    assert error < 1e-4
    assert "rel_bias" in refusal


def test_the_command_serves_on_two_tensor_parallel_ranks(in_sglang):
    graphs = {phase: {"backend": "disabled"} for phase in ("decode", "prefill")}  # mocked graphs hold no collectives
    flags = "--tp-size 2 --disable-custom-all-reduce"
    assert in_sglang.call("tests.engines.sglang.server:serve", flags, graphs=graphs) < 1e-4
    assert in_sglang.output.count("kernelcat is warmed up") == 2
