"""attention.seg_la_fwd: fixed-decay attention over packed requests and a pool of states."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import FLOATS, INDICES, KERNEL_FLOATS, working_dtype
from kernelcat.ops.common.regions import NOWHERE, live_slots
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.linear.fixed_decay import advance, check_heads
from kernelcat.ops.linear.slots import check_distinct
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.results import new_like
from kernelcat.registry.spec import Rule

_FLAGS = (torch.bool, torch.uint8, torch.int8, torch.int16, *INDICES)


def _mask(meta: Any) -> Any:
    return getattr(meta, "mask", None)


def request_rows(meta: Any, tokens: int, chain: bool) -> list[range]:
    """Each request's rows."""
    if chain:
        each = tokens // max(meta.batch_size, 1)
        return [range(b * each, (b + 1) * each) for b in range(meta.batch_size)]
    lengths = meta.q_lengths.tolist() if _mask(meta) is None else [meta.mask.shape[1]] * meta.batch_size
    return [range(first, first + length) for first, length in zip(meta.q_offsets.tolist(), lengths, strict=False)]


def _tree(state: Tensor, q: Tensor, k: Tensor, v: Tensor, rates: Tensor, mask: Tensor) -> Tensor:
    q, k, v = (x.to(state.dtype).transpose(0, 1) for x in (q, k, v))
    rates, seen = rates.to(state.dtype).reshape(-1, 1, 1), mask != 0
    path = seen.sum(1, keepdim=True)
    weights = torch.where(seen, (q @ k.mT) * (-rates * (path - path.T)).exp(), 0)
    return ((-rates * path).exp() * (q @ state) + weights @ v).transpose(0, 1)


def seg_la_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    decay_scales: Tensor,
    meta: Any,
    caches: Tensor | None = None,
    cache_indices: Tensor | None = None,
    track_lens: Tensor | None = None,
    track_state_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    decouple: bool = False,
) -> Tensor:
    """Run fixed-decay attention for prefill, decode or the verification of drafts, and return `o`.

    Per token, with `S [K, V]`: `S = exp(-decay_scales) S + k vᵀ`, `o = softmax_scale qᵀ S`; the scale defaults to
    `D^-0.5`. `q`, `k`, `v` and `o` are `[L, H, D]`, and the pool `s` is `[slots, H, D, D]`.

    `meta` describes `batch_size` requests: request b has `q_lengths[b]` rows from `q_offsets[b]`, and starts from slot
    `s_offsets[b]` if its flag `s_scales[b]` is positive, else from zero. One with a negative slot is skipped. Its rows
    of `o` are zero, as are those of no request. The modes exclude each other:

    - With `caches [rows, >= m, H, D, D]`, the requests are chains of `m = L / batch_size` rows each, and
      `caches[cache_indices[b], i]` receives the state after token i, unless that index is negative. `s` is not written.
    - With `meta.mask [batch_size, m, m]`, they are trees of m rows, and `mask[b, i, j]` says that j is i or one of its
      ancestors. Each token continues its parent's state. Nothing is written.
    - Otherwise each final state goes to the request's slot. With both `track_lens` and `track_state_indices`, that slot
      also receives the state after that many tokens, if it is not negative and `1 <= track_lens[b] <= q_lengths[b]`.

    `decouple` has no effect.
    """
    scale = q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale
    o = q.new_zeros(q.shape)
    spans = request_rows(meta, len(q), caches is not None)
    for b, (rows, slot, resumes) in enumerate(zip(spans, meta.s_offsets.tolist(), meta.s_scales.tolist(), strict=True)):
        if slot < 0:
            continue
        state = s.new_zeros(s.shape[1:], dtype=working_dtype(q, s))
        if resumes > 0:
            state.copy_(s[slot])
        if caches is None and _mask(meta) is not None:
            span = slice(rows.start, rows.stop)
            o[span] = scale * _tree(state, q[span], k[span], v[span], decay_scales, meta.mask[b])
            continue
        kept = _kept_states(b, s, caches, cache_indices, track_lens, track_state_indices)
        for done, t in enumerate(rows, 1):
            o[t] = scale * advance(state, q[t], k[t], v[t], decay_scales)
            if done in kept:
                kept[done].copy_(state)
        if caches is None:
            s[slot] = state
    return o


def _kept_states(b: int, s: Tensor, caches: Any, rows: Any, lengths: Any, slots: Any) -> dict[int, Tensor]:
    """Where request b's intermediate states go, by the number of tokens before them."""
    if caches is not None:
        return dict(enumerate(caches[int(rows[b])], 1)) if rows[b] >= 0 else {}
    if lengths is None or slots is None or not 0 <= slots[b] < len(s):
        return {}
    return {int(lengths[b]): s[int(slots[b])]}


def _is_tree(a: Arguments) -> bool:
    return a.caches is None and _mask(a.meta) is not None


def _is_tracked(a: Arguments) -> bool:
    return a.track_lens is not None


