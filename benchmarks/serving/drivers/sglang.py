"""What is compared and timed in SGLang, and the flags for it."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from typing import Any

import torch

from benchmarks.serving import weights
from benchmarks.serving.driver import Comparison, Engine, Launch, Setup, in_transformers
from benchmarks.serving.models import CONTROLS, DEEPSEEK_V3, GEMMA3, GPT_OSS, LLAMA, LLAMA_3_8B, QWEN3_NEXT, Model
from benchmarks.serving.workload import PROBE, TINY_PROBE

ATTENTION_KERNELS = (
    r"^_fwd_(grouped_)?kernel|^_?lean_|_verify_|store_kv|set_kv_buffer|kv_indices|num_kv_splits"
    r"|FlashAttnFwd|prepare_varlen_num_blocks"
)
_CONTROL_IS = {
    "llama": "another RoPE base",
    "gpt-oss": "no sinks",
    "gemma3": "half the window",
    "deepseek-v3": "another RoPE base",
    "qwen3-next": "a faster decay",
}
# SGLang only reads a checkpoint's cache scales if it has a quantisation config. This one leaves the weights alone.
_SCALES_ALONE = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": ["self_attn", "mlp"]}
SCALED_LLAMA = replace(LLAMA, kv_scales=(0.04, 0.025)).changed(quantization_config=_SCALES_ALONE)
_FP8 = "--kv-cache-dtype fp8_e4m3"


def drafting(steps: int, branches: int, tokens: int) -> str:
    """The model drafts for itself, so that many drafts are accepted."""
    return (
        f"--speculative-algorithm STANDALONE --speculative-num-steps {steps} --speculative-eagle-topk {branches} "
        f"--speculative-num-draft-tokens {tokens}"
    )


def _comparison(name: str, model: Model, flags: str = "") -> Comparison:
    ours, *peers = (Setup(backend, model, {"flags": flags}) for backend in ("kernelcat", "triton", "fa3"))
    control = Setup("triton", CONTROLS[model.shape], {"flags": ""})
    if model.shape == QWEN3_NEXT.shape:  # both backends run the same recurrent kernels
        peers[1:], control = in_transformers(model), in_transformers(control.model)[0]
    return Comparison(name, ours, tuple(peers), control, _CONTROL_IS[model.shape])


COMPARISONS = (
    _comparison("llama", LLAMA, "--enable-mixed-chunk"),
    _comparison("gpt-oss", GPT_OSS),
    _comparison("gemma3", GEMMA3, "--page-size 16"),
    _comparison("deepseek-v3", DEEPSEEK_V3),
    _comparison("qwen3-next", QWEN3_NEXT, "--enable-mixed-chunk"),
    _comparison("fp8", SCALED_LLAMA, f"{_FP8} --page-size 16"),
    _comparison("fp8-mla", DEEPSEEK_V3, f"{_FP8} --page-size 64"),
    _comparison("chain", LLAMA, drafting(3, 1, 4)),
    _comparison("tree", LLAMA, drafting(3, 4, 12)),
    _comparison("deterministic", LLAMA, "--enable-deterministic-inference"),
)
CHAT = (Setup("kernelcat", LLAMA_3_8B), Setup("triton", LLAMA_3_8B))


def flags_of(launch: Launch) -> list[str]:
    setup, limits = launch.setup, launch.limits
    flags = f"""--attention-backend {setup.backend} --context-length {limits.context} --random-seed 0
        --max-running-requests {limits.requests} --chunked-prefill-size {limits.step_tokens}
        --max-total-tokens {limits.cache_tokens} --mem-fraction-static 0.9 --swa-full-tokens-ratio 1
        --sampling-backend pytorch --grammar-backend none {setup.options.get("flags", "")}""".split()
    flags += ["--model-path", str(launch.folder)]
    if "STANDALONE" in flags:
        flags += ["--speculative-draft-model-path", str(launch.folder)]
    if setup.model.shape == QWEN3_NEXT.shape:
        # The probes resume from states at the ends of chunks. A tiny chunk is too short for the default strategy.
        flags += ["--max-mamba-cache-size", str(10 * limits.requests), "--hybrid-cache-checkpoints-level", "3"]
        flags += ["--mamba-radix-cache-strategy", "no_buffer", "--disable-overlap-schedule"] * launch.tiny
    if not setup.model.weights:
        flags += ["--load-format", "dummy"]
    # Fewer graphs than by default, for a quick start. Full chunks run without one, as MLA's expanded form needs.
    if launch.timed and not launch.tiny:
        sizes = {"prefill": [size << shift for shift in range(8) for size in (16, 24)]}
    else:
        sizes = {"decode": [limits.requests // 4, limits.requests]}
        sizes["prefill"] = [limits.step_tokens // 4, limits.step_tokens // 2]
    graphs = {phase: {"bs": listed, "max_bs": listed[-1]} for phase, listed in sizes.items()}
    return [*flags, "--cuda-graph-config", json.dumps(graphs)]


def start(launch: Launch) -> Engine:
    # Low enough for the probes to reach MLA's expanded form after a prefix, whole and in chunks.
    os.environ["SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD"] = str(launch.limits.step_tokens // 4)
    os.environ["SGLANG_MAX_KV_CHUNK_CAPACITY"] = str(launch.limits.step_tokens * 3 // 2)
    from benchmarks.serving.drivers import sglang_engine

    class Checked(sglang_engine.Engine):
        def facts(self) -> dict[str, Any]:
            return _facts(self, launch)

    engine = Checked(flags_of(launch), launch.scratch, keep_logits=not launch.timed)
    if not launch.setup.model.weights:
        weights.randomise(engine.runner.model)
    return engine


def same_bits_in_any_batch(engine: Any, tiny: bool) -> bool:
    """Each long prompt alone, among the others, and with its prefix cached. All three cut it into other chunks."""
    probe = TINY_PROBE if tiny else PROBE
    prompts = probe.batches(engine.runner.model_config.vocab_size)[0]
    engine.forget()
    together, cached = (engine.generate(prompts, probe.new_tokens) for _ in range(2))
    pairs = list(zip(together, cached, strict=True))
    for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index]))[-3:]:
        engine.forget()
        pairs.append((together[index], *engine.generate([prompts[index]], probe.new_tokens)))
    return all(torch.equal(first.logits, second.logits) for first, second in pairs)


def _facts(engine: Any, launch: Launch) -> dict[str, Any]:
    flags, ours = launch.setup.options.get("flags", ""), launch.setup.backend == "kernelcat"
    backend = type(engine.backend)
    linear = type(getattr(engine.runner.attn_backend, "linear_attn_backend", engine.backend))
    facts = {"backend": backend.__name__, "steps": dict(engine.steps), "cached_tokens": engine.cached_tokens}
    if "STANDALONE" in flags:
        facts["accepted_drafts"] = engine.accepted_drafts
    if ours and "deterministic" in flags:
        facts["same_bits_in_any_batch"] = same_bits_in_any_batch(engine, launch.tiny)
    if ours:
        facts["compiled_while_serving"] = engine.compiled
    layer = next(module for module in engine.runner.model.modules() if hasattr(module, "k_scale_float"))
    faults = {
        "another backend ran": backend.__module__.startswith("kernelcat") != ours,
        "other linear kernels ran": launch.setup.model.shape == QWEN3_NEXT.shape
        and linear.__module__.startswith("kernelcat") != ours,
        "no graph was replayed": not (engine.steps["decode graph"] or engine.steps["target_verify graph"]),
        "no prefix was found in the cache": not engine.cached_tokens,
        "no draft was accepted": facts.get("accepted_drafts") == 0,
        "the checkpoint's scales were not loaded": bool(launch.setup.model.kv_scales)
        and layer.k_scale_float in (None, 1),
        "a request's bits depend on its batch": facts.get("same_bits_in_any_batch") is False,
        "kernelcat compiled while serving": bool(engine.compiled),
    }
    if any(faults.values()):
        raise RuntimeError(f"{', and '.join(fault for fault, found in faults.items() if found)}: {facts}")
    return facts
