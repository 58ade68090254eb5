"""Choosing the few cases that are worth compiling: those in which cards are likely to differ."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from kernelcat.registry.op import Call, Op
from kernelcat.verification.verify import tensors_of


class Candidate(NamedTuple):
    """A call, and the function's name for the key of each kernel that it needs."""

    call: dict[str, Any]
    kernels: Mapping[str, str]


def _size(op: Op, call: dict[str, Any]) -> tuple[int, int, int]:
    """The bytes of the widest row of activations, of all such rows, then the heads. Tiles grow with these."""
    tensors = tensors_of(op, call)
    typed = [tensors[name] for name in op.roles.values() if name in tensors] or list(tensors.values())
    sizes = [(t.shape[-1] * t.itemsize, math.prod(t.shape[-2:-1])) for t in typed if t.dim() > 1]
    widest, heads = max(sizes, default=(0, 0))
    return widest, sum(width for width, _ in sizes), heads


def _formats(op: Op, call: Call) -> set[Hashable]:
    """fp16 and bf16 take the same room and instructions, but each format of one byte has code of its own."""
    sizes = {role: getattr(torch, dtype).itemsize for role, dtype in call.dtypes.items()}
    read = {(role, sizes[role]) for role, name in op.roles.items() if role in sizes and name not in op.writes}
    return {*read, *(dtype for role, dtype in call.dtypes.items() if sizes[role] == 1)}


def covering(op: Op, candidates: Mapping[str, Candidate], model_sized: Collection[str]) -> list[str]:
    """A model-sized case, the largest, the one with most features, and others until each function and format shows."""
    calls = {name: Call.of(op, op.bind((), candidate.call)) for name, candidate in candidates.items()}
    sizes = {name: _size(op, candidate.call) for name, candidate in candidates.items()}
    traits = {name: {*candidates[name].kernels.values(), *_formats(op, call)} for name, call in calls.items()}
    rankings: dict[str, Mapping[str, Any]] = {
        "model-sized": {name: name in model_sized for name in calls},
        "largest": sizes,
        "most features": {name: len(call.features) for name, call in calls.items()},
    }
    for title, ranks in rankings.items():
        for name, rank in ranks.items():
            traits[name] |= {(title,)} if rank == max(ranks.values()) else set()

    chosen: list[str] = []
    missing = set().union(*traits.values())
    compiled: set[str] = set()
    while missing:
        # The case that shows the most, for the fewest further compilations.
        gains = {n: (len(traits[n] & missing), -len(c.kernels.keys() - compiled)) for n, c in candidates.items()}
        best = max(candidates, key=lambda name: (gains[name], sizes[name]))
        chosen.append(best)
        missing -= traits[best]
        compiled |= candidates[best].kernels.keys()
    return chosen
