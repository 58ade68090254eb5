"""Our patches of transformers. Importing this module imports transformers."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Collection
from typing import Any

from transformers.generation.continuous_batching import ContinuousBatchingManager

_DROP_KEYWORDS = ("falcon", "nemotron", "stablelm")


def admit(names: Collection[str]) -> None:
    """Keep the manager from replacing these implementations with FlashAttention, or refusing them by name."""
    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn
    if getattr(switch, "admitted", None) == names:
        return

    @functools.wraps(switch)
    def switch_others(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation not in names:
            switch(manager, model, *args, **kwargs)

    switch_others.admitted = names  # type: ignore[attr-defined]
    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch_others  # type: ignore[method-assign, assignment]


def pass_on_token_counts(names: Collection[str]) -> None:
    """Have MiniMax-M3's sparse layers give these implementations their mask, as the keyword `token_counts`.

    It is a running count of the tokens that are not padding. The layers keep it from all but eager attention and SDPA.
    """
    try:
        from transformers.models.minimax_m3_vl.modeling_minimax_m3_vl import MiniMaxM3VLAttention
    except ImportError:
        return
    forward = MiniMaxM3VLAttention.forward
    if getattr(forward, "admitted", None) == names:
        return

    @functools.wraps(forward)
    def forward_with_counts(
        layer: Any, hidden_states: Any, position_embeddings: Any, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if layer.config._attn_implementation in names and getattr(attention_mask, "ndim", None) == 2:
            kwargs["token_counts"] = attention_mask
        return forward(layer, hidden_states, position_embeddings, attention_mask, *args, **kwargs)

    forward_with_counts.admitted = names  # type: ignore[attr-defined]
    MiniMaxM3VLAttention.forward = forward_with_counts  # type: ignore[method-assign]


def pass_on_window_mask(names: Collection[str]) -> None:
    """Have DeepSeek-V4's compressing layers give these implementations their mask, as the keyword `window_mask`.

    A layer appends a column to its mask for each compressed entry. It gets a mask without columns to append them to.
    """
    try:
        from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Attention
    except ImportError:
        return
    forward = DeepseekV4Attention.forward
    if getattr(forward, "admitted", None) == names:
        return

    @functools.wraps(forward)
    def forward_with_window(
        layer: Any,
        hidden_states: Any,
        position_embeddings: Any,
        position_ids: Any,
        attention_mask: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        by_kind = isinstance(attention_mask, dict)  # In transformers 5.17 it is the one mask.
        window = attention_mask["sliding_attention"] if by_kind else attention_mask
        if layer.config._attn_implementation in names and layer.compressor is not None and window is not None:
            kwargs["window_mask"] = window
            empty = hidden_states.new_empty(hidden_states.shape[0], 1, hidden_states.shape[1], 0)
            attention_mask = {**attention_mask, "sliding_attention": empty} if by_kind else empty
        return forward(layer, hidden_states, position_embeddings, position_ids, attention_mask, *args, **kwargs)

    forward_with_window.admitted = names  # type: ignore[attr-defined]
    DeepseekV4Attention.forward = forward_with_window  # type: ignore[method-assign]


def refuse_dropped_offsets(names: Collection[str]) -> None:
    """Have the models that hand no keywords on to attention refuse `cu_seq_lens_q` under these implementations."""

    def refusing(forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def checked(model: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("cu_seq_lens_q") is not None and model.config._attn_implementation in names:
                raise NotImplementedError(
                    f"{type(model).__name__} does not hand cu_seq_lens_q on to attention: leave the offsets out, and "
                    "mark the sequences in position_ids with use_cache=False"
                )
            return forward(model, *args, **kwargs)

        checked.admitted = names  # type: ignore[attr-defined]
        return checked

    for model_type in _DROP_KEYWORDS:
        module = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
        for owner in (getattr(module, name) for name in module.__all__):
            if "forward" in vars(owner) and getattr(owner.forward, "admitted", None) != names:
                owner.forward = refusing(owner.forward)
