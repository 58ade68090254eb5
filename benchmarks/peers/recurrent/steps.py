"""Cutting a recurrent batch into its decodes, drafts and prompts, as an engine does before it calls a kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.peers.base import Prepared, arguments_of, require
from kernelcat.registry.op import Arguments

CONV = "attention.causal_conv1d"
NORM = "attention.gated_rms_norm"
DELTA = "attention.gated_delta_rule"
MAMBA = "attention.mamba2"
OPS = (CONV, NORM, DELTA, MAMBA)
# The `chunk_size` in the configs of Nemotron.
MAMBA_CHUNK = 128

_PACKED = {CONV: ("x",), DELTA: ("q", "k", "v", "a", "b"), MAMBA: ("x", "dt", "B", "C")}


class Step(Arguments):
    """Our arguments for requests of one kind, with their `lengths` on the host, and whether each `has_state`.

    The pool has a spare slot in front, because vLLM takes slot 0 for padding.
    """

    def by_request(self, packed: Tensor) -> Tensor:
        """`[requests, drafts, ...]`, for requests of equal length."""
        return packed.unflatten(0, (len(self.lengths), -1))

    def initial_states(self) -> Tensor:
        """A copy of each request's state."""
        states = self.states[self.state_slots]
        states[~self.has_state] = 0
        return states

    def mixed_qkv(self) -> Tensor:
        """q, k and v side by side, as they leave the convolution."""
        return torch.cat([self.q.flatten(1), self.k.flatten(1), self.v.flatten(1)], 1)

    def mamba_parameters(self) -> dict[str, Tensor]:
        """A, D and dt_bias, repeated over a head with strides of 0, as the engines' step kernels take them."""
        heads, head_dim, state_dim = self.states.shape[1:]
        vectors = {name: getattr(self, name)[:, None].expand(heads, head_dim) for name in ("D", "dt_bias")}
        return vectors | {"A": (-self.A_log.exp())[:, None, None].expand(heads, head_dim, state_dim)}


class Work(NamedTuple):
    """A peer's call for one `Step`.

    Attributes:
        run: the work that is timed.
        output: given what `run` returned, returns the packed output and leaves the new states in the pool.
        has_states: False if the peer's states have another form than ours, and cannot be compared.
    """

    run: Callable[[], Any]
    output: Callable[[Any], Tensor] = lambda returned: returned
    has_states: bool = True


Kernels = Mapping[tuple[str, str], Callable[[Step], Work]]
"""A peer's calls, by the op and by "decode", "verify" or "prefill"."""


def _step(op: str, a: Arguments, pool: Tensor, begin: int, end: int) -> Step:
    bounds = a.cu_seqlens_q[begin : end + 1]
    first, last, lengths = int(bounds[0]), int(bounds[-1]), bounds.diff()
    own = {name: getattr(a, name)[first:last] for name in _PACKED[op]} | {
        "states": pool,
        "state_slots": a.state_slots[begin:end] + 1,
        "draft_slots": None if a.draft_slots is None else a.draft_slots[first:last] + 1,
        "cu_seqlens_q": bounds - first,
        "has_state": a.seq_lens[begin:end] > lengths,
        "lengths": lengths.tolist(),
    }
    return Step(**vars(a) | own)


def prepare_steps(kernels: Kernels, op: str, call: dict[str, Any]) -> Prepared:
    """Runs of decodes and of prompts go to their own kernels. Joining their outputs is not timed."""
    a = arguments_of(op, call)
    require(a.save_at is None)
    pool = a.states.new_empty_strided((len(a.states) + 1, *a.states.shape[1:]), a.states.stride())
    pool[1:] = a.states
    lengths = a.cu_seqlens_q.diff().tolist()
    kinds = ["verify" if a.draft_slots is not None else "decode" if n == 1 else "prefill" for n in lengths]
    require(*((op, kind) in kernels for kind in kinds))
    works, begin = [], 0
    for kind, group in itertools.groupby(kinds):
        end = begin + len(list(group))
        works.append(kernels[op, kind](_step(op, a, pool, begin, end)))
        begin = end

    def results(returned: list[Any]) -> dict[str, Any]:
        outputs = [work.output(value).flatten() for work, value in zip(works, returned, strict=True)]
        states = {"states": pool[1:]} if all(work.has_states for work in works) else {}
        return {"return": torch.cat(outputs), **states}

    return Prepared(lambda: [work.run() for work in works], results)


def norm_rows(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    """A gated norm's x, gate and weight. A row is a head, or a whole token if each group has its own weights."""
    width = a.weight.numel()
    return a.x.view(-1, width), a.gate.view(-1, width), a.weight.flatten()


def has_peers(op: str, case: str) -> bool:
    """The cases with ten times the tokens only show how our own time grows."""
    return op in OPS and not case.endswith("_tenfold")
