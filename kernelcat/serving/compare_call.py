"""Comparing a call that was not made for testing with the reference: a live one, or one that was saved."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.cases import Cases, Cost, cases_of
from kernelcat.ops.common.catalog import CATALOG, describe
from kernelcat.ops.common.dtypes import oracle
from kernelcat.ops.common.regions import as_bits
from kernelcat.registry import settings
from kernelcat.registry.op import Arguments, Op
from kernelcat.registry.results import named_results
from kernelcat.registry.spec import KernelSpec
from kernelcat.serving import saved_call
from kernelcat.serving.storage_views import StorageSpan, spans_of, with_copies
from kernelcat.serving.touched_blocks import BLOCK, touched_blocks
from kernelcat.verification.verify import (
    differences,
    lse_slack,
    poisoned_allocations,
    refusal,
    reported_indices,
    tensors_of,
)

# The tolerances fit a few rows of random numbers. The worst of millions of real rows is further off.
_LEEWAY = 3.0
# Of a larger span, a file keeps only the blocks that the reference or the op's checks touch.
WHOLE_UP_TO = 1 << 24
_LARGEST_FILE = 1 << 32

_NO_CASES = Cases(dict, tests={"none": {}}, benchmarks={}, cost=lambda _: Cost(0), malformed=())


def keywords(op: Op, arguments: Arguments) -> dict[str, Any]:
    call = dict(vars(arguments))
    for parameter in op.signature.parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            call.update(call.pop(parameter.name))
    return call


def private(op: Op, call: dict[str, Any]) -> dict[str, Any]:
    """The call, with copies of what it writes and of whatever overlaps that. A cache that it only reads is shared."""
    written = {id(t) for t in tensors_of(op, {n: call.get(n) for n in (*op.writes, *op.scratch)}).values()}
    spans = [span for span in spans_of(tensors_of(op, call).values()) if any(id(t) in written for t in span.tensors)]
    return with_copies(call, spans, op.attributes)


def run_reference(op: Op, call: dict[str, Any]) -> Any:
    with oracle():
        return CATALOG.launcher(op.reference_spec)(**call)


def _observed(op: Op, cases: Cases, call: dict[str, Any], returned: Any) -> dict[str, Any]:
    """The results to compare. Written arguments count whole, since both sides began with the same contents."""
    arguments = op.bind((), call)
    results, defined = named_results(op, call, returned), op.defined(arguments) if op.defined else {}
    for name, index in defined.items():
        if name.startswith("return") and index is not None and isinstance(value := results.get(name), Tensor):
            results[name] = torch.zeros_like(value)
            as_bits(results[name])[index] = as_bits(value)[index]
    results = cases.observe(arguments, results) if cases.observe else results
    return {name: value for name, value in results.items() if defined.get(name, ...) is not None}


def faults_of(
    op: Op, spec: KernelSpec, call: dict[str, Any], returned: Any, twin: dict[str, Any], cases: Cases | None = None
) -> list[str]:
    """How a finished call differs from the reference, which runs on `twin`, a private copy from before the call.

    `cases` judges the results in place of the op's own.
    """
    cases = cases or cases_of(op) or _NO_CASES
    with torch.no_grad():
        want = _observed(op, cases, twin, run_reference(op, twin))
        return differences(op, cases, call, _observed(op, cases, call, returned), want, lse_slack(spec, call), _LEEWAY)


def _spans_to_save(op: Op, call: dict[str, Any], twin: dict[str, Any]) -> dict[StorageSpan, Tensor | None]:
    """`twin` has the layout of `call`, and may be written."""
    kept: dict[StorageSpan, Tensor | None] = dict.fromkeys(spans_of(tensors_of(op, call).values()))
    if large := [span for span in kept if len(span) > WHOLE_UP_TO]:
        twins = dict(zip(map(id, tensors_of(op, call).values()), tensors_of(op, twin).values(), strict=True))
        watched = [spans_of(twins[id(tensor)] for tensor in span.tensors)[0] for span in large]
        computed = touched_blocks(lambda: run_reference(op, twin), watched)
        # A replay first checks the values, also some that the reference skips, such as those of a request without rows.
        checked = touched_blocks(lambda: op.enforce(op.check_values, op.bind((), call)), large)
        kept.update(zip(large, map(torch.logical_or, computed, checked), strict=True))
    return kept


def save(folder: Path, op: Op, spec: KernelSpec, faults: str, call: dict[str, Any], twin: dict[str, Any]) -> Path:
    spans = _spans_to_save(op, call, twin)
    size = sum(len(span) if kept is None else int(kept.sum()) * BLOCK for span, kept in spans.items())
    if size > _LARGEST_FILE:
        raise ValueError(f"it would take {size / 2**30:.1f} GiB")
    devices = [span.tensors[0].device for span in spans]
    device = describe(next((d for d in devices if d.type != "cpu"), None))
    invariant = settings.current().batch_invariant
    saved = saved_call.SavedCall(op.name, spec.label, f"{device}, torch {torch.__version__}", faults, invariant, call)
    name = re.sub(r"\W+", "-", f"{op.short_name} {spec.label}")
    path = folder / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}{saved_call.SUFFIX}"
    saved_call.save(path, saved, spans)
    return path


def check_saved(op: Op, call: dict[str, Any]) -> None:
    """A file may hold any indices."""
    arguments = op.bind((), call)
    op.enforce(op.check, arguments)
    CATALOG.host.device_of(op, arguments)
    op.enforce(op.check_values, arguments)


def replay(spec: KernelSpec, saved: dict[str, Any]) -> list[str] | str:
    """The faults of `spec` on a saved call, which stays as it is; or as a string, why it cannot run the call here."""
    op = CATALOG.op(spec.op)
    if reason := refusal(spec, saved):
        return reason
    call = private(op, saved)
    with poisoned_allocations():
        returned = CATALOG.get_kernel(spec.op, spec.backend, name=spec.name)(**call)
    return reported_indices() + faults_of(op, spec, call, returned, private(op, saved))
