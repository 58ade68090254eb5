"""What a peer's module provides, and what several of them need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.op import Arguments

DECODE = "attention.decode_attention_fwd"
EXTEND = "attention.extend_attention_fwd"
CONTEXT = "attention.context_attention_fwd"


class NotApplicable(Exception):
    """The peer has no call that does this case's work."""


class Prepared(NamedTuple):
    """A call with its planning and conversions done.

    Attributes:
        run: the work that is timed.
        results: turns what `run` returned into results under our names, for a peer with its own signature.
        plain: for a peer with our signature, turns what `run` returned into the kind of object that we return.
    """

    run: Callable[[], Any]
    results: Callable[[Any], dict[str, Any]] | None = None
    plain: Callable[[Any], Any] = lambda returned: returned


class Peer(Protocol):
    USES_TRITON: bool

    def variants(self, op: str, case: str) -> Sequence[str]:
        """The ways in which the peer may run a case: none, or "" if it has just one."""

    def prepare(self, op: str, variant: str, call: dict[str, Any]) -> Prepared: ...


def arguments_of(op: str, call: dict[str, Any]) -> Arguments:
    return CATALOG.op(op).bind((), call)


def require(*conditions: object) -> None:
    if not all(conditions):
        raise NotApplicable


def require_plain_scores(a: Arguments) -> None:
    require(a.xai_temperature_len <= 0, a.score_mod is None)


def require_plain_extend(a: Arguments) -> None:
    require_plain_scores(a)
    require(a.custom_mask is None, not a.skip_prefix, not a.skip_extend, int(a.qo_indptr[-1]) == len(a.q_extend))


def offsets(lists: Sequence[Tensor]) -> Tensor:
    return torch.tensor([0, *map(len, lists)], device=lists[0].device).cumsum(0).int()


def prefix_lists(a: Arguments) -> list[Tensor]:
    """The cached slots of each request of an extend call, cut to the window as a server cuts them."""
    bounds = a.kv_indptr.tolist()
    lists = [a.kv_indices[bounds[b] : bounds[b + 1]] for b in range(len(a.qo_indptr) - 1)]
    return [slots[-a.sliding_window_size :] for slots in lists] if a.sliding_window_size > 0 else lists
