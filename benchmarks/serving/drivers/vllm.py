"""vLLM, with its scheduler and its model in this process.

A setup's options are `graphs` (a `cudagraph_mode`), `cache` (a `kv_cache_dtype`), `drafts` and `batch_invariant`.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from benchmarks.serving.driver import Comparison, Generation, Launch, Setup, in_transformers
from benchmarks.serving.models import (
    CONTROLS,
    DEEPSEEK_V3,
    DEEPSEEK_V32,
    GEMMA3,
    GPT_OSS,
    LLAMA,
    LLAMA_3_8B,
    QWEN3_NEXT,
    Model,
)
from benchmarks.serving.weights import randomise, write_model

OURS, PLAIN_PEERS = "KERNELCAT", ("FLASH_ATTN", "TRITON_ATTN")


def with_fp8_scales(model: Model) -> Model:
    """The scales are not 1, so that a wrong use of them shows. vLLM loads them only if the config declares them."""
    scheme = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}
    declared = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}, "kv_cache_scheme": scheme}
    return replace(model, kv_scales=(0.25, 0.5)).changed(quantization_config=declared)


def set_mla_scale(scale: float) -> None:
    """vLLM 0.36 looks for an MLA layer's scale under a wrong name, and drops it. Set it as the loader would."""
    from vllm.model_executor.layers.attention import MLAAttention

    def finish(layer: Any, finish_loading: Any = MLAAttention.process_weights_after_loading) -> None:
        finish_loading(layer)
        layer._k_scale.fill_(scale)
        layer._k_scale_float = scale

    MLAAttention.process_weights_after_loading = finish


def _comparison(name: str, model: Model, peers: Sequence[str], control_is: str, **options: Any) -> Comparison:
    """Comparisons of one shape share their control."""
    setups = tuple(Setup(peer, model, options) for peer in peers)
    control = Setup("FLASH_ATTN" if peers == PLAIN_PEERS else "FLASH_ATTN_MLA", CONTROLS[model.shape])
    return Comparison(name, Setup(OURS, model, options), setups, control, control_is)


def _beside_transformers(model: Model, peers: Sequence[str], control_is: str) -> Comparison:
    setups = (*(Setup(peer, model) for peer in peers), *in_transformers(model))
    return Comparison(model.shape, Setup(OURS, model), setups, in_transformers(CONTROLS[model.shape])[0], control_is)


_LLAMA = _comparison("llama", LLAMA, PLAIN_PEERS, "other positions")
COMPARISONS = [
    _comparison("deepseek-v3", DEEPSEEK_V3, ("FLASH_ATTN_MLA", "TRITON_MLA"), "other positions"),
    _LLAMA,
    _comparison("gpt-oss", GPT_OSS, PLAIN_PEERS, "no sinks", graphs="FULL"),
    _comparison("gemma3", GEMMA3, PLAIN_PEERS, "another window"),
    _comparison("fp8", with_fp8_scales(LLAMA), PLAIN_PEERS, "other positions", cache="fp8"),
    _comparison("fp8-mla", with_fp8_scales(DEEPSEEK_V3), ("FLASHMLA", "TRITON_MLA"), "other positions", cache="fp8"),
    # Speculation must not change the logits, so its peers run without it.
    replace(_LLAMA, name="speculative", ours=Setup(OURS, LLAMA, {"drafts": 3})),
    _comparison("batch-invariant", LLAMA, PLAIN_PEERS, "other positions", batch_invariant=True),
    # vLLM's backends all run the same recurrent kernels. Its indexer rounds the queries too, and so chooses other keys.
    _beside_transformers(QWEN3_NEXT, ["FLASH_ATTN"], "a faster decay"),
    _beside_transformers(DEEPSEEK_V32, [], "half the keys"),
]
CHAT = [Setup(OURS, LLAMA_3_8B), Setup("FLASH_ATTN", LLAMA_3_8B)]
ATTENTION_KERNELS = r"flash::|FlashAttn|prepare_varlen|reshape_and_cache|unified_attention|reduce_segments"


