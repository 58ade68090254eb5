"""What a model may ask of an attention function that this one cannot give."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

_HONOURED = """
    block_indices cache cu_seq_lens_k cu_seq_lens_q indices is_causal max_length_k max_length_q max_seqlen_k
    max_seqlen_q position_bias read_index sliding_window token_counts window_mask write_index
"""
# A model hands on every keyword that none of its parts took. These are options and inputs of other parts.
_FOR_OTHERS = """
    always_partition cache_params cache_position deepstack_visual_embeds deterministic grid_thw inputs_embeds
    interpolate_pos_encoding labels logits_indices logits_processor_args logits_to_keep merge_sizes mm_token_type_ids
    next_sequence_length num_items_in_batch output_attentions output_hidden_states
    output_hidden_states_before_downsampling output_router_logits padding_cache past_key_values patch_attention_mask
    position_embeddings position_ids return_dict second_per_grid_ts seq_idx shared_kv_states shift_labels spatial_shapes
    tie_last_hidden_states token_type_ids use_cache use_streaming
"""
_INPUTS_OF_OTHERS = ("audio_", "decoder_", "encoder_", "image_", "input_", "pixel_", "video_", "vision_", "visual_")
_KNOWN = frozenset((_HONOURED + _FOR_OTHERS).split())


def refuse(what: str, remedy: str) -> NoReturn:
    raise NotImplementedError(f'attn_implementation="kernelcat" {what}: {remedy}, or use attn_implementation="eager"')


def refuse_training(dropout: float, *inputs: Any) -> None:
    if dropout:
        refuse(f"has no dropout, but got dropout={dropout}", "call model.eval()")
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
        refuse("computes no gradients", "run the model under torch.no_grad() or torch.inference_mode()")


def refuse_keywords(keywords: dict[str, Any], config: Any) -> None:
    for name, value in keywords.items():
        if name not in _KNOWN and value is not None and not name.startswith(_INPUTS_OF_OTHERS):
            refuse(f"does not know the keyword {name!r}, which may change the result", "leave it out")
    if keywords.get("output_attentions", getattr(config, "output_attentions", False)):
        refuse("never forms the attention weights", "leave output_attentions=True out of the call and the config")
    if (keywords.get("cu_seq_lens_q") is None) != (keywords.get("cu_seq_lens_k") is None):
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k: expected both or neither")
    if keywords.get("cu_seq_lens_q") is not None and keywords.get("window_mask") is not None:
        refuse("cannot keep packed sequences apart in a model that compresses their keys together", "pad them")
