"""One attention layer of a model, as calls of kernelcat's ops."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.engines.sglang import refuse
from kernelcat.engines.sglang.pools import Pools
from kernelcat.engines.sglang.steps import ENCODER, ForwardMetadata

attention = get_kernel("attention.attention")
paged_attention = get_kernel("attention.paged_attention")
write_paged_kv = get_kernel("attention.write_paged_kv")

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def attention_modules(model: torch.nn.Module) -> Iterator[tuple[Any, torch.nn.Module]]:
    """Each `RadixAttention` of a model, with the module that holds it."""
    for parent in model.modules():
        # A model that runs through transformers keeps them in a plain dict.
        for child in (*parent.children(), *getattr(parent, "attention_instances", {}).values()):
            if isinstance(child, RadixAttention):
                yield child, parent


def checkpoint_scale(module: Any, name: str) -> float:
    """The `k_scale` or `v_scale`. --quantization-param-path sets the plain attribute, and a checkpoint its twin."""
    scale = getattr(module, name)
    return scale if isinstance(scale, float) else getattr(module, f"{name}_float") or 1.0


def _refuse_unknown_scores(module: Any) -> None:
    features = {
        "Grok's attention temperature": module.xai_temperature_len > 0,
        "a window that is anchored at a request's start": module.window_anchor_at_start,
        f"the position encoding {module.pos_encoding_mode}": module.pos_encoding_mode != "NONE",
        f"the logit capping {module.logit_capping_method}": module.logit_capping_method != "tanh",
    }
    for feature, used in features.items():
        if used:
            refuse(feature)


class RadixLayer:
    """What stays the same in every call of one `RadixAttention`, which `parent` holds.

    Attributes:
        latent: whether its cache holds MLA's latent rows.
        expanded: whether it is MLA's prefill, which gets whole keys and values from the model and reads no cache.
        sees_images: whether the tokens of an image see each other in this layer.
        sinks: those that the model will pass, for the warm-up.
        writer: the module that writes its cache, and so decides the scales.
    """

    def __init__(self, module: Any, parent: torch.nn.Module | None, runner: Any, pools: Pools) -> None:
        _refuse_unknown_scores(module)
        self.module, self.writer, self._pools, self.sees_images = module, module, pools, False
        parameters = () if parent is None else parent.named_parameters(recurse=False)
        self.sinks = next((value for name, value in parameters if "sink" in name and value.dim() == 1), None)
        stored = pools.router.layer(module.layer_id)
        self.latent, self.cache_dtype = pools.holds_latents(module.layer_id), stored.key().dtype
        self.expanded = self.latent and module.qk_head_dim != stored.key().shape[-1]
        if self.cache_dtype not in (runner.dtype, *_FP8):
            refuse(f"a {self.cache_dtype} cache in a {runner.dtype} model", "--kv-cache-dtype auto or fp8_e4m3")

        # The transformers wrapper marks the layers of an encoder as cross attention too.
        self.cross = module.is_cross_attention and runner.model_config.is_encoder_decoder
        self.pages_name = ENCODER if self.cross else stored.route.sub_pool
        self._encoder = module.is_cross_attention or module.attn_type == AttentionType.ENCODER_ONLY
        self._prefix_lm = module.attn_type == AttentionType.DECODER_BIDIRECTIONAL
        self.window: int = -1 if self.cross or module.sliding_window_size is None else module.sliding_window_size

        self._options: dict[str, Any] = {"logit_cap": module.logit_cap or 0.0, "window_left": self.window}
        if module.use_irope and type(runner.model).__name__.startswith("Llama4"):
            self._options["chunk_size"] = runner.attention_chunk_size
        if module.out_dtype not in (None, runner.dtype):
            self._options["out_dtype"] = module.out_dtype
        # Baichuan-13B keeps its slopes beside the layer, and only passes them on an NPU.
        if (slopes := getattr(parent, "alibi_slopes", None)) is not None:
            self._options["alibi_slopes"] = slopes.to(runner.device, torch.float32)

    def scales(self) -> dict[str, Any]:
        """A checkpoint's scales describe an fp8 cache, and no other."""
        if self.cache_dtype not in _FP8 or self.expanded:
            return {}
        k_scale = checkpoint_scale(self.writer, "k_scale")
        return {"k_scale": k_scale, "v_scale": k_scale if self.latent else checkpoint_scale(self.writer, "v_scale")}

    def options(self, step: ForwardMetadata, tokens: int | None = None) -> dict[str, Any]:
        """The attention ops' keywords that follow from the layer and the step."""
        # The transformers wrapper only sets the scale as it calls the layer.
        options = {"sm_scale": self.module.scaling, **self._options, **step.options}
        if self._encoder or (self._prefix_lm and step.prompt):
            options |= {"causal": False, "window_right": self.window}
        elif self.sees_images and step.key_bounds is not None:
            options |= {"causal": False, "key_bounds": step.key_bounds[:tokens]}
        return options

    def caches(self) -> tuple[Tensor, Tensor]:
        if not self.latent:
            return self._pools.keys_and_values(self.module)
        latents = self._pools.latents(self.module)
        return latents, latents[..., : self.module.v_head_dim]

    def attend(
        self, q: Tensor, k: Tensor | None, v: Tensor | None, slots: Tensor | None, step: ForwardMetadata, **given: Any
    ) -> Any:
        """Store the keys and values in `slots`, unless that is None, and attend to the cache."""
        (k_cache, v_cache), scales = self.caches(), self.scales()
        if slots is not None and k is not None:
            if len(slots) > len(k):
                slots = slots[: len(k)]
            if self.latent:
                write_paged_kv(None, k_cache, None, slots, k=k, k_scale=scales.get("k_scale"))
            else:
                write_paged_kv(None, k_cache, v_cache, slots, k=k, v=v, **scales)
        tables, lengths, _ = step.pages[self.pages_name]
        batch = tables, step.cu_seqlens_q, lengths, step.max_seqlen_q
        return paged_attention(q, k_cache, v_cache, *batch, **self.options(step, len(q)), **scales, **given)

    def attend_expanded(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_k: Tensor,
        step: ForwardMetadata,
        prefix_chunk: bool,
        **given: Any,
    ) -> tuple[Tensor, Tensor]:
        """The output and the LSE. A `prefix_chunk` lies wholly before the queries, and the model merges the results."""
        options = self.options(step) | given | {"return_lse": True}
        if prefix_chunk:
            options |= {"causal": False, "sinks": None}  # a sink counts once, with the new tokens
        batch = {"cu_seqlens_q": step.cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "max_seqlen_q": step.max_seqlen_q}
        return attention(q, k, v, **batch, **options)


def find_writers(layers: Iterable[RadixLayer]) -> None:
    """A layer that shares an earlier one's cache has its `layer_id`. So has cross attention, which keeps other keys."""
    first: dict[tuple[int, bool], Any] = {}
    for layer in layers:
        if not layer.expanded:
            layer.writer = first.setdefault((layer.module.layer_id, layer.cross), layer.module)