def _cache_bytes(launch: Launch) -> int:
    """Room for `cache_tokens` in 16 bits. A draft model at most doubles the layers, and states take as much again."""
    config = launch.setup.model.config(launch.tiny)
    if "kv_lora_rank" in config:
        width = config["kv_lora_rank"] + config["qk_rope_head_dim"] + config.get("index_head_dim", 0)
    else:
        width = 2 * config["num_key_value_heads"] * config["head_dim"]
    doubled = "drafts" in launch.setup.options or launch.setup.model.shape == QWEN3_NEXT.shape
    return 2 * width * config["num_hidden_layers"] * (1 + doubled) * launch.limits.cache_tokens


def _graph_sizes(launch: Launch) -> list[int]:
    """Most steps of the chat workload fit a graph. A few sizes suffice for a comparison, and make it pad."""
    sizes = (1, 2, 4, *range(8, 65, 8), 96, 128, 160, 192, 256, 384, 512) if launch.timed else (1, 4, 16, 256)
    per_request = 1 + launch.setup.options.get("drafts", 0)
    return [per_request * size for size in sizes if per_request * size <= launch.limits.step_tokens]


def settings_of(launch: Launch) -> dict[str, Any]:
    setup, limits, options = launch.setup, launch.limits, launch.setup.options
    graphs = {"cudagraph_mode": options.get("graphs", "FULL_AND_PIECEWISE")}
    settings = {
        "model": str(launch.folder),
        "load_format": "auto" if setup.model.weights else "dummy",
        "skip_tokenizer_init": True,
        "attention_backend": setup.backend,
        "attention_config": {"flash_attn_version": 3},  # on an fp8 cache vLLM would take FlashAttention 4
        "compilation_config": graphs | {"cudagraph_capture_sizes": _graph_sizes(launch)},
        "kv_cache_dtype": options.get("cache", "auto"),
        "kv_cache_memory_bytes": _cache_bytes(launch),
        "gpu_memory_utilization": 0.02,  # beside a cache of a given size, only what must be free at the start
        "max_model_len": limits.context,
        "max_num_seqs": limits.requests,
        "max_num_batched_tokens": limits.step_tokens,
        "max_logprobs": -1,
        "enable_prefix_caching": True,
        "distributed_executor_backend": "uni",
        "disable_log_stats": "drafts" not in options,
    }
    if "drafts" in options:
        # The model without its last layer guesses right only some of the time.
        layers = setup.model.config(launch.tiny)["num_hidden_layers"]
        draft = write_model(setup.model.changed(num_hidden_layers=layers - 1), launch.scratch / "draft", launch.tiny)
        speculation = {"method": "draft_model", "model": str(draft), "num_speculative_tokens": options["drafts"]}
        settings["speculative_config"] = speculation
    return settings


def _logits(positions: Sequence[Mapping[int, Any]]) -> torch.Tensor:
    return torch.tensor([[position[token].logprob for token in range(len(position))] for position in positions])


