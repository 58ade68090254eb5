"""Serving tiny models in vLLM, and measuring how far its logits are from those of transformers in fp32.

Each public function returns a dictionary. Its `error` is the worst row's distance from transformers, and its `control`
that from a model which attends otherwise. `ops` and `replays` say which of kernelcat's ops and how many graphs ran,
and `new_kinds_of_call` which calls on a cache were unlike all those of the start-up.
"""

import contextlib
import importlib
import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.llama import modeling_llama
from vllm import LLM, PoolingParams, SamplingParams

import kernelcat
import kernelcat.kernels.triton  # speeds up Triton's interpreter, in which vLLM's own kernels run
from benchmarks.serving.drivers.vllm import set_mla_scale, with_fp8_scales
from benchmarks.serving.judgement import distance
from benchmarks.serving.models import Model
from benchmarks.serving.weights import write_model
from benchmarks.serving.workload import TINY_PROBE
from kernelcat.engines.vllm import kernels
from tests.engines.vllm import checkpoints, experts

SETTINGS = {
    "attention_backend": "KERNELCAT",
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "block_size": 16,
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 48,
    "max_logprobs": -1,
    "kv_cache_memory_bytes": 4 << 20,
    "gpu_memory_utilization": 0.02,
    "enable_prefix_caching": True,
    "kernel_config": dict.fromkeys(("enable_flashinfer_autotune", "enable_cutedsl_warmup", "enable_jit_warmup"), False),
}
_GREEDY = {"temperature": 0, "max_tokens": TINY_PROBE.new_tokens, "ignore_eos": True, "detokenize": False}


_kinds_of_call = set()


def _noting(kernel):
    """Note of each call what decides the kernel that a GPU would compile for it."""

    def described(name, x):
        if isinstance(x, torch.Tensor):
            return name, x.dtype, x.data_ptr() % 16 if name != 3 else 0  # but for the slots
        if name == "max_seqlen_q":  # a recurrent op compiles for all lengths at once
            return name
        return name, x > 1 if isinstance(name, int) and isinstance(x, int) else x

    def call(*args, **kwargs):
        _kinds_of_call.add(frozenset(described(*argument) for argument in (*enumerate(args), *kwargs.items())))
        return kernel(*args, **kwargs)

    return call


_ON_A_CACHE = """paged_attention write_paged_kv causal_conv1d gated_delta_rule mamba2 write_index_keys select_keys
write_fp8_rows sparse_attention"""
for _op in _ON_A_CACHE.split():
    setattr(kernels, _op, _noting(getattr(kernels, _op)))


def start(folder, graphs, sizes=(4, 48), compiled=False, **settings):
    """If `compiled`, torch.compile traces the model and cuts it at attention, but generates no code."""
    config = (folder / "config.json").read_text()
    if "GptOss" in config:
        experts.install()
    if "Qwen3Next" in config:
        experts.do_without()
    if "index_topk" in config:
        # vLLM builds no indexer without DeepGEMM, which its wheel bundles. It is absent here, so a call would fail.
        importlib.import_module("vllm.model_executor.layers.sparse_attn_indexer").has_deep_gemm = lambda: True
    compilation = {"mode": 3 if compiled else 0, "backend": "eager", "custom_ops": ["none"], "cudagraph_mode": graphs}
    compilation |= {} if graphs == "NONE" else {"cudagraph_capture_sizes": list(sizes)}
    return LLM(str(folder), compilation_config=compilation, **SETTINGS | settings)


def _oracle(folder):
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


@contextlib.contextmanager
def _watched():
    facts, graph = {}, torch.cuda.CUDAGraph
    before, at_start_up = getattr(graph, "replays", 0), set(_kinds_of_call)
    with kernelcat.trace() as calls:
        yield facts
    facts["ops"] = {spec.op.removeprefix("attention.") for spec, _, _ in calls.served}
    facts["new_kinds_of_call"] = _kinds_of_call - at_start_up
    facts["replays"] = getattr(graph, "replays", 0) - before


def _generate(llm, batches, **sampling):
    sampling = SamplingParams(**_GREEDY | sampling, logprobs=-1)
    with _watched() as facts:
        results = [result for batch in batches for result in llm.generate(batch, sampling, use_tqdm=False)]
    return results, facts | {"cached_tokens": sum(result.num_cached_tokens for result in results)}


def _logits(result):
    return torch.tensor([[row[token].logprob for token in sorted(row)] for row in result.outputs[0].logprobs])


