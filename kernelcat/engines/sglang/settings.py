"""SGLang's settings, as it resolves them in the launcher: what kernelcat refuses, and the checks that it passes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import attention_backends_of, model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.configs.model_config import is_deepseek_dsa, is_deepseek_v4, is_minimax_sparse
from sglang.srt.layers.attention.qsa.config import is_qwen_qsa

from kernelcat.engines.sglang import NAME, refuse

ResolutionStep = Callable[[Any], None]

_FLAGS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")
_CACHE_DTYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
_SPECULATION = ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE", "NGRAM")
_DEFAULT = "SGLang's default attention backend"

# The starts of architectures' names. SGLang lists backends for these, because they need sinks, windows or chunks.
_LISTING_BACKENDS = ("GptOss", "Gemma4", "Llama4", "Exaone4", "ExaoneMoE", "ExaoneMoe", "Flint")
# These have sparse attention or masks of their own, or reach into the metadata of one of SGLang's backends.
_TIED_TO_A_BACKEND = ("Step5", "Inkling", "Dots3", "Ernie5_5", "MossVL", "MiniCPMSALA", "UnlimitedOCRV2", "IQuestQ1")


def _architecture(server_args: Any) -> str:
    return (model_config_of(server_args).hf_config.architectures or [""])[0]


def as_triton(server_args: Any, step: ResolutionStep) -> None:
    """Run a step that checks the backend against a closed list of names, all of whose needs kernelcat meets."""
    settings = resolving_view(server_args)
    ours = [flag for flag in _FLAGS if getattr(settings, flag) == NAME]
    declare_resolution(server_args, NAME, **dict.fromkeys(ours, "triton"))
    step(server_args)
    declare_resolution(server_args, NAME, **{flag: NAME for flag in ours if getattr(settings, flag) == "triton"})


def check_flags(server_args: Any, step: ResolutionStep) -> None:
    """Runs first, so that this refusal comes before any of SGLang's own about the same flag."""
    given = resolving_view(server_args)
    if given.kv_cache_dtype not in _CACHE_DTYPES:
        refuse(f"--kv-cache-dtype {given.kv_cache_dtype}", "auto, fp8_e4m3 or fp8_e5m2")
    if given.speculative_algorithm == "FROZEN_KV_MTP":  # SGLang's name for NEXTN or EAGLE with such a draft
        refuse("Gemma 4's assistant as a draft model (FROZEN_KV_MTP)")
    if (given.speculative_algorithm or "EAGLE").upper() not in _SPECULATION:
        refuse(f"--speculative-algorithm {given.speculative_algorithm}", f"one of {', '.join(_SPECULATION)}")
    if given.dcp_size > 1 or given.attn_cp_size > 1 or given.enable_prefill_cp:
        refuse("context parallelism", "--tp-size alone, or --attention-backend fa3")
    if given.enable_two_batch_overlap:
        refuse("--enable-two-batch-overlap", _DEFAULT)
    if given.dllm_algorithm is not None:
        refuse("--dllm-algorithm", _DEFAULT)
    if given.enable_nvidia_megakernel:
        refuse("--enable-nvidia-megakernel", _DEFAULT)
    if given.use_ray:
        refuse("--use-ray, whose workers load no plug-ins", "SGLang's own processes")
    if given.enable_mis:
        refuse("--enable-mis", "--attention-backend flashinfer")
    step(server_args)


def adjust_to_model(server_args: Any, step: ResolutionStep) -> None:
    config, architecture = model_config_of(server_args).hf_config, _architecture(server_args)
    sparse = any(is_such(config) for is_such in (is_deepseek_dsa, is_deepseek_v4, is_minimax_sparse, is_qwen_qsa))
    if sparse or architecture.startswith(_TIED_TO_A_BACKEND):
        refuse(f"the attention of {architecture}", _DEFAULT)
    if architecture == "UnlimitedOCRForCausalLM":  # its layers state no window, yet their cache drops old tokens
        refuse(f"the window of {architecture}, which always keeps the prompt", "--attention-backend fa3")
    if architecture.startswith(_LISTING_BACKENDS):
        as_triton(server_args, step)
    else:
        step(server_args)


def check_outcome(server_args: Any, step: ResolutionStep) -> None:
    """Runs last, on what SGLang has derived from the flags and the model."""
    step(server_args)
    settings = resolving_view(server_args)
    if settings.device != "cuda":
        refuse(f"--device {settings.device}", _DEFAULT)
    for asked, resolved in zip(attention_backends_of(server_args), attention_backends_of(settings), strict=True):
        if asked == NAME != resolved:
            refuse(f"{_architecture(server_args)} with these settings", f"--attention-backend {resolved}")
    if attention_backends_of(settings)[0] == NAME and settings.cuda_graph_config.prefill.backend == "full":
        refuse("prefill graphs that hold the attention", "--cuda-graph-backend-prefill breakable")
    if model_config_of(server_args).is_encoder_decoder:
        # SGLang neither translates an encoder's slots, nor counts them when it gives a decode step a new page.
        if settings.enable_unified_memory:
            refuse("an encoder-decoder model with --enable-unified-memory", "the default memory pool")
        if settings.page_size > 1:
            refuse(f"an encoder-decoder model with --page-size {settings.page_size}", "--page-size 1")
    check_flags(server_args, lambda _: None)
