"""What runs inside a worker: one cell at a time, on the GPU."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from benchmarks import card
from benchmarks.agreement import compare
from benchmarks.grid import timer
from benchmarks.grid.calls import PAGED, Call, calls_of, layers_to_time, longest_request, op_of
from benchmarks.grid.cells import Cell
from benchmarks.grid.peers import Attend, Peer, installed_peers, peers_for
from benchmarks.grid.tables import STAND_IN
from benchmarks.peers.base import NotApplicable, arguments_of
from benchmarks.results import INVARIANT, OURS, Measurement, Run
from benchmarks.workers import Last, one_line
from kernelcat import batch_invariant, get_kernel
from kernelcat.inventory.stand_in import stand_in_for
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.device import Device

DEVICE, BACKEND = "cuda", "triton"


def pose(other: str | None) -> bool:
    """Let this worker's GPU stand in for the card that `--as` names. Returns whether it names one."""
    if other is not None:
        stand_in_for(Device.named(other))
    return other is not None


def describe_machine(other: str | None = None) -> tuple[Run, list[str]]:
    """Also the names of the peers that are not installed."""
    stand_in = pose(other)
    missing = {peer.name for peer in peers_for(stand_in)} - {peer.name for peer in installed_peers(stand_in)}
    run = card.empty_run(("flashinfer-python",) if stand_in else ("vllm", "flashinfer-python"))
    if other is not None:
        run.card += STAND_IN + Device.named(other).card
    return run, sorted(missing)


def _ours(cell: Cell, _: Call, invariant: bool = False) -> Attend:
    kernel = get_kernel(op_of(cell), BACKEND)

    def attend(call: Call) -> Tensor:
        with batch_invariant() if invariant else contextlib.nullcontext():
            return kernel(**call)

    return attend


def compile_once(task: tuple[Sequence[Cell], bool], other: str | None = None) -> str | Last | None:
    """Run cells that share their kernels, by default or in the batch-invariant mode. Return the first failure."""
    cells, invariant = task
    pose(other)

    def run(cell: Cell) -> None:
        [call] = calls_of(cell, 1, DEVICE)
        _ours(cell, call, invariant)(call)

    first = None
    for cell in cells:
        if isinstance(failure := card.run_to_compile(functools.partial(run, cell)), Last):
            return failure
        first = first or failure
    return first


def _agreement(theirs: Tensor, ours: Tensor, call: Call) -> tuple[float | None, str]:
    dtypes = {value.dtype for value in call.values() if isinstance(value, Tensor)}
    return compare({"the output": theirs}, {"the output": ours}, dtypes)


def _describe_ours(ours: Measurement, cell: Cell, call: Call) -> None:
    op = op_of(cell)
    cases = cases_of(CATALOG.op(op))
    assert cases is not None
    ours.kernel = get_kernel(op, BACKEND).select(**call).label
    ours.bytes, ours.flops = map(int, cases.cost(arguments_of(op, call)))


def _check_by_reference(ours: Measurement, call: Call, output: Tensor) -> None:
    """The reference is slow, so it computes one request."""
    request, rows = longest_request(call)
    ours.error, note = _agreement(output[rows], get_kernel(PAGED, "reference")(**request), call)
    ours.note = note and f"against the reference, {note}"


def _run_layers(attend: Attend, calls: Sequence[Call]) -> None:
    for call in calls:
        attend(call)


def measure(cell: Cell, with_peers: bool, with_invariant: bool, other: str | None = None) -> list[Measurement] | Last:
    """Check and time every implementation that runs the cell. Ours comes first."""
    warnings.simplefilter("ignore")
    stand_in = pose(other)
    calls = calls_of(cell, layers_to_time(cell), DEVICE)
    entrants = [Peer(OURS, "", "kernelcat", _ours)]
    if with_invariant and cell.in_invariant_mode:
        entrants.append(Peer(INVARIANT, "", "kernelcat", functools.partial(_ours, invariant=True)))
    if with_peers and cell.beside_peers:
        entrants += installed_peers(stand_in)

    results: list[Measurement] = []
    timed: list[tuple[Measurement, Attend, Any]] = []  # `Attend` keeps alive the plan that its graph reads
    our_output = None
    for entrant in entrants:
        result = Measurement(cell.model, cell.step, entrant.name, entrant.variant)
        try:
            attend = entrant.prepare(cell, calls[0])
            output = attend(calls[0])
            if entrant.name == OURS:
                our_output = output
                _describe_ours(result, cell, calls[0])
            elif our_output is not None:
                result.error, result.note = _agreement(output, our_output, calls[0])
            timed.append((result, attend, timer.captured(functools.partial(_run_layers, attend, calls))))
        except NotApplicable:
            continue
        except Exception as error:
            result.note = one_line(error)
            if not card.context_is_alive():
                return Last([*results, result])
        results.append(result)

    for (result, _, _), seconds in zip(timed, timer.seconds_in_turns([graph for *_, graph in timed]), strict=True):
        result.seconds = seconds / len(calls)
    confirmed = any(m.seconds and not m.note for m in results if m.peer not in (OURS, INVARIANT))
    if results[0].seconds and our_output is not None and not confirmed and op_of(cell) == PAGED:
        _check_by_reference(results[0], calls[0], our_output)
    return results
