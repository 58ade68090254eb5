"""attention.copy_states: copying slots within a pool of recurrent states."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import FLOATS, INDICES
from kernelcat.ops.common.regions import NOWHERE
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.linear.slots import check_distinct
from kernelcat.registry.op import Arguments, Op


def copy_states(states: Tensor, sources: Tensor, destinations: Tensor) -> None:
    """Copy `states[sources[i]]` to `states[destinations[i]]`, to commit a draft's state or to restore a saved one.

    `states [slots, ...]` may have any strides, so one call serves all layers of `pool [layers, slots, ...]` as
    `pool.transpose(0, 1)`. A pair with a negative member, or with equal ones, does nothing. Among the other pairs,
    sources may repeat, but a destination must be neither another destination nor a source.
    """
    live = _is_copy(sources, destinations)
    states[destinations[live].long()] = states[sources[live].long()]


def _is_copy(sources: Tensor, destinations: Tensor) -> Tensor:
    return (sources >= 0) & (destinations >= 0) & (sources != destinations)


def _check(a: Arguments) -> None:
    c = Checker(a)
    if c.tensor("states", None, FLOATS, written=True).dim() < 2:
        fail("states", "shape [slots, ...] with at least two axes", list(a.states.shape))
    c.tensor("sources", "N", INDICES)
    c.tensor("destinations", "N", INDICES)


def _check_values(a: Arguments) -> None:
    live = _is_copy(a.sources, a.destinations)
    sources, destinations = a.sources[live], a.destinations[live]
    check_range("sources", sources, None, len(a.states) - 1)
    check_range("destinations", destinations, None, len(a.states) - 1)
    check_distinct("destinations", destinations)
    if len(read := destinations[torch.isin(destinations, sources)]):
        fail("destinations", "distinct slots from the sources", f"slot {int(read[0])} in both")


COPY_STATES = register_op(
    Op(
        "attention.copy_states",
        copy_states,
        check=_check,
        check_values=_check_values,
        writes=("states",),
        roles={"state": "states"},
        # It copies bits, which may be those of an unused slot.
        defined=lambda a: {"states": NOWHERE},
        cases="kernelcat.ops.recurrent.cases.copy_states:CASES",
    )
)

register_triton(
    COPY_STATES, "recurrent.copy:copy_states", description="All layers at once, any strides", batch_invariant=True
)
