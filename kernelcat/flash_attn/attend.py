"""One call of `attention` or `paged_attention`, for queries and keys in any two forms. No keys are copied."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.flash_attn.batch import Keys, Tokens, dense_rows
from kernelcat.flash_attn.faults import Faults

_attention = get_kernel("attention.attention")
_paged_attention = get_kernel("attention.paged_attention")

_PER_REQUEST = ("q_scale", "k_scale", "v_scale", "alibi_slopes")

_Call = tuple[Any, tuple[Any, ...], dict[str, Any]]


def masks(causal: bool, window_size: Sequence[int | None], chunk: int | None) -> dict[str, Any]:
    """The ops' keywords for what a query sees."""
    if window_size is None or isinstance(window_size, int) or len(window_size) != 2:
        raise ValueError(f"window_size: expected a pair (left, right), got {window_size}")
    left, right = (-1 if side is None else max(int(side), -1) for side in window_size)
    causal = bool(causal) or right == 0
    return {
        "causal": causal,
        "window_left": left,
        "window_right": -1 if causal else right,
        "chunk_size": int(chunk or 0),
    }


def scores(
    scale: float | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    s_aux: Tensor | None,
    qv: Tensor | None,
    *descales: Tensor | None,
) -> dict[str, Any]:
    """The ops' keywords for the scores. The descales are those of q, k and v."""
    if sinks is not None and s_aux is not None:
        raise ValueError("s_aux: expected None, since it is another name for sinks, which is given")
    options = {
        "sm_scale": None if scale is None else float(scale),
        "logit_cap": max(float(softcap or 0), 0.0),
        "alibi_slopes": alibi_slopes,
        "sinks": s_aux if sinks is None else sinks,
        "qv": None if qv is None else dense_rows(qv),
        **dict(zip(("q_scale", "k_scale", "v_scale"), descales, strict=True)),
    }
    return {name: value for name, value in options.items() if value is not None}


def _ranges(starts: Tensor | None, ends: Tensor | None, rows: int) -> Tensor | None:
    if ends is None:
        return None if starts is None else torch.stack([starts, torch.full_like(starts, rows)], 1)
    return torch.stack([torch.zeros_like(ends) if starts is None else starts.minimum(ends), ends], 1)


def _interleaved(*columns: Tensor, last: Tensor) -> Tensor:
    return torch.cat([torch.stack(columns, 1).flatten(), last])


def _bounds(queries: Tokens, lengths: Tensor, skipped: Tensor, chunk: int) -> Tensor:
    """Key bounds that hide the padding on the left. Chunks count from the first key after it, so they join in."""
    request, token = queries.places()
    start, end = skipped[request], lengths[request]
    if chunk:
        position = (lengths - queries.counts())[request] + token
        first = position - (position - start) % chunk
        start, end = start.maximum(first), first + chunk
    return torch.stack([start, end], 1)


def _packed(
    queries: Tokens, longest: int, used: Tensor | None, keys: Keys, options: dict[str, Any], faults: Faults
) -> _Call:
    """Rows that `used` or the keys' lengths leave out become requests of their own, with no keys or no queries.

    So each request is then three: itself, its unused queries, and its unused keys.
    """
    q, offsets = queries.packed()
    if "qv" in options:
        options["qv"] = options["qv"].flatten(0, -3)
    split = used is not None or (keys.offsets is not None and keys.lengths is not None)
    if split:
        starts, ends = offsets[:-1], offsets[1:]
        used = None if used is None else faults.checked("seqused_q", used, ends - starts)
        offsets = _interleaved(starts, ends if used is None else starts + used, ends, last=offsets[-1:])
        longest = q.shape[0] if used is not None and queries.offsets is not None else longest
        for name in _PER_REQUEST:
            if isinstance(options.get(name), Tensor) and options[name].dim() == 2:
                options[name] = options[name].repeat_interleave(3, 0)

    if (key_offsets := keys.offsets) is not None:
        if split:
            ends = key_offsets[1:]
            if keys.lengths is not None:
                ends = key_offsets[:-1] + faults.checked("seqused_k", keys.lengths, key_offsets.diff())
            key_offsets = _interleaved(key_offsets[:-1], ends, ends, last=key_offsets[-1:])
        batch = {"cu_seqlens_q": offsets, "cu_seqlens_k": key_offsets, "max_seqlen_q": longest}
        return _attention, (q, keys.k, keys.v), batch | options

    tables, lengths = keys.paged(queries.requests)
    if keys.skipped is not None and queries.requests:
        options["key_bounds"] = _bounds(queries, lengths, keys.skipped, options.pop("chunk_size"))
    if split:
        tables, none = tables.repeat_interleave(3, 0), torch.zeros_like(lengths)
        lengths = _interleaved(lengths, none, none, last=none[:0])
    return _paged_attention, (q, keys.k, keys.v, tables, offsets, lengths, longest), options


def attend(
    queries: Tokens,
    longest: Any,
    used: Tensor | None,
    keys: Keys,
    options: dict[str, Any],
    return_lse: bool,
    faults: Faults,
    write: Callable[[], Any] | None = None,
) -> tuple[Tensor, Any]:
    """The output, and the LSE or None, as flash-attn shapes them. `used [B]` counts each request's live queries.

    `write` fills the cache. It runs once the call has been checked, so that a malformed one changes nothing.
    """
    q, padded = queries.rows, queries.offsets is None
    if not padded and longest is None:
        raise ValueError("max_seqlen_q: expected an integer with cu_seqlens_q, got None")
    options = {**options, "return_lse": return_lse}
    if padded and keys.offsets is None and keys.tables is None:
        # Unlike a page's size, the length of these tensors is not compiled into the kernels.
        ranges = _ranges(None, used, q.shape[1]), _ranges(keys.skipped, keys.lengths, keys.k.shape[1])
        call: _Call = _attention, (q, keys.k, keys.v), {"q_ranges": ranges[0], "kv_ranges": ranges[1], **options}
    else:
        call = _packed(queries, q.shape[1] if padded else int(longest), used, keys, options, faults)
    kernel, args, kwargs = call
    if write is not None:
        kernel.bind(*args, **kwargs)
        write()
    result = kernel(*args, **kwargs)
    out, lse = result if return_lse else (result, None)
    out = faults.marked(queries, out.view(*q.shape[:-1], out.shape[-1]))
    if lse is not None:
        # FlashAttention 2 gives +inf to a query that sees no key.
        lse = faults.marked(queries, lse.view(q.shape[:-1])).mT.contiguous().nan_to_num(torch.nan, torch.inf, torch.inf)
    return out, lse