class VllmEngine:
    def __init__(self, launch: Launch) -> None:
        from vllm import LLM

        self._launch, self._llm = launch, LLM(**settings_of(launch))
        if not launch.setup.model.weights:
            self._llm.apply_model(randomise)
        self._compiled = _count_compilations()
        self._changed_by_the_batch: int | None = None

    def _sampling(self, new_tokens: int, **more: Any) -> Any:
        from vllm import SamplingParams

        return SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, **more)

    def _generate(self, prompts: Sequence[list[int]], new_tokens: int) -> list[Generation]:
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = self._llm.generate(requests, self._sampling(new_tokens, logprobs=-1), use_tqdm=False)
        return [Generation(list(x.token_ids), _logits(x.logprobs)) for result in results for x in result.outputs]

    def generate(self, prompts: Sequence[list[int]], new_tokens: int) -> list[Generation]:
        together = self._generate(prompts, new_tokens)
        if self._launch.setup.options.get("batch_invariant"):
            # Each request again: alone, with no cached prefix, and so cut into other steps.
            changed = 0
            for prompt, first in zip(prompts, together, strict=True):
                self.forget()
                changed += not torch.equal(self._generate([prompt], new_tokens)[0].logits, first.logits)
            self._changed_by_the_batch = changed + (self._changed_by_the_batch or 0)
        return together

    def submit(self, request: int, prompt: list[int], new_tokens: int) -> None:
        from vllm.sampling_params import RequestOutputKind

        sampling = self._sampling(new_tokens, output_kind=RequestOutputKind.DELTA)
        self._llm.llm_engine.add_request(str(request), {"prompt_token_ids": prompt}, sampling)

    def step(self) -> Mapping[int, Sequence[int]]:
        return {int(result.request_id): result.outputs[0].token_ids for result in self._llm.llm_engine.step()}

    def forget(self) -> None:
        engine = self._llm.llm_engine
        while engine.engine_core.engine_core.scheduler.has_requests():  # the scheduler runs a step ahead
            engine.step()
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache")

    def facts(self) -> dict[str, Any]:
        setup, config = self._launch.setup, self._llm.llm_engine.vllm_config.compilation_config
        layers = [layer for layer in config.static_forward_context.values() if hasattr(layer, "attn_backend")]
        backends = sorted({layer.attn_backend.get_name() for layer in layers})
        facts: dict[str, Any] = {"backend": ", ".join(backends), "graphs": config.cudagraph_mode.name}
        faults = {f"the backends were {backends}": backends != [setup.backend]}
        faults["decodes ran without graphs"] = not config.cudagraph_mode.has_full_cudagraphs()
        if setup.model.shape in (QWEN3_NEXT.shape, DEEPSEEK_V32.shape):
            kinds = {type(layer).__name__ for layer in config.static_forward_context.values()}
            facts["our_layers"] = ours = sorted(kind for kind in kinds if kind.startswith("Kernelcat"))
            faults["other recurrent or sparse kernels ran"] = bool(ours) != (setup.backend == OURS)
        if setup.model.kv_scales:
            facts["k_scale"] = scale = float(layers[0]._k_scale)
            faults["the checkpoint's scales were not loaded"] = scale == 1
        if "drafts" in setup.options:
            counts = {metric.name: getattr(metric, "value", 0) for metric in self._llm.get_metrics()}
            facts |= {name: counts[f"vllm:spec_decode_num_{name}"] for name in ("draft_tokens", "accepted_tokens")}
            faults["no draft token was accepted"] = not facts["accepted_tokens"]
        if self._changed_by_the_batch is not None:
            facts["requests_changed_by_the_batch"] = changed = self._changed_by_the_batch
            faults[f"{changed} requests had other bits alone"] = changed > 0 and setup.backend == OURS
        if setup.backend == OURS:
            facts["kernels_compiled_while_serving"] = len(self._compiled)
            faults[f"{self._compiled} compiled while serving"] = bool(self._compiled)
        if found := [fault for fault, happened in faults.items() if happened]:
            raise RuntimeError("; ".join(found))
        return facts


def _count_compilations() -> list[str]:
    """From now on, collects the names of kernelcat's kernels that Triton compiles, or loads from its disk cache."""
    import triton

    names: list[str] = []

    def note(*, fn: Any, **_: Any) -> None:
        if fn.module.startswith("kernelcat."):
            names.append(fn.name)

    triton.knobs.runtime.jit_cache_hook = note
    return names


def start(launch: Launch) -> VllmEngine:
    os.environ |= {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_BATCH_INVARIANT": str(int(launch.setup.options.get("batch_invariant", False))),
        # Piecewise graphs without torch.compile, which would take minutes for each start.
        "VLLM_USE_BREAKABLE_CUDAGRAPH": "1",
        "VLLM_CACHE_ROOT": str(launch.scratch),
        "VLLM_CONFIG_ROOT": str(launch.scratch),
    }
    if launch.setup.model.kv_scales:
        set_mla_scale(launch.setup.model.kv_scales[0])
    return VllmEngine(launch)
