"""Turn sets of keys and a padding mask into calls of `attention.attention` with windows and `key_bounds`."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.utils import is_tracing

from kernelcat.layers.huggingface.key_sets import KeySet, Match
from kernelcat.layers.huggingface.ranges import Keywords, by_key, pairs

# A window of this many keys hides none, and the kernels count no further.
_WIDEST = 2**30


class _Run(NamedTuple):
    """For each query, those of the keys `start .. end - 1` that pass `matches`."""

    start: Tensor
    end: Tensor
    matches: tuple[Match, ...]


class _Sorted(NamedTuple):
    """A run as the entries `start .. end - 1` of `order [batch, keys]`, which lists the keys label by label."""

    order: Tensor
    start: Tensor
    end: Tensor


def _window(sets: list[KeySet]) -> Keywords:
    """The options for the narrowest window that holds the sets and the query's own key."""
    left, right = max(0, *(-keys.lowest for keys in sets)), max(0, *(keys.highest for keys in sets))
    call: Keywords = {"causal": right == 0}
    if left < _WIDEST:
        call["window_left"] = left
    if 0 < right < _WIDEST:
        call["window_right"] = right
    return call


def _run(keys: KeySet, q: Tensor, kv_offset: int, count: int) -> _Run:
    start, end = q + keys.lowest, q + (keys.highest + 1)
    for bound in keys.starts:
        start = start.maximum(bound)
    for bound in keys.ends:
        end = end.minimum(bound)
    start = (start - kv_offset).clamp(0, count)
    return _Run(start, (end - kv_offset).clamp_max(count).maximum(start), keys.matches)


def _disjoint_runs(sets: list[KeySet], q: Tensor, kv_offset: int, count: int) -> list[_Run] | None:
    """One set, and what a second one adds before and after it. None if the second would have to leave out more."""
    if len(sets) == 1:
        return [_run(sets[0], q, kv_offset, count)]
    if len(sets) != 2:
        return None
    first, second = sets if len(sets[0].matches) <= len(sets[1].matches) else sets[::-1]
    if not all(any(match.keys is other.keys for other in second.matches) for match in first.matches):
        return None
    main, other = _run(first, q, kv_offset, count), _run(second, q, kv_offset, count)
    runs = [main, _Run(other.start.maximum(main.end), other.end.maximum(main.end), other.matches)]
    own_start = not all(any(bound is shared for shared in second.starts) for bound in first.starts)
    if own_start or first.lowest > second.lowest:
        runs.append(_Run(other.start.minimum(main.start), other.end.minimum(main.start), other.matches))
    return runs


def _ranks(values: Tensor) -> Tensor:
    """Numbers below the length of a row, which are equal where the values are."""
    return torch.searchsorted(values.sort().values, values)


def _sorted(run: _Run, live: Tensor | None, keys: int) -> _Sorted:
    """Padding goes last in the order, outside every run."""
    batch, queries = run.start.shape
    labels, tokens = run.start.new_zeros(batch, keys + queries), keys + queries
    for match in run.matches:
        values = torch.cat([match.keys.expand(batch, keys).long(), match.queries.expand(batch, queries).long()], 1)
        labels = _ranks(labels * tokens + _ranks(values))
    of_keys = labels[:, :keys] if live is None else labels[:, :keys].where(live, tokens)
    codes, order = (of_keys * (keys + 1) + torch.arange(keys, device=labels.device)).sort()
    origin = labels[:, keys:] * (keys + 1)
    return _Sorted(order, torch.searchsorted(codes, origin + run.start), torch.searchsorted(codes, origin + run.end))


def _as_one_run(runs: list[_Run], live: Tensor | None, keys: int) -> Keywords | None:
    """The bounds from each query's first key to its last, if it sees all between them but the padding.

    This is the step's one wait for the device.
    """
    start, end = torch.full_like(runs[0].start, keys), torch.zeros_like(runs[0].start)
    seen = torch.zeros_like(start)
    for order, low, high in (_sorted(run, live, keys) for run in runs):
        first, last = order.gather(1, low.clamp_max(keys - 1)), order.gather(1, (high - 1).clamp_min(0))
        start, end = start.minimum(first).where(high > low, start), end.maximum(last + 1).where(high > low, end)
        seen = seen + (high - low)
    end = end.maximum(start)
    between = end - start
    if live is not None:
        before = torch.nn.functional.pad(live.cumsum(1), (1, 0))
        between = before.gather(1, end) - before.gather(1, start)
    unbroken, without_padding = torch.stack([(seen == between).all(), (seen == end - start).all()]).tolist()
    if not unbroken:
        return None
    flags = {} if live is None or without_padding else {"custom_mask": by_key(live, start.shape[1])}
    return {"key_bounds": pairs(start, end), **flags}


def bounded_calls(
    sets: list[KeySet], live: Tensor | None, q: Tensor, kv_offset: int, keys: int, aligned: bool
) -> list[Keywords] | None:
    """Calls that apply the union of `sets`, for the queries' indices `q [batch, queries]`. None if it takes too many.

    If the step is `aligned`, its last query is its last key, as the op's own windows assume.

    Where a query's keys are not one run, or a trace cannot wait to find that out, the calls return their LSE to be
    merged. Each then attends to a part of the keys, in the order `key_order [batch, keys]` if it has that entry.
    """
    window: Keywords = _window(sets) if aligned else {"causal": False}
    only = sets[0]
    if aligned and live is None and len(sets) == 1 and only.is_window() and only.lowest <= 0 <= only.highest:
        return [window]
    if (runs := _disjoint_runs(sets, q, kv_offset, keys)) is None:
        return None
    simple = len(runs) == 1 and len(only.matches) == 0
    if (live is not None or not simple) and not is_tracing(q) and (bounds := _as_one_run(runs, live, keys)):
        return [{**window, **bounds}]

    calls = []
    for run in runs:
        if run.matches:
            order, start, end = _sorted(run, live, keys)
            calls.append({"causal": False, "key_bounds": pairs(start, end), "key_order": order})
        else:
            flags = {} if live is None else {"custom_mask": by_key(live, q.shape[1])}
            calls.append({**window, "key_bounds": pairs(run.start, run.end), **flags})
    return calls if simple else [{**call, "return_lse": True} for call in calls]
