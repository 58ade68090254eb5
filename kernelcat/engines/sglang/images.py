"""Images whose tokens see each other, as `key_bounds`. SGLang builds a dense mask, and for its own backends only."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from kernelcat.engines.sglang import NAME, compat
from kernelcat.engines.sglang.chunks import TOO_LARGE, image_spans

if TYPE_CHECKING:
    from kernelcat.engines.sglang.layers import RadixLayer


def _has_spans(model_config: Any) -> bool:
    """Gemma 3 has such images, and so do some checkpoints of Gemma 4."""
    both_ways = getattr(model_config.hf_text_config, "use_bidirectional_attention", None) == "vision"
    return model_config.is_multimodal and (both_ways or model_config.hf_config.model_type == "gemma3")


def mark_layers(runner: Any, layers: Iterable[RadixLayer]) -> bool:
    """Set `sees_images` in the layers where the model has it so, and return whether there can be any."""
    if runner.prefill_attention_backend_str != NAME or not _has_spans(runner.model_config):
        return False
    for layer in layers:  # Gemma 4 keeps its layers without a window causal
        layer.sees_images = runner.model_config.hf_config.model_type == "gemma3" or layer.window >= 0
    compat.skip_dense_masks(runner.model)
    compat.keep_images_whole()
    return True


def bounds_of(batch: Any) -> Tensor:
    """A token sees the keys up to itself, or to the end of its image."""
    bounds, row = np.zeros((len(batch.input_ids), 2), np.int32), 0
    inputs = batch.mm_inputs or ()
    for request, (prefix, count) in enumerate(
        zip(batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, strict=True)
    ):
        ends = bounds[row : row + count, 1]
        ends[:] = np.arange(prefix + 1, prefix + count + 1)
        for first, last in image_spans(inputs[request] if request < len(inputs) else None):
            ends[max(first - prefix, 0) : max(last + 1 - prefix, 0)] = last + 1
            if first < prefix + count <= last:
                raise ValueError(TOO_LARGE)
        row += count
    return torch.from_numpy(bounds).pin_memory().to(batch.seq_lens.device, non_blocking=True)
