"""transformers' own model, one request at a time, as a peer that shares no kernel with an engine.

An engine's attention backends all run the same recurrent kernels, so two of them do not round independently on a hybrid
model. A setup's option `fp32` computes in that dtype instead of the checkpoint's.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch

from benchmarks.serving.driver import Generation, Launch


def _as_fp8(x: torch.Tensor) -> torch.Tensor:
    """The scale is a power of two, as in the engines' index caches. It suits numbers that come from a layer norm."""
    return ((32 * x).to(torch.float8_e4m3fn).float() / 32).to(x.dtype)


def _round_index_keys(model: Any) -> None:
    """Make DeepSeek-V3.2's indexer score keys in fp8, as the engines do, or it would choose other keys than they."""
    modeling, rotary = sys.modules[type(model).__module__], model.config.qk_rope_head_dim
    rotate = modeling.apply_rotary_pos_emb  # only the indexer uses this form of RoPE

    def rotate_and_round(*args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        q, k = rotate(*args, **kwargs)
        return q, _as_fp8(k)

    def round_the_rest(norm: Any, inputs: Any, k: torch.Tensor) -> torch.Tensor:
        return torch.cat([k[..., :rotary], _as_fp8(k[..., rotary:])], -1)

    vars(modeling)["apply_rotary_pos_emb"] = rotate_and_round
    for layer in model.model.layers:
        layer.self_attn.indexer.k_norm.register_forward_hook(round_the_rest)


class TransformersModel:
    """The part of an `Engine` that a comparison uses."""

    def __init__(self, launch: Launch) -> None:
        from transformers import AutoModelForCausalLM

        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a kernel for each new length
        dtype = torch.float32 if launch.setup.options.get("fp32") else "auto"
        model: Any = AutoModelForCausalLM.from_pretrained(launch.folder, dtype=dtype, experts_implementation="eager")
        self._model = model.to("cuda" if torch.cuda.is_available() else "cpu")
        # Chunks bound the memory for scores. A recurrent layer gets the whole prompt, as `generate` would give it.
        is_hybrid = "linear_attention" in (getattr(model.config, "layer_types", None) or ())
        self._step_tokens = launch.limits.context if is_hybrid else launch.limits.step_tokens // 4
        if hasattr(model.config, "index_topk"):
            _round_index_keys(model)

    @torch.no_grad()
    def _answer(self, prompt: list[int], new_tokens: int) -> Generation:
        cache, waiting, tokens, logits = None, prompt, [], []
        for _ in range(new_tokens):
            for step in torch.tensor([waiting], device=self._model.device).split(self._step_tokens, 1):
                output = self._model(step, past_key_values=cache, use_cache=True, logits_to_keep=1)
                cache = output.past_key_values
            logits.append(output.logits[0, -1])
            tokens += (waiting := [int(logits[-1].argmax())])
        return Generation(tokens, torch.stack(logits))

    def generate(self, prompts: Sequence[list[int]], new_tokens: int) -> list[Generation]:
        return [self._answer(prompt, new_tokens) for prompt in prompts]

    def facts(self) -> dict[str, Any]:
        return {"backend": type(self._model).__name__, "dtype": str(self._model.dtype)}


start = TransformersModel
