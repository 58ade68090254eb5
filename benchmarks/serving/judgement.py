"""Whether kernelcat's logits are as near to an engine's own backends as those are to each other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from benchmarks.serving.driver import Generation

# Three right backends round independently, so their distances are equal but for chance. These margins allow for that
# chance, which is larger for the worst of the rows than for all of them together.
MARGIN = 1.25
WORST_ROW_MARGIN = 2.0
# A control must be this many times as far from the peers as they are from each other.
CONTROL_MARGIN = 3.0

Run = Sequence[Generation]


class Distance(NamedTuple):
    """The norm of a difference of logits over the norm of the logits: of all rows together, and of the worst one."""

    overall: float
    worst_row: float


@dataclass(frozen=True)
class Judgement:
    """The distances of one comparison.

    Attributes:
        rows: how many rows of logits had the same context in our run and both peers'.
        ours: from kernelcat to each peer.
        peers: from one peer to the other.
        control: from the control to the nearer peer.
    """

    rows: int
    ours: tuple[Distance, Distance]
    peers: Distance
    control: Distance

    @property
    def nearest(self) -> Distance:
        return min(self.ours)

    @property
    def faults(self) -> list[str]:
        """Why the comparison fails. Empty if it passes."""
        ours, peers, control = self.nearest, self.peers, self.control
        if not all(math.isfinite(value) for distance in (*self.ours, peers, control) for value in distance):
            return ["some logits are not finite"]
        faults = []
        if ours.overall > MARGIN * peers.overall:
            faults.append(
                f"kernelcat is {ours.overall:.3g} from the nearer peer, and the peers {peers.overall:.3g} apart"
            )
        if ours.worst_row > WORST_ROW_MARGIN * peers.worst_row:
            faults.append(f"kernelcat's worst row is {ours.worst_row:.3g} off, and the peers' {peers.worst_row:.3g}")
        if control.overall <= CONTROL_MARGIN * peers.overall:
            faults.append(f"the control is only {control.overall:.3g} away, and the peers {peers.overall:.3g} apart")
        return faults


def comparable_rows(*runs: Run) -> list[torch.Tensor]:
    """Each run's logits, up to and including the step at which the runs first chose different tokens for a request.

    Rows are centred, since logits and log-probabilities differ by a constant in each row.
    """
    kept: list[list[torch.Tensor]] = [[] for _ in runs]
    for request in zip(*runs, strict=True):
        steps = list(zip(*(generation.tokens for generation in request), strict=True))
        count = next((step + 1 for step, tokens in enumerate(steps) if len(set(tokens)) > 1), len(steps))
        for rows, generation in zip(kept, request, strict=True):
            rows.append(generation.logits[:count].double())
    return [logits - logits.mean(-1, keepdim=True) for logits in map(torch.cat, kept)]


def distance(logits: torch.Tensor, reference: torch.Tensor) -> Distance:
    errors, sizes = (logits - reference).norm(dim=-1), reference.norm(dim=-1)
    return Distance(float(errors.norm() / sizes.norm()), float((errors / sizes).max()))


def judge(ours: Run, first_peer: Run, second_peer: Run, control: Run) -> Judgement:
    mine, first, second = comparable_rows(ours, first_peer, second_peer)
    # The control soon chooses other tokens, so it has rows of its own.
    controls = [distance(*comparable_rows(control, peer)) for peer in (first_peer, second_peer)]
    return Judgement(len(mine), (distance(mine, first), distance(mine, second)), distance(second, first), min(controls))
