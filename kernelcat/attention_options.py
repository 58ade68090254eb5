"""The keywords that `paged_attention` and `attention` share, declared once for their references and their launchers.

The docstring of `AttentionOptions` says what they mean, and becomes the second half of that of `paged_attention`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar, get_type_hints

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


class AttentionOptions(NamedTuple):
    """
    Positions. A key's position `j` is its place, and query `i` has `p = length - n + i`. With `position_offsets [T]`,
    each in `0 .. n - 1`, new token `i` is at `length - n + offset` instead, both as a query and as the key at place
    `length - n + i`; the length is then 0 or at least `n`. Divisions round down, also where `p` is negative.

    Key `j` is visible to head `h` if all of these hold:
    - `causal`: `j <= p`.
    - `window_left >= 0`: `j >= p - window_left` or `j < sink_tokens`.
    - `window_right >= 0`: `j <= p + window_right`.
    - `key_bounds`, any integers `[T, 2]`: `start <= j < end`, for the query's `(start, end)`.
    - `chunk_size > 0`: `j // chunk_size == p // chunk_size`.
    - `custom_mask`, bool `[B or 1, Hq or 1, >= max_seqlen_q, >= length]`: its entry `[b, h, i, x]`.
    - `tree_mask`, int32 `[T, words]`: if the key is new token `t < 32 * words`, bit `t % 32` of the query's word
      `t // 32`. Cached keys and later new tokens are not restricted, so a long prefill joins a batch of trees with rows
      of -1.
    - `block_sparse = (size, local_blocks, vertical_stride, head_step)`: `abs(p // size - j // size) < local_blocks`, or
      `(j // size + h * head_step + 1) % vertical_stride == 0`.

    A score is the dot product of query and key. With `qv [T, Hq, Dv]`, that of `qv` and the value is added, as in MLA
    with separate latent and rotary caches; this excludes quantised caches, `k_scale`, `v_scale` and `shift_cos_sin`. It
    is then taken through these steps in order:
    - `sm_scale` multiplies it; None means `D ** -0.5`, or with `qv`, `(D + Dv) ** -0.5`.
    - `logn_length`: it is multiplied by `max(1, log(p + 1) / log(logn_length))`.
    - `logit_cap`: it becomes `cap * tanh(score / cap)`.
    - `alibi_slopes [Hq]` or `[B, Hq]`: `slope * abs(j - p)` is subtracted.
    - `relative_bias`, shaped and indexed like `custom_mask`, is added, and may hold -inf. With
      `relative_max_distance > 0` it is `[Hq, buckets]` instead, indexed by T5's bucket of `j - p`, which is two-sided
      unless `causal`.
    `sinks [Hq]` then joins the denominator and the LSE, once.

    `shift_cos_sin [rows, R]` holds cosines, then sines, as for `apply_rope`. Queries and keys then come unrotated, and
    their first R features are turned here, in halves if `shift_is_neox` and otherwise in neighbouring pairs. With no
    window, each is turned by its position. With one, StreamingLLM's evicted tokens do not count: a sink token is turned
    by `j` and its query by `min(p, sink_tokens + window_left)`; any other key by `j - e` and its query by `p - e`,
    where `e = max(length - n - window_left - sink_tokens, 0)`. The table needs `length - e` rows. A negative `p` reads
    row 0. No other option sees this shift. `shift_is_neox` only qualifies the table, and does nothing without one.

    Formats. A value is the stored number times its scale: a positive number, or a tensor with one element, or one for
    each KV head, or for `q_scale` also for each query head. A 2-D tensor has such a row for each request. Caches have
    the dtype of `q`, or int8, e4m3 or e5m2, or are NVFP4: uint8 of half the width, the even element in the low nibble,
    with e4m3 `k_block_scales` and `v_block_scales` in the caches' layout, one for each 16 elements. A `q` in e4m3 asks
    for fp8 matmuls, which may round the softmax weights to e4m3; it needs an fp8 cache, and excludes `shift_cos_sin`.

    The output is divided by `out_scale` and stored in `out`, or a new tensor of `out_dtype`: by default that of `q`, or
    bfloat16 for e4m3. fp8 saturates. With e4m3 `out_block_scales [T, Hq, Dv / 16]`, which is written, the output is
    NVFP4. With `out_scales_swizzled` those scales are the matrix `[T, Hq * Dv / 16]`, padded to multiples of 128 and 4,
    and stored in the tiles of 128 by 4 that NVFP4 matmuls read. Its padding is left as it is.
    """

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
    # A new option goes last, since a program saved by `torch.export` passes them all by position.


# Keywords of `paged_attention` alone, each with the option that it follows in those saved programs.
_FOLLOWS = {"cache_capacity": "block_sparse", "cache_indirection": "q_scale"}


def takes_attention_options(function: _Function) -> _Function:
    """Show the options in the signature of a function that takes them as `**options`."""
    signature = inspect.signature(function)
    *own, _options = signature.parameters.values()
    parameters = [parameter for parameter in own if parameter.name not in _FOLLOWS]
    for name, annotation in get_type_hints(AttentionOptions).items():
        default = AttentionOptions._field_defaults[name]
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation))
        parameters += (parameter for parameter in own if _FOLLOWS.get(parameter.name) == name)
    vars(function)["__signature__"] = signature.replace(parameters=parameters)
    return function


def with_options(arguments: Mapping[str, Any]) -> SimpleNamespace:
    """From the `locals()` of such a function, all its arguments by name. An unknown keyword raises a TypeError."""
    own = dict(arguments)
    options = AttentionOptions(**own.pop("options"))
    return SimpleNamespace(**own, **options._asdict())
