"""Running one spec on one case against the float64 reference. `kernelcat verify` and the tests share this."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelcat.alarms import BadIndexError, check_indices
from kernelcat.compat import pytorch
from kernelcat.ops.common.cases import Cases, Inputs, Rounded
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.ops.common.dtypes import oracle
from kernelcat.registry.op import Op
from kernelcat.registry.results import named_results
from kernelcat.registry.spec import KernelSpec
from kernelcat.verification.compare import bits, difference, tolerance_for

# A launcher's `specialised()` form replays a recording once it has been called this often.
_CALLS_TO_RECORD = 2


def refusal(spec: KernelSpec, call: dict[str, Any]) -> str | None:
    """The selector's reasons why `spec`, pinned, cannot run `call` here; None if it can."""
    decision = CATALOG.decide(CATALOG.op(spec.op), (), call, pin=spec.backend, name=spec.name)
    return "; ".join(decision.reasons[spec]) or None


def still_works(device: str) -> bool:
    """False after a fault such as an illegal address, which makes every later CUDA call in the process fail."""
    try:
        torch.zeros(1, device=device).item()
    except torch.OutOfMemoryError:
        return True
    except RuntimeError:
        return False
    return True


def tensors_of(op: Op, call: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {path: t for name, value in call.items() for path, t in CATALOG.host.tensors(name, value, op.attributes)}


def results_of(op: Op, cases: Cases, call: dict[str, Any], returned: Any) -> dict[str, Any]:
    """What a finished call produced, by name."""
    results = named_results(op, call, returned)
    return cases.observe(op.bind((), call), results) if cases.observe else results


def expected_results(op: Op, cases: Cases, call: dict[str, Any]) -> dict[str, Any]:
    with oracle():
        return results_of(op, cases, call, op.reference(**call))


def lse_slack(spec: KernelSpec, call: dict[str, Any]) -> float:
    """FlashInfer adds up softmax weights after rounding them to the queries' dtype, and its LSE inherits that."""
    queries = CATALOG.op(spec.op).roles.get("q")
    adapted = spec.target.startswith("kernelcat.kernels.cuda.")
    return torch.finfo(call[queries].dtype).eps / 2 if queries and adapted else 0.0


def _form(value: Any) -> Any:
    return (value.dtype, value.shape, value.device) if isinstance(value, torch.Tensor) else type(value)


def differences(
    op: Op,
    cases: Cases,
    call: dict[str, Any],
    got: dict[str, Any],
    want: dict[str, Any],
    lse_slack: float = 0.0,
    leeway: float = 1.0,
) -> list[str]:
    """How the results differ. `leeway` multiplies the tolerances."""
    if got.keys() != want.keys():
        return [f"gives {', '.join(got)}, not {', '.join(want)}"]
    inputs = {tensor.dtype for tensor in tensors_of(op, call).values()}
    alike = all(_form(got[name]) == _form(want[name]) for name in want)
    restated = cases.rounded(op.bind((), call), got, want) if cases.rounded and alike else {}
    faults = []
    for name in want:
        found, value, slack, least = restated.get(name) or Rounded(got[name], want[name])
        tolerance = tolerance_for(value.dtype, inputs) if isinstance(value, torch.Tensor) else 0.0
        tolerance = max(min(tolerance, cases.tolerances.get(name, 1.0), cases.tolerances.get("*", 1.0)), least)
        slack = slack + (lse_slack if "lse" in name.split("_") else 0.0)
        if fault := difference(found, value, tolerance * leeway, slack):
            faults.append(f"{name} {fault}")
    return faults


@contextlib.contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Within the block `torch.empty` gives NaN, which exposes results and scratch that a kernel fails to write."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    deterministic: Any = torch.utils.deterministic  # type checkers do not see its property
    was_filling = deterministic.fill_uninitialized_memory
    pytorch.set_deterministic(True, warn_only=True)
    deterministic.fill_uninitialized_memory = True
    try:
        yield
    finally:
        deterministic.fill_uninitialized_memory = was_filling
        pytorch.set_deterministic(before[0], warn_only=before[1])


def _padding(inputs: Inputs) -> list[torch.Tensor]:
    """The bits of each buffer behind a strided view, with the view itself blanked."""
    copies = [buffer.clone() for buffer, _ in inputs.padded]
    for copy, (_, view) in zip(copies, inputs.padded, strict=True):
        copy.as_strided(view.shape, view.stride(), view.storage_offset()).zero_()
    return [bits(copy) for copy in copies]


def reported_indices() -> list[str]:
    """A fault if a kernel has reported a bad index, for use after calls that have none."""
    try:
        check_indices(wait=True)
    except BadIndexError as error:
        return [f"reported a bad index: {error}"]
    return []


def _faults_of_call(
    spec: KernelSpec,
    cases: Cases,
    made: tuple[dict[str, Any], Inputs],
    launch: Callable[[dict[str, Any]], Any],
    want: dict[str, Any],
) -> list[str]:
    op, (call, inputs) = CATALOG.op(spec.op), made
    tensors = tensors_of(op, call)
    mutable = {tensors[name].untyped_storage().data_ptr() for name in (*op.writes, *op.scratch) if name in tensors}
    before = {path: bits(t) for path, t in tensors.items() if t.untyped_storage().data_ptr() not in mutable}
    padding = _padding(inputs)

    with poisoned_allocations():
        returned = launch(call)

    faults = reported_indices()
    faults += differences(op, cases, call, results_of(op, cases, call, returned), want, lse_slack(spec, call))
    faults += [f"{path} was changed" for path, old in before.items() if not torch.equal(bits(tensors[path]), old)]
    if not all(map(torch.equal, _padding(inputs), padding)):
        faults.append("wrote outside a strided view")
    return faults


def _is_recorded(spec: KernelSpec, device: str) -> bool:
    """Whether a handle serves the spec's repeated calls from a recording."""
    return torch.device(device).type != "cpu" and hasattr(CATALOG.launcher(spec), "specialised")


def _faults_of_recording(spec: KernelSpec, cases: Cases, case: str, device: str, want: dict[str, Any]) -> list[str]:
    """Record a launch on one copy of the case, and judge its replay on another."""
    op, launcher = CATALOG.op(spec.op), CATALOG.launcher(spec)
    runner, spare, made = vars(launcher)["specialised"](), cases.make(case, device)[0], cases.make(case, device)
    for _ in range(_CALLS_TO_RECORD):
        runner(**spare)
    # The spare copy stays allocated, but blank, so a replay that still uses one of its addresses gives a wrong result.
    in_use = {tensor.untyped_storage().data_ptr() for tensor in tensors_of(op, made[0]).values()}
    for tensor in tensors_of(op, spare).values():
        if (storage := tensor.untyped_storage()).data_ptr() not in in_use:
            tensor.new_empty(0, dtype=torch.uint8).set_(storage).zero_()
    faults = reported_indices() or _faults_of_call(spec, cases, made, lambda call: runner(**call), want)
    return [f"{fault} in a recorded launch" for fault in faults]


def verify(
    spec: KernelSpec, cases: Cases, case: str, device: str, run: Callable[..., Any] | None = None
) -> list[str] | str:
    """Return the faults of `spec` on a case, none if it passes; or as a string, why it cannot run the case here.

    `run(kernel, call)` replaces the plain call and the recorded one, for instance by a graph's capture and replay.
    """
    made = cases.make(case, device)
    if reason := refusal(spec, made[0]):
        return reason
    want = expected_results(CATALOG.op(spec.op), cases, cases.make(case, device)[0])
    kernel = CATALOG.get_kernel(spec.op, spec.backend, name=spec.name)
    faults = _faults_of_call(spec, cases, made, lambda call: run(kernel, call) if run else kernel(**call), want)
    del made  # a case may be large, and the recording takes two more copies
    if not faults and not run and _is_recorded(spec, device):
        return _faults_of_recording(spec, cases, case, device, want)
    return faults
