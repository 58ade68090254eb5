"""Images whose tokens see each other, as `key_bounds`. SGLang builds a dense mask, and for its own backends only."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernelcat.engines.sglang import NAME
from kernelcat.engines.sglang.layers import Layer


def mark_layers(runner: Any, layers: Iterable[Layer]) -> bool:
    """Set `sees_images` in the layers where the model has it so, and return whether there can be any."""
    model = runner.model
    if not hasattr(model, "prepare_attn_masks") or runner.prefill_attention_backend_str != NAME:
        return False
    # Gemma 3 has it in all layers. Some Gemma 4 checkpoints have it, in the layers with a window.
    everywhere = model.config.model_type == "gemma3"
    if not everywhere and getattr(model.config.text_config, "use_bidirectional_attention", None) != "vision":
        return False
    for layer in layers:
        layer.sees_images = everywhere or layer.module.sliding_window_size >= 0
    model.prepare_attn_masks = lambda *args, **kwargs: None  # it would only warn that attention stays causal
    return True


def _spans(inputs: Any) -> Iterator[tuple[int, int]]:
    """The first and last position of each image of a request."""
    for item in inputs.mm_items if inputs is not None else ():
        if item.is_image():
            yield from item.offsets


def bounds_of(batch: Any) -> Tensor:
    """A token sees the keys up to itself, or to the end of its image, as far as this step reaches."""
    bounds, row = np.zeros((len(batch.input_ids), 2), np.int32), 0
    inputs = batch.mm_inputs or ()
    for request, (prefix, count) in enumerate(
        zip(batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, strict=True)
    ):
        ends = bounds[row : row + count, 1]
        ends[:] = np.arange(prefix + 1, prefix + count + 1)
        for first, last in _spans(inputs[request] if request < len(inputs) else None):
            ends[max(first - prefix, 0) : max(last + 1 - prefix, 0)] = min(last + 1, prefix + count)
        row += count
    return torch.from_numpy(bounds).pin_memory().to(batch.seq_lens.device, non_blocking=True)