def _check(a: Arguments) -> None:
    c = Checker(a)
    dtype = c.tensor("q", "L H D", FLOATS).dtype
    c.tensor("k", "L H D", dtype)
    c.tensor("v", "L H D", dtype)
    c.tensor("s", "_ H D D", FLOATS, written=a.caches is None and not _is_tree(a))
    check_heads(c, "decay_scales", "D")
    c["n"] = c.integer("meta.batch_size", 0)
    c.tensor("meta.q_offsets", "n+1", INDICES)
    c.tensor("meta.s_offsets", "n", INDICES)
    c.tensor("meta.q_lengths", "n", INDICES)
    c.tensor("meta.s_scales", "n", _FLAGS)
    c.number("softmax_scale", optional=True)
    c.together("track_lens", "track_state_indices")
    if a.caches is not None and _mask(a.meta) is not None:
        fail("meta.mask", "None with caches, which are filled for chains only", "a tensor")
    if a.caches is not None or _is_tree(a):
        c.unused("for drafts, whose states are not tracked", "track_lens")
    if a.caches is not None:
        c["m"] = c["L"] // max(c["n"], 1)
        if c["m"] * c["n"] != c["L"]:
            fail("q", f"equally many rows for each of the {c['n']} chains", c["L"])
        c.tensor("caches", "_ >=m H D D", FLOATS, written=True)
        c.tensor("cache_indices", "n", INDICES)
    elif _is_tree(a):
        if c.tensor("meta.mask", "n m m", _FLAGS).shape[1] > c["L"] and c["n"]:
            fail("meta.mask", f"trees within q's {c['L']} rows", list(a.meta.mask.shape))
    else:
        c.tensor("track_lens", "n", INDICES, optional=True)
        c.tensor("track_state_indices", "n", INDICES, optional=True)


def _check_values(a: Arguments) -> None:
    meta, live = a.meta, a.meta.s_offsets >= 0
    check_range("meta.s_offsets", meta.s_offsets, None, len(a.s) - 1)
    if a.caches is not None:
        check_range("cache_indices", a.cache_indices[live], None, len(a.caches) - 1)
        check_distinct("cache_indices", a.cache_indices[live])
        return
    check_range("meta.q_lengths", meta.q_lengths[live], 0, None)
    spans = [span for span, used in zip(request_rows(meta, len(a.q), False), live.tolist(), strict=True) if used]
    end = 0
    for first, stop in sorted((span.start, span.stop) for span in spans if span.start != span.stop):
        if not end <= first < stop <= len(a.q):
            fail("meta.q_offsets", f"requests that lie apart within q's {len(a.q)} rows", f"rows {first} to {stop}")
        end = stop
    if _is_tree(a):
        check_range("meta.q_lengths", meta.q_lengths[live], meta.mask.shape[1], meta.mask.shape[1])
        return
    check_distinct("meta.s_offsets", meta.s_offsets)
    if _is_tracked(a):
        tracked = a.track_state_indices[live & (a.track_lens >= 1) & (a.track_lens <= meta.q_lengths)]
        check_range("track_state_indices", tracked, None, len(a.s) - 1)
        check_distinct("track_state_indices", meta.s_offsets, tracked)


def _defined(a: Arguments) -> dict[str, Any]:
    spans = request_rows(a.meta, len(a.q), a.caches is not None)
    served = [b for b, slot in enumerate(a.meta.s_offsets[: len(spans)].tolist()) if slot >= 0]
    regions: dict[str, Any] = {"s": NOWHERE}
    if a.caches is not None:
        return regions | {"caches": (live_slots(a.cache_indices[served]), slice(len(spans[0]) if spans else 0))}
    slots = a.meta.s_offsets[served].long()
    if _is_tracked(a):
        reached = [b for b in served if 1 <= a.track_lens[b] <= len(spans[b])]
        slots = torch.cat([slots, live_slots(a.track_state_indices[reached])])
    return regions if _is_tree(a) else regions | {"s": slots}


SEG_LA_FWD = register_op(
    Op(
        "attention.seg_la_fwd",
        seg_la_fwd,
        check=_check,
        check_values=_check_values,
        writes=("s", "caches"),
        only_read=lambda a: ("s",) if a.caches is not None or _is_tree(a) else (),
        roles={"q": "q", "state": "s", "caches": "caches"},
        features=(
            Feature("chain", lambda a: a.caches is not None, {"caches": None}),
            Feature("tracking", _is_tracked, dict.fromkeys(("track_lens", "track_state_indices"))),
        ),
        attributes=("batch_size", "q_offsets", "s_offsets", "q_lengths", "s_scales", "mask"),
        returns=lambda a: new_like(a.q),
        defined=_defined,
        cases="kernelcat.ops.linear.cases.seg_la:CASES",
    )
)

register_triton(
    SEG_LA_FWD,
    "linear.decay:seg_la_fwd",
    KERNEL_FLOATS,
    description="Prefill and trees on tensor cores; decode and chains one token at a time",
    features={"chain", "tracking"},
    can_use=(Rule("D is at most 512", lambda a: a.q.shape[2] <= 512),),
)
