"""The attention function that transformers calls in each layer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.compiler import live_settings
from kernelcat.layers.huggingface.batching import write_and_attend
from kernelcat.layers.huggingface.compressed import joined_mask, listed_call, seen_entries
from kernelcat.layers.huggingface.masks import StepMask
from kernelcat.layers.huggingface.ranges import Keywords
from kernelcat.layers.huggingface.refusals import refuse, refuse_keywords, refuse_training
from kernelcat.layers.huggingface.selections import attend_sparsely, sparse_call, tokens_of_blocks
from kernelcat.layers.huggingface.visibility import is_in_tower, layer_calls

_fastest = get_kernel("attention.attention")
_for_any_mask = get_kernel("attention.attention", "triton", name="unsplit")
_merge_state = get_kernel("attention.merge_state_triton")


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: StepMask | Tensor | None = None,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Attend `[batch, heads, tokens, dim]` inputs. Returns `[batch, tokens, heads, dim]`, and no weights.

    `s_aux` has a sink for each head, and `sinks [batch, heads, tokens, 1]` one for each query.
    """
    refuse_keywords(keywords, getattr(module, "config", None))
    if keywords.get("cu_seq_lens_q") is not None and is_in_tower(module):
        del keywords["cu_seq_lens_q"], keywords["cu_seq_lens_k"]
    if "read_index" in keywords and isinstance(attention_mask, Tensor):
        # transformers builds no mask for such a step, so the model has made this one without causality or sequences.
        refuse("cannot apply a model's own mask in continuous batching", "call generate")
    if dropout or torch.is_grad_enabled():
        tables = attention_mask, keywords.get("position_bias"), keywords.get("window_mask")
        refuse_training(dropout, query, key, value, s_aux, sinks, *tables)
    q, k, v = _by_token(query, value.dtype), _by_token(key, value.dtype), _by_token(value, value.dtype)
    if q.shape[0] != k.shape[0]:  # Eager attention lets one row, such as learned queries, serve the whole batch.
        rows = max(q.shape[0], k.shape[0])
        q, k, v = (x.repeat(rows, 1, 1, 1) if x.shape[0] == 1 else x for x in (q, k, v))
    scoring: Keywords = {"sm_scale": scaling}
    if softcap is not None:
        scoring["logit_cap"] = softcap
    if s_aux is not None:
        scoring["sinks"] = s_aux
    if sinks is not None:
        scoring["return_lse"] = True

    if keywords.get("block_indices") is not None:
        keywords["indices"] = tokens_of_blocks(module, k.shape[1], keywords)
    if "read_index" in keywords and keywords.get("cache") is not None:
        return _finish(write_and_attend(module, q, k, v, keywords, scoring), q, sinks), None
    if (window := keywords.get("window_mask")) is not None:
        assert isinstance(attention_mask, Tensor)
        seen = seen_entries(window, attention_mask, k.shape[1])
        plain = softcap is None and keywords.get("position_bias") is None and keywords.get("indices") is None
        if plain and (sparse := listed_call(module, window, seen)) is not None:
            return _finish(attend_sparsely(q, k, v, sparse, scoring), q, sinks), None
        attention_mask = joined_mask(window, seen)
    if softcap is None and (sparse := sparse_call(module, attention_mask, q, k, keywords)) is not None:
        return _finish(attend_sparsely(q, k, v, sparse, scoring), q, sinks), None
    out, calls = None, layer_calls(module, attention_mask, q, k, keywords)
    if "return_lse" in calls[0]:
        merged = _attend_in_parts(q, k, v, calls, scoring)
        return _finish(merged[0] if sinks is None else merged, q, sinks), None
    for call in calls:
        queries, keys, values = (x.flatten(0, 1) if "cu_seqlens_q" in call else x for x in (q, k, v))
        part = _finish(_attention(queries, keys, values, **call, **scoring), q, sinks)
        out = part if out is None else out.add_(part)  # A call leaves the queries of the others 0.
    assert out is not None
    return out, None


def _attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """One row's padding can give the whole batch a `custom_mask`, which must not change the other rows' kernel."""
    return (_for_any_mask if live_settings.batch_invariant else _fastest)(q, k, v, **options)


def _attend_in_parts(q: Tensor, k: Tensor, v: Tensor, calls: list[Keywords], scoring: Keywords) -> Any:
    """The output and the LSE of calls over different keys, with the batch's rows end to end."""
    merged = None
    for call in calls:
        options = {**scoring, **call}
        if merged is not None:
            options.pop("sinks", None)  # A sink counts once.
        keys, values = k, v
        if (order := options.pop("key_order", None)) is not None:
            rows = torch.arange(len(order), device=order.device)[:, None]
            keys, values = k[rows, order], v[rows, order]
        part = [result.flatten(0, 1) for result in _attention(q, keys, values, **options)]
        merged = part if merged is None else _merge_state(*merged, *part)
    return merged


def _by_token(states: Tensor, dtype: torch.dtype) -> Tensor:
    if states.dtype != dtype:  # Under autocast, rotation widens the queries and keys.
        states = states.to(dtype)
    states = states.transpose(1, 2)
    return states if states.stride(3) == 1 else states.contiguous()


def _finish(result: Any, q: Tensor, sinks: Tensor | None) -> Tensor:
    """Give a packed result its batch axis back, and each query's sink its share of the weight."""
    if sinks is None:
        return result if result.ndim == 4 else result.unflatten(0, q.shape[:2])
    out, lse = result
    kept = torch.sigmoid(lse.view(*q.shape[:3], 1) - sinks.transpose(1, 2))
    return (out.view(*q.shape[:3], -1) * kept).to(out.dtype)