@torch.no_grad()
def _error(results, forward):
    """`forward(index, tokens)` gives a request's logits at every position."""
    errors = []
    for index, result in enumerate(results):
        prompt, answer = list(result.prompt_token_ids), list(result.outputs[0].token_ids)
        expected = forward(index, torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
        errors.append(distance(*(x - x.mean(-1, keepdim=True) for x in (_logits(result), expected))).worst_row)
    return float(torch.tensor(errors).max())


def _folder(model):
    if isinstance(model, Model):
        return write_model(model, Path("model").resolve(), tiny=True)
    return getattr(checkpoints, model)()


def _probe():
    """Chunked prompts among decodes, and then prompts whose starts are cached."""
    return [[{"prompt_token_ids": prompt} for prompt in batch] for batch in TINY_PROBE.batches(checkpoints.VOCABULARY)]


def _round_llama_to_fp8(k_scale, v_scale):
    """Make transformers' Llama attend with the queries, keys and values that an fp8 cache leaves."""
    plain = modeling_llama.eager_attention_forward

    def attend(module, q, k, v, *args, **kwargs):
        scaled = (q, 1), (k, k_scale), (v, v_scale)
        return plain(module, *((x / by).to(torch.float8_e4m3fn).float() * by for x, by in scaled), *args, **kwargs)

    modeling_llama.eager_attention_forward = attend


def _round_index_keys_to_fp8(oracle):
    """Make transformers' indexer score the keys that vLLM's index cache leaves."""
    modeling = sys.modules[type(oracle).__module__]
    plain = modeling.prepare_indexer_keys

    def rounded(k, *args, **kwargs):
        scale = (k.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
        return plain((k / scale).to(torch.float8_e4m3fn).float() * scale, *args, **kwargs)

    modeling.prepare_indexer_keys = rounded


def _to_the_end_of_the_context():
    """Requests whose last steps would draft past the end of their block tables."""
    most, rng = SETTINGS["max_model_len"], np.random.default_rng(0)
    return [{"prompt_token_ids": rng.integers(3, 240, most - room).tolist()} for room in (1, 3, 4)]


def _drafting(draft, **more):
    """`draft` is a `Model`, or a method that needs none."""
    if isinstance(draft, Model):
        more |= {"model": str(write_model(draft, Path("draft").resolve(), tiny=True)), "method": "draft_model"}
        more["draft_decode_context_parallel_size"] = 1
    return {"speculative_config": {"method": draft, "num_speculative_tokens": 2} | more, "disable_log_stats": False}


def _draft_counts(llm):
    counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    return {name: counts[f"vllm:spec_decode_num_{name}"] for name in ("draft_tokens", "accepted_tokens")}


def text(model, graphs, draft=None, prefix_chunk=None, to_the_end=False, last_step_reports=False, **settings):
    """`model` is a `Model`, or names a function in `checkpoints`. MLA expands `prefix_chunk` cached tokens at once."""
    folder = _folder(model)
    if draft:
        settings |= _drafting(draft)
    if prefix_chunk:
        from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder

        MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size = staticmethod(lambda _: prefix_chunk)
    served = folder
    if settings.get("kv_cache_dtype") == "fp8":
        model = with_fp8_scales(model)
        served = write_model(model, Path("fp8").resolve(), tiny=True)
        set_mla_scale(model.kv_scales[0])
    llm = start(served, graphs, **settings)
    results, facts = _generate(llm, _probe() + [_to_the_end_of_the_context()] * to_the_end)
    if last_step_reports:
        from tests.engines.mock_graphs import error_after_a_report

        one_step = {"prompt_token_ids": [5, 6]}, SamplingParams(**_GREEDY | {"max_tokens": 1})
        facts["reported"] = error_after_a_report(lambda: llm.generate(*one_step, use_tqdm=False))
    if draft:
        facts |= _draft_counts(llm)
    if settings.get("tensor_parallel_size"):
        llm.llm_engine.engine_core.shutdown()
    if served != folder:
        _round_llama_to_fp8(*model.kv_scales)
    oracle = _oracle(folder)
    if hasattr(oracle.config, "index_topk"):
        _round_index_keys_to_fp8(oracle)
    return facts | {"error": _error(results, lambda _, tokens: oracle(tokens))}


def text_without_profiling(*args):
    """As a worker starts when elastic scaling adds it to a running server."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    GPUModelRunner.profile_run = lambda *_, **__: None
    return text(*args)


def conversations(model, graphs, draft, **settings):
    """Two turns in a hybrid model, whose states vLLM caches every 64 tokens.

    Two answers cross that boundary, and one prompt does so within a step. Their second turns resume from there.
    vLLM accepts a fixed share of the drafts, whatever they are, so that steps continue from each of the draft's states.
    """
    folder, rng = _folder(model), np.random.default_rng(0)
    settings |= _drafting(draft, rejection_sample_method="synthetic", synthetic_acceptance_rates=[0.8, 0.5])
    llm = start(folder, graphs, max_num_batched_tokens=80, seed=0, **settings)
    prompts = [{"prompt_token_ids": rng.integers(3, 240, length).tolist()} for length in (70, 1, 60, 61)]
    first, facts = _generate(llm, [prompts], max_tokens=9)
    histories = [{"prompt_token_ids": [*x.prompt_token_ids, *x.outputs[0].token_ids]} for x in first]
    second, later = _generate(llm, [histories], max_tokens=2)
    facts["new_kinds_of_call"] |= later["new_kinds_of_call"]
    facts["cached_tokens"] = [result.num_cached_tokens for result in second]
    oracle = _oracle(folder)
    return facts | _draft_counts(llm) | {"error": _error(first + second, lambda _, tokens: oracle(tokens))}


def images(graphs, **settings):
    """Requests with one image, two and none. The control is causal within images too."""
    folder, rng = checkpoints.gemma3_with_images(), np.random.default_rng(0)
    pictures = [[Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)) for _ in range(n)] for n in (1, 2, 0)]
    words = lambda count: rng.integers(3, 240, count).tolist()  # noqa: E731
    image = [checkpoints.BEGIN_IMAGE]
    prompts = [words(3) + image + words(2), words(25) + image + words(4) + image + words(1), words(7)]
    requests = [
        {"prompt_token_ids": prompt} | ({"multi_modal_data": {"image": own}} if own else {})
        for prompt, own in zip(prompts, pictures, strict=True)
    ]
    towers = {"mm_encoder_attn_backend": "TORCH_SDPA", "limit_mm_per_prompt": {"image": 2}, "skip_mm_profiling": True}
    results, facts = _generate(start(folder, graphs, skip_tokenizer_init=False, **towers, **settings), [requests])
    oracle, pixels = _oracle(folder), transformers.AutoProcessor.from_pretrained(folder).image_processor

    def forward(index, tokens, spans=True):
        given = {"pixel_values": pixels(pictures[index], return_tensors="pt").pixel_values} if pictures[index] else {}
        return oracle(tokens, token_type_ids=(tokens == checkpoints.IMAGE).long() * spans, **given)

    return facts | {"error": _error(results, forward), "control": _error(results, lambda *x: forward(*x, False))}


def speech(graphs, **settings):
    """The control hears another request's sound."""
    folder, rng = checkpoints.whisper(), np.random.default_rng(0)
    sounds = [np.sin(np.cumsum(np.repeat(rng.uniform(0, 3, 20), 800))).astype(np.float32) for _ in range(3)]
    requests = [
        {
            "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (sound, 16000)}},
            "decoder_prompt": {"prompt_token_ids": [3, *rng.integers(4, 256, count).tolist()]},
        }
        for sound, count in zip(sounds, (0, 60, 5), strict=True)
    ]
    settings |= {"mm_encoder_attn_backend": "TORCH_SDPA", "max_num_batched_tokens": 128, "enable_prefix_caching": False}
    results, facts = _generate(start(folder, graphs, skip_tokenizer_init=False, **settings), [requests])
    oracle, extract = _oracle(folder), transformers.AutoFeatureExtractor.from_pretrained(folder)
    features = [extract(sound, sampling_rate=16000, return_tensors="pt").input_features for sound in sounds]
    error, control = (_error(results, lambda i, x, n=n: oracle(features[i - n], decoder_input_ids=x)) for n in (0, 1))
    return facts | {"error": error, "control": control}


def embeddings(graphs, **settings):
    """Each token's embedding, in a batch of prompts on both sides of the window's length."""
    folder, generator = checkpoints.modernbert(), torch.Generator().manual_seed(0)
    prompts = [torch.randint(3, 256, (1, length), generator=generator) for length in (1, 5, 37)]
    pooling = {"runner": "pooling", "pooler_config": {"task": "token_embed"}, "enable_prefix_caching": False}
    llm = start(folder, graphs, max_model_len=48, skip_tokenizer_init=False, **pooling, **settings)
    requests = [{"prompt_token_ids": prompt[0].tolist()} for prompt in prompts]
    with _watched() as facts:
        results = llm.encode(requests, PoolingParams(), pooling_task="token_embed", use_tqdm=False)
    oracle = _oracle(folder)
    with torch.no_grad():
        expected = torch.cat([oracle(prompt).last_hidden_state[0] for prompt in prompts])
    found = torch.cat([result.outputs.data.float().cpu() for result in results])
    return facts | {"error": distance(found, torch.nn.functional.normalize(expected, dim=-1)).worst_row}
