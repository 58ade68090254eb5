"""flash-attn's functions, with its signatures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcat.flash_attn.append import Rotary, appending, rotated, with_checked_offsets
from kernelcat.flash_attn.attend import attend, masks, scores
from kernelcat.flash_attn.batch import Keys, Tokens, check_per_request, dense_rows
from kernelcat.flash_attn.faults import Faults


def _table(block_table: Tensor | None, page_table: Tensor | None) -> Tensor | None:
    if block_table is not None and page_table is not None:
        raise ValueError("page_table: expected None, since it is another name for block_table, which is given")
    return page_table if block_table is None else block_table


def _refuse_dropout(dropout_p: Any) -> None:
    """FlashAttention 3 has `softmax_scale` or `seqused_q` in its place, and all later arguments would be misread."""
    if dropout_p is None or (isinstance(dropout_p, Tensor) and dropout_p.dim()) or dropout_p:
        hint = "pass FlashAttention 3's arguments as keywords"
        raise ValueError(f"dropout_p: expected 0, since kernelcat is for inference, got {dropout_p}; {hint}")


def _unstacked(name: str, stacked: Tensor, count: int) -> tuple[Tensor, ...]:
    if stacked.dim() < 4 or stacked.shape[-3] != count:
        raise ValueError(f"{name}: expected shape [..., {count}, heads, dim], got {list(stacked.shape)}")
    return stacked.unbind(-3)


def _forward(
    queries: Tokens,
    longest: int | None,
    used: Tensor | None,
    keys: Keys,
    options: dict[str, Any],
    return_attn_probs: bool,
    return_softmax_lse: bool,
) -> Any:
    faults = Faults("flash_attn_varlen_func")  # The padded functions take no indices.
    out, lse = attend(queries, longest, used, keys, options, bool(return_attn_probs or return_softmax_lse), faults)
    if return_attn_probs:
        return out, lse, queries.rows.new_empty(0)  # without dropout, FlashAttention 2's probabilities are empty too
    return (out, lse) if return_softmax_lse else out


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    attention_chunk: int = 0,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    return_softmax_lse: bool = False,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Any:
    """Attention of `q [B, queries, Hq, D]` over `k` and `v [B, keys, Hkv, D or Dv]`. Returns `[B, queries, Hq, Dv]`.

    Args:
        dropout_p: must be 0.
        causal: anchored bottom-right, like the window and the chunks.
        window_size: how many keys a query sees before and after its own. -1 is all.
        alibi_slopes: `[Hq]` or `[B, Hq]`.
        return_attn_probs: return the output, the LSE `[B, Hq, queries]` and an empty tensor.
        qv: `[B, queries, Hq, Dv]`, whose product with the values joins the scores, as in MLA.
        q_descale, k_descale, v_descale: `[B, Hkv]`. They multiply the stored numbers.
        sinks, s_aux: two names for a score `[Hq]` that joins the softmax's denominator.
        return_softmax_lse: return the output and the LSE, which is +inf for a query that sees no key.
        deterministic, num_splits, pack_gqa, sm_margin: hints for flash-attn's own kernels, which have no effect.
    """
    _refuse_dropout(dropout_p)
    options = masks(causal, window_size, attention_chunk)
    options |= scores(softmax_scale, softcap, alibi_slopes, sinks, s_aux, qv, q_descale, k_descale, v_descale)
    queries, keys = Tokens.checked("q", q), Keys(Tokens.checked("k", k).rows, dense_rows(v))
    return _forward(queries, None, None, keys, options, return_attn_probs, return_softmax_lse)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    page_table: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    attention_chunk: int = 0,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    return_softmax_lse: bool = False,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Any:
    """`flash_attn_func` on packed rows `[tokens, heads, D]`. The LSE is `[Hq, tokens]`.

    Args:
        cu_seqlens_q, cu_seqlens_k: `[B + 1]`, from 0. With None, those tensors are padded as in `flash_attn_func`.
        max_seqlen_k: not needed.
        block_table, page_table: two names for `[B, pages]`. `k` and `v` are then `[pages, page, Hkv, D or Dv]`.
        seqused_q, seqused_k: `[B]`. Only so many of a request's first rows count, and its other queries get 0.
    """
    _refuse_dropout(dropout_p)
    options = masks(causal, window_size, attention_chunk)
    options |= scores(softmax_scale, softcap, alibi_slopes, sinks, s_aux, qv, q_descale, k_descale, v_descale)
    tables = _table(block_table, page_table)
    queries = Tokens.checked("q", q, "cu_seqlens_q", cu_seqlens_q)
    check_per_request(queries.requests, seqused_q=seqused_q, seqused_k=seqused_k)
    if tables is None:
        k = Tokens.checked("k", k, "cu_seqlens_k", cu_seqlens_k).rows
        keys = Keys(k, dense_rows(v), offsets=cu_seqlens_k, lengths=seqused_k)
    else:
        lengths = cu_seqlens_k.diff() if seqused_k is None and cu_seqlens_k is not None else seqused_k
        keys = Keys(k, v, tables=tables, lengths=lengths)
    return _forward(queries, max_seqlen_q, seqused_q, keys, options, return_attn_probs, return_softmax_lse)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    attention_chunk: int = 0,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    scheduler_metadata: Any = None,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Any:
    """Append `k` and `v` to the caches `[rows, tokens, Hkv, D or Dv]` in place, if they are given, and attend.

    Args:
        rotary_cos, rotary_sin: `[positions, R / 2]`. They turn the first R features of `k` and of `q`, from the
            position `rotary_seqlens` or else `cache_seqlens`. Without causality, a window or chunks, all of a request's
            queries have that one position. `rotary_seqlens` only qualifies the tables.
        cache_seqlens: where each request's cached keys end, before this call. None is the whole cache.
        cache_batch_idx: `[B]`, each request's row of the caches, or of the table.
        cache_leftpad: `[B]`, where each request's keys start.
        block_table, page_table: two names for `[B, pages]`. The caches' rows are then pages, of any size.
        cu_seqlens_q, cu_seqlens_k_new: `[B + 1]`, if `q`, or `k` and `v`, are packed.
        scheduler_metadata: not needed.

    The other arguments are those of `flash_attn_func`.
    """
    options = masks(causal, window_size, attention_chunk)
    options |= scores(softmax_scale, softcap, alibi_slopes, sinks, s_aux, qv, q_descale, k_descale, v_descale)
    tables, write = _table(block_table, page_table), None
    queries = Tokens.checked("q", q, "cu_seqlens_q", cu_seqlens_q)
    requests = queries.requests
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor):
        if not isinstance(cache_seqlens, int) and getattr(cache_seqlens, "ndim", None) != 0:  # 0 for NumPy's numbers
            raise ValueError(f"cache_seqlens: expected an integer or a tensor, got {type(cache_seqlens).__name__}")
        cache_seqlens = torch.full((requests,), cache_seqlens, dtype=torch.int32, device=q.device)
    check_per_request(requests, cache_seqlens=cache_seqlens, cache_batch_idx=cache_batch_idx)
    check_per_request(requests, cache_leftpad=cache_leftpad, rotary_seqlens=rotary_seqlens)
    faults = Faults("flash_attn_with_kvcache")
    table_name = "block_table" if page_table is None else "page_table"
    if tables is not None and tables.dim() != 2:
        raise ValueError(f"{table_name}: expected shape [requests, pages], got {list(tables.shape)}")
    if cache_batch_idx is not None and tables is None:
        tables, table_name = cache_batch_idx[:, None], "cache_batch_idx"
    elif cache_batch_idx is not None and tables is not None:
        tables = tables[faults.checked("cache_batch_idx", cache_batch_idx, tables.shape[0] - 1)]
    if cache_leftpad is not None:
        capacity = k_cache.shape[1] * (1 if tables is None else tables.shape[1])
        cache_leftpad = faults.checked("cache_leftpad", cache_leftpad, capacity)
    cache = Keys(k_cache, v_cache, tables=tables, lengths=cache_seqlens, skipped=cache_leftpad)

    if (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("rotary_cos, rotary_sin: expected both or neither")
    if k is not None and v is not None and cache_seqlens is not None:
        new = Tokens.checked("k", k, "cu_seqlens_k_new", cu_seqlens_k_new)
        if new.requests != requests or v.shape[:-1] != k.shape[:-1]:
            raise ValueError(f"k, v: expected the same tokens of {requests} requests, got {k.shape} and {v.shape}")
        new, rotary = with_checked_offsets(new, faults), None
        if rotary_cos is not None and rotary_sin is not None and requests:
            starts = cache_seqlens if rotary_seqlens is None else rotary_seqlens
            name = "cache_seqlens" if rotary_seqlens is None else "rotary_seqlens"
            local = max(options["window_left"], options["window_right"], options["chunk_size"] - 1) >= 0
            in_order = options["causal"] or local
            rotary = Rotary(rotary_cos, rotary_sin, rotary_interleaved, starts)
            rotary = rotary.checked(name, queries, new, in_order, faults)
            queries = rotated(queries, rotary, in_order)
        if requests:  # otherwise any rows are padding
            cache, write = appending(cache, new, v, rotary, table_name, faults)
    elif any(given is not None for given in (k, v, rotary_cos, cu_seqlens_k_new)):
        raise ValueError("k, v, cache_seqlens: expected all three, to append or to rotate")
    if tables is None and k_cache.shape[0] > requests:  # only for reading: the write above takes the whole caches
        cache = cache._replace(k=k_cache[:requests], v=v_cache[:requests])
    out, lse = attend(queries, max_seqlen_q, None, cache, options, bool(return_softmax_lse), faults, write)
    return (out, lse) if return_softmax_lse else out


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` on `qkv [B, tokens, 3, heads, D]`."""
    q, k, v = _unstacked("qkv", qkv, 3)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` on `kv [B, keys, 2, Hkv, D]`."""
    k, v = _unstacked("kv", kv, 2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """`flash_attn_varlen_func` on `qkv [tokens, 3, heads, D]`."""
    q, k, v = _unstacked("qkv", qkv, 3)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_varlen_func` on `kv [keys, 2, Hkv, D]`."""
    k, v = _unstacked("kv", kv, 2)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def get_scheduler_metadata(*args: Any, **kwargs: Any) -> None:
    """FlashAttention 3 plans a step here. Our kernels divide the work themselves, so the plan is None."""
