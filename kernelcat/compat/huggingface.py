"""Our patch of transformers. Importing this module imports transformers."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

from transformers.generation.continuous_batching import ContinuousBatchingManager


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
