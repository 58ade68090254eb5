"""The forward pass and the cache that the recurrent mixers share."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.layers.attention.parts import check_part
from kernelcat.layers.attention.steps import cacheless_step
from kernelcat.layers.attention.weights import Part, features
from kernelcat.layers.mixer import Mixer, check_sizes
from kernelcat.layers.paged_step import Accepted, PagedStep, check_accepted
from kernelcat.layers.parallel.scheme import Scheme
from kernelcat.layers.step_inputs import Ints, integers, on_device

_KV_FORM = ("kv_layout", "k_scale", "v_scale")


@dataclass(frozen=True, eq=False)
class StateCache:
    """One recurrent layer's pools on one rank, each `[slots, ...]`.

    Attributes:
        conv: the last inputs of the layer's convolution.
        state: the states of its recurrence.
    """

    conv: Tensor
    state: Tensor

    def copy(self, sources: Ints, destinations: Ints) -> None:
        """Copy slot `sources[i]` to slot `destinations[i]`, such as a saved prefix to a new request. -1 skips one."""
        copy_slots([self.conv, self.state], sources, destinations)


def copy_slots(pools: Sequence[Tensor], sources: Ints, destinations: Ints) -> None:
    if not pools:
        return
    sources = on_device(integers("sources", sources), pools[0].device)
    destinations = on_device(integers("destinations", destinations), pools[0].device)
    for pool in pools:
        get_kernel("attention.copy_states")(pool, sources, destinations)


class RecurrentMixer(Mixer):
    """A subclass adds its input projections, sets the shapes of one slot, and leads from the input to the heads.

    Args:
        head_dim: the width of each head's output.
        out_name: the checkpoint's name for `o_proj`.
        state_dtype: that of `StateCache.state`; by default float32, or the layer's if that is wider.

    Attributes:
        heads: this rank's heads.
    """

    _conv_shape: Sequence[int]
    _state_shape: Sequence[int]

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int,
        *,
        out_name: str = "out_proj",
        out_bias: bool = False,
        state_dtype: torch.dtype | None = None,
        parallel: Scheme | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__({"device": device, "dtype": dtype})
        check_sizes(hidden_size=hidden_size, num_heads=num_heads, head_dim=head_dim)
        check_part("parallel", parallel, Scheme)
        self.hidden_size, self.num_heads, self.state_dtype = hidden_size, num_heads, state_dtype
        self.parallel = scheme = parallel or Scheme()
        if scheme._exchanges:
            got = type(scheme).__name__
            raise ValueError(f"parallel: expected TensorParallel or DataParallel for a recurrent layer, got {got}")
        self.heads = scheme._projected.of(num_heads)
        columns = features(self.heads, head_dim)
        part = Part(out_name, (hidden_size, num_heads * head_dim), range(hidden_size), columns, out_bias)
        self._add_projection("o_proj", [part], bias=out_bias and scheme._output.rank == 0)

    def new_cache(
        self,
        pages: int,
        page_size: int,
        dtype: torch.dtype | None = None,
        *,
        state_slots: int | None = None,
        **form: Any,
    ) -> StateCache:
        check_sizes(pages=pages, page_size=page_size, state_slots=state_slots)
        if unknown := sorted(set(form) - set(_KV_FORM)):
            raise TypeError(f"unknown argument {unknown[0]!r}; a cache's form has {', '.join(_KV_FORM)}")
        return self._pools(state_slots or pages)

    def commit(self, accepted: Accepted, cache: StateCache) -> None:
        check_accepted(accepted)
        check_part("cache", cache, StateCache)
        if accepted.state_moves is None:
            raise ValueError("accepted: expected the tokens of a step that has draft_slots")
        cache.copy(*accepted.state_moves)

    def forward(
        self,
        hidden: Tensor,
        step: PagedStep | None = None,
        cache: StateCache | None = None,
        *,
        positions: Tensor | None = None,
        position_deltas: Tensor | Sequence[int] | None = None,
        adapters: Tensor | Sequence[int] | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        reduce: bool = True,
    ) -> Tensor:
        """Advance the states in `cache` over the packed tokens `hidden [T, hidden_size]`.

        The keywords are those of `Attention`. A recurrence has no RoPE, so the two that place tokens for it have no
        effect here; they are accepted so that one call serves all the layers of a hybrid model.
        """
        self._check_hidden(hidden)
        self._check_o_proj()
        check_part("step", step, PagedStep)
        check_part("cache", cache, StateCache)
        if step is None and cache is None:
            step = cacheless_step(hidden.shape[0], cu_seqlens, max_seqlen, hidden.device)
            cache = self._pools(step.seq_lens.shape[0])
        elif step is None or cache is None or cu_seqlens is not None or max_seqlen is not None:
            raise ValueError("step and cache: expected both, or else neither and perhaps cu_seqlens and max_seqlen")
        if step.slots.shape[0] != hidden.shape[0]:
            raise ValueError(f"hidden: expected the step's {step.slots.shape[0]} tokens, got {hidden.shape[0]}")
        batch = state_arguments(step)
        slots = None if adapters is None else self._token_slots(adapters, step)
        with torch.no_grad():
            partial = self._project_output(self._mix(hidden, cache, batch, slots), None, slots)
            result = self.parallel._reduce(partial, None) if reduce else partial
        return self._without_backward(result, [hidden])

    def _pools(self, slots: int) -> StateCache:
        dtype = self.state_dtype or torch.promote_types(self._like.dtype, torch.float32)
        # The convolution's kernel reads its states fastest if their channels are adjacent.
        conv = self._like.new_empty(slots, *reversed(self._conv_shape)).mT
        return StateCache(conv, self._like.new_empty(slots, *self._state_shape, dtype=dtype))

    def _mix(self, hidden: Tensor, cache: StateCache, batch: dict[str, Any], adapters: Tensor | None) -> Tensor:
        """What `o_proj` takes, as `[T, heads, dim]`. `batch` holds the recurrent ops' keywords for the step."""
        raise NotImplementedError


def sections(name: str, inputs: int, sizes: Sequence[int], shares: Sequence[range], bias: bool = False) -> list[Part]:
    """A rank's parts of a matrix whose rows are sections of `sizes`, of each of which it has a share."""
    starts = itertools.accumulate(sizes, initial=0)
    rows = (range(start + share.start, start + share.stop) for start, share in zip(starts, shares, strict=False))
    return [Part.of(name, sum(sizes), inputs, span, bias) for span in rows]


def state_arguments(step: PagedStep) -> dict[str, Any]:
    """The keywords with which a recurrent op serves the step."""
    if step.state_slots is None:
        reason = "PagedBatch gives none if two of a step's requests would advance one state"
        raise ValueError(f"step: expected state_slots, which a recurrent layer needs; {reason}")
    if step.draft_slots is None and (step.is_draft or step.tree_mask is not None):
        reason = "PagedBatch.draft gives none, and verify needs them from you if it is given state_slots"
        raise ValueError(f"step: expected draft_slots, with which a state takes a rejected token back; {reason}")
    optional = ("draft_slots", "tree_mask", "save_at", "save_slots")
    names = ["state_slots", "cu_seqlens_q", "seq_lens", "max_seqlen_q"]
    return {name: getattr(step, name) for name in (*names, *optional) if getattr(step, name) is not None}
