"""What all token mixers have in common, whether they attend to a cache or carry a state."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from kernelcat.guards.gradients import refusing_backward
from kernelcat.layers.attention.projections import Projections
from kernelcat.layers.paged_step import Accepted, Moves


def check_sizes(**sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None and (not isinstance(size, int) or isinstance(size, bool) or size < 1):
            raise ValueError(f"{name}: expected a positive integer, got {size!r}")


class Mixer(Projections):
    """The part of a model's layer through which tokens see each other.

    It is called as `mixer(hidden, step, cache)` on the packed tokens `hidden [T, hidden_size]`, or as `mixer(hidden)`
    on one whole request. It reads no tensor's values on the host, so it also runs on the "meta" device. That is how
    `kernelcat explain` learns which ops it calls.

    Attributes:
        module_name: what transformers calls this part of a layer, and so how the prefix of its weights ends.
    """

    hidden_size: int
    module_name = "self_attn"
    # One call must serve all of a model's layers, so there even one without RoPE accepts RoPE's positions.
    _is_in_model = False

    def new_cache(
        self,
        pages: int,
        page_size: int,
        dtype: torch.dtype | None = None,
        *,
        state_slots: int | None = None,
        **form: Any,
    ) -> Any:
        """This rank's share of an unwritten cache. Each kind of mixer reads the arguments that describe its own.

        Args:
            pages: with `page_size`, which is that of the `PagedBatch`, the room for keys and values.
            dtype: that of the keys and values, which may be int8, fp8, or uint8 for NVFP4.
            state_slots: the number of recurrent states, by default one for each page.
            form: `KVCache`'s `kv_layout`, `k_scale` and `v_scale`. An int8 cache needs the scales.
        """
        raise NotImplementedError

    def commit(self, accepted: Accepted, cache: Any) -> None:
        """After a verification step, leave `cache` as if the step had held only the tokens of `step.accept(...)`."""
        raise NotImplementedError

    def fork(self, moves: Moves, cache: Any) -> None:
        """Before a draft's first step, give each branch its copy of the prefix's partial last page.

        `moves` are those of `PagedBatch.fork_moves`. A layer with states refuses them, as it does the draft's steps.
        """
        raise ValueError(f"moves: {type(self).__name__} has states, and so takes no steps of PagedBatch.draft")

    def _check_hidden(self, hidden: Tensor) -> None:
        if hidden.dim() != 2 or hidden.shape[1] != self.hidden_size:
            raise ValueError(f"hidden: expected shape [tokens, {self.hidden_size}], got {list(hidden.shape)}")

    def _without_backward(self, result: Tensor, inputs: Iterable[Any]) -> Tensor:
        """`result`, which raises if a gradient is asked for through it."""
        if not torch.is_grad_enabled():
            return result
        return refusing_backward(result, "kernelcat's attention layer", itertools.chain(inputs, self.parameters()))
