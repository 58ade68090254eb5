"""MiniMax block selection: the formula, the checks and the limits that its decode and prefill ops share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import FLOATS, FP8, HALVES, INDICES, working_dtype
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.slots.formula import BLOCK, Scoring, attend, gather
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.results import NewTensor
from kernelcat.registry.spec import Rule

_E4M3 = torch.float8_e4m3fn
_BYTE_CACHES = (*FP8, torch.float8_e4m3fnuz)

FEATURES = (
    Feature("index_value", lambda a: not a.disable_index_value, {"disable_index_value": True}),
    Feature("sink", lambda a: a.sink is not None and not a.disable_index_value, {"sink": None}),
    Feature("lse_scores", lambda a: a.score_type == "lse", {"score_type": "max"}),
)


@dataclass(frozen=True)
class Choice:
    """How blocks of keys are scored, and how many are chosen."""

    block_size: int
    topk: int
    init_blocks: int
    local_blocks: int
    score_type: str

    def of(self, z: Tensor, visible: Tensor) -> Tensor:
        """Selection rows `[H, queries, <= topk]` from scores `[H, queries, N]`; a query sees the first `visible`."""
        z = torch.nn.functional.pad(z, (0, -z.shape[2] % self.block_size))
        z = z.masked_fill(torch.arange(z.shape[2], device=z.device) >= visible[:, None], -torch.inf)
        z = z.unflatten(2, (-1, self.block_size))
        # Made finite, any score ranks below the blocks that are always chosen, and above those that do not exist.
        scores = (z.amax(3) if self.score_type == "max" else z.logsumexp(3)).nan_to_num()
        block, blocks = torch.arange(z.shape[2], device=z.device), -(-visible[:, None] // self.block_size)
        scores = scores.masked_fill((block < self.init_blocks) | (block >= blocks - self.local_blocks), torch.inf)
        ranked = scores.masked_fill(block >= blocks, -torch.inf).argsort(dim=2, descending=True, stable=True)
        chosen = ranked[..., : self.topk].sort().values
        return chosen.masked_fill(chosen >= blocks, -1)


def planned_output(a: Arguments) -> NewTensor | None:
    """`Indexer.out`."""
    if a.disable_index_value or a.v_cache is None:
        return None
    return NewTensor((*a.q.shape[:2], a.v_cache.shape[2]), torch.bfloat16 if a.q.dtype.itemsize == 1 else a.q.dtype)


class Indexer:
    """A call's index attention, which the references apply to one request at a time."""

    def __init__(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor | None,
        sink: Tensor | None,
        sm_scale: float | None,
        *scales: float | None,
    ) -> None:
        """`scales` are those of q, K and V. Without `v_cache` there is no output."""
        self._q, self._k_cache, self._v_cache, self._sink = q, k_cache, v_cache, sink
        q_scale, self._k_scale, self._v_scale = (1.0 if scale is None else scale for scale in scales)
        self._scale = (q.shape[2] ** -0.5 if sm_scale is None else sm_scale) * q_scale
        dtype = torch.bfloat16 if q.itemsize == 1 else q.dtype
        self.out = None if v_cache is None else q.new_zeros(*q.shape[:2], v_cache.shape[2], dtype=dtype)

    def run(self, rows: slice, slots: Tensor, choice: Choice, selection: Tensor, every: int = 1) -> None:
        """The `rows` of q are the last of the tokens in `slots`. Write their `out`, and some tokens' `selection`."""
        dtype = working_dtype(self._q)
        q, k = self._q[rows].to(dtype), gather(self._k_cache, slots, self._k_scale, dtype)
        prefix = len(slots) - len(q)
        if self._v_cache is not None and self.out is not None:
            v = gather(self._v_cache, slots, self._v_scale, dtype)
            out, lse = attend(q[None], k[None], v[None], Scoring(self._scale), lambda p, j: j <= p, q_start=prefix)
            if self._sink is not None:
                out *= torch.sigmoid(lse - self._scale * (q * self._sink.to(dtype)).sum(2))[..., None]
            self.out[rows] = out[0].to(self.out.dtype)
        deciding = q[::every].unflatten(1, (k.shape[1], -1))
        visible = prefix + 1 + torch.arange(0, len(q), every, device=q.device)
        step = max(BLOCK // (q.shape[1] * len(slots)), 1)
        for start in range(0, len(deciding), step):
            some = slice(start, start + step)
            z = self._scale * torch.einsum("ehgd,nhd->hgen", deciding[some], k).flatten(0, 1)
            chosen = choice.of(z, visible[some])
            selection[:, some, : chosen.shape[2]] = chosen


def check(c: Checker, rows: str, block_size: str, v_dim: str) -> None:
    """The arguments that both ops have. `rows` and `v_dim` name axes, and `block_size` an argument."""
    q = c.tensor("q", f"{rows} H D", (*FLOATS, _E4M3))
    if c["D"] < 1:
        fail("q", "heads of width 1 or more", list(q.shape))
    keys = c.tensor("k_cache", "slots Hkv D", _E4M3 if q.dtype == _E4M3 else (q.dtype, *_BYTE_CACHES))
    c.groups("k_cache", "H")
    c.flags("disable_index_value", "use_tma")
    if not c.value("disable_index_value"):
        c.tensor("v_cache", f"slots Hkv {v_dim}", keys.dtype)
        c.tensor("sink", "H D", (*FLOATS, _E4M3), optional=True)
    c.tensor("req_to_token", "requests max_len", INDICES)
    c.tensor("slot_ids", "B", INDICES)
    c.tensor("seq_lens", "B", INDICES)
    c.integer(block_size, 1)
    forced = c.integer("init_blocks", 0) + c.integer("local_blocks", 0)
    if c.integer("topk", 1) < forced:
        fail("topk", f"at least init_blocks + local_blocks = {forced}", c.value("topk"))
    for name in ("sm_scale", "q_scale", "k_scale", "v_scale"):
        c.number(name, optional=True)
    if not isinstance(score_type := c.value("score_type"), str) or score_type not in ("max", "lse"):
        fail("score_type", '"max" or "lse"', repr(score_type))


def check_contexts(a: Arguments, bound: str, used: Tensor) -> None:
    """Check the lengths, and the table's entries for the requests that are `used`. Others may hold anything."""
    ids, lengths = a.slot_ids[used], a.seq_lens[used]
    check_range("seq_lens", a.seq_lens, 0, None)
    check_range("seq_lens", lengths, None, a.req_to_token.shape[1])
    check_range("slot_ids", ids, 0, len(a.req_to_token) - 1)
    longest = int(lengths.max()) if len(lengths) else 0
    if longest > getattr(a, bound):
        fail(bound, f"at least the longest of seq_lens, {longest}", getattr(a, bound))
    inside = torch.arange(longest, device=ids.device) < lengths[:, None]
    check_range("req_to_token", a.req_to_token[ids, :longest][inside], 0, len(a.k_cache) - 1)


_NARROW = Rule(
    "head dims of at most 256", lambda a: a.q.shape[2] <= 256 and (a.disable_index_value or a.v_cache.shape[2] <= 256)
)


def register_selector(op: Op, target: str, *rules: Rule, **fields: Any) -> None:
    roles = {"kv": HALVES + _BYTE_CACHES}
    register_triton(op, target, (*HALVES, _E4M3), roles, can_use=(_NARROW, *rules), **fields)
