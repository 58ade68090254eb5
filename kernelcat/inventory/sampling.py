"""Choosing the few cases that are worth compiling: those that between them show all that a spec can do."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from kernelcat.inventory.verification import tensors_of
from kernelcat.registry.op import Op
from kernelcat.registry.selector import Call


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


def _traits(op: Op, candidate: Candidate) -> set[Hashable]:
    call = Call.of(op, op.bind((), candidate.call))
    read = {role: dtype for role, dtype in call.dtypes.items() if op.roles.get(role, role) not in op.writes}
    # fp16 and bf16 take the same room and instructions, but each fp8 format has code of its own.
    widths = {(role, getattr(torch, dtype).itemsize) for role, dtype in read.items()} if op.roles else set()
    formats = {dtype for dtype in call.dtypes.values() if dtype.startswith("float8")}
    return {*candidate.kernels.values(), *(("feature", name) for name in call.features), *widths, *formats}


def covering(op: Op, candidates: Mapping[str, Candidate], model_sized: Collection[str]) -> list[str]:
    """A model-sized case, the largest case, and others until every kernel function, feature and dtype is shown."""
    traits = {name: _traits(op, candidate) for name, candidate in candidates.items()}
    sizes = {name: _size(op, candidate.call) for name, candidate in candidates.items()}
    largest = max(sizes.values(), default=None)
    for name in candidates:
        traits[name] |= {("model-sized",)} if name in model_sized else set()
        traits[name] |= {("largest",)} if sizes[name] == largest else set()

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
