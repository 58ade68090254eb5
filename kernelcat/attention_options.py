"""The keywords that `paged_attention` and `attention` share, declared once for their references and their launchers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


class AttentionOptions(NamedTuple):
    """The docstring of `paged_attention` says what each of them means."""

    causal: bool = True
    sm_scale: float | None = None
    window_left: int = -1
    chunk_size: int = 0
    sink_tokens: int = 0
    sinks: Tensor | None = None
    logit_cap: float = 0.0
    alibi_slopes: Tensor | None = None
    k_scale: float | Tensor | None = None
    v_scale: float | Tensor | None = None
    out: Tensor | None = None
    return_lse: bool = False
    position_offsets: Tensor | None = None
    logn_length: int = 0
    relative_bias: Tensor | None = None
    relative_max_distance: int = 0
    custom_mask: Tensor | None = None
    tree_mask: Tensor | None = None
    block_sparse: Sequence[int] | None = None
    shift_cos_sin: Tensor | None = None
    shift_is_neox: bool = True
    k_block_scales: Tensor | None = None
    v_block_scales: Tensor | None = None
    q_scale: float | Tensor | None = None
    out_dtype: torch.dtype | None = None
    out_scale: float | Tensor | None = None
    out_block_scales: Tensor | None = None
    window_right: int = -1
    key_bounds: Tensor | None = None
    qv: Tensor | None = None
    out_scales_swizzled: bool = False


def takes_attention_options(function: _Function) -> _Function:
    """Show the options in the signature of a function that takes them as `**options`."""
    signature = inspect.signature(function)
    *own, _options = signature.parameters.values()
    shared = [
        field.replace(kind=field.KEYWORD_ONLY, annotation=field.annotation.__forward_arg__)
        for field in inspect.signature(AttentionOptions).parameters.values()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *shared])
    return function
