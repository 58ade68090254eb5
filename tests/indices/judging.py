"""Running a call with bad indices between guard zones, and comparing what it did with the clean call."""

import re
from typing import NamedTuple

import torch

from kernelcat import BadIndexError, check_indices
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.ops.common.regions import as_bits
from kernelcat.registry.results import named_results
from kernelcat.verification.compare import bits
from kernelcat.verification.verify import differences, expected_results, refusal, results_of, tensors_of
from tests.hardening.calls import mapped
from tests.indices.guards import FilledAllocations, Guarded, confined_to_arguments, unwritten
from tests.support import DEVICE


class Case(NamedTuple):
    """One of an op's cases, with other `sizes`, in which the tensors at the paths `widened` become int64."""

    name: str | None
    widened: tuple[str, ...] = ()
    sizes: dict | None = None


def guarded(op, case):
    """A case between guard zones. Outputs that it fills with NaN hold a finite number instead."""
    cases = cases_of(op)
    call = cases.make(case.name, DEVICE, **case.sizes or {})[0]
    if case.widened:
        call = mapped(op, call, lambda path, tensor: tensor.long() if path in case.widened else tensor)
    guard = Guarded(call, tensors_of(op, call).values(), op.attributes)
    for name in op.written(op.bind((), call)):
        tensor = guard.call.get(name)
        if name not in cases.pools and isinstance(tensor, torch.Tensor) and tensor.float().isnan().all():
            as_bits(tensor).fill_(as_bits(unwritten(tensor)))
    return guard


def run(spec, op, call):
    """Past the handle, which on a CPU would refuse the values at once. Returns the result and what was reported."""
    launcher = CATALOG.get_kernel(spec.op, spec.backend, name=spec.name).bind(**call)
    with confined_to_arguments(), FilledAllocations():
        returned = launcher(**call)
    try:
        check_indices(wait=True)
    except BadIndexError as error:
        return returned, str(error)
    return returned, None


def tensor_results(op, call, returned):
    return {name: t for name, t in named_results(op, call, returned).items() if isinstance(t, torch.Tensor)}


def same(a, b):
    # Copied as booleans, the bytes of an unwritten mask would all become 1.
    a, b = as_bits(a), as_bits(b)
    return (bits(a) == bits(b)).reshape(*a.shape, -1).all(-1) if a.numel() else torch.zeros_like(a, dtype=torch.bool)


def resized(got, clean):
    """A returned tensor whose size follows the indices, at the clean call's size. None of it may be unwritten."""
    if (
        not isinstance(got, torch.Tensor)
        or got.shape == clean.shape
        or same(got, unwritten(got).expand(got.shape)).any()
    ):
        return got
    shared, result = tuple(map(slice, map(min, got.shape, clean.shape))), clean.clone()
    result[shared] = got[shared]
    return result


def mend(op, got, clean, before):
    """Put the clean call's values where a bad index may leave its mark, so that the rest can be compared."""
    pools = {id(got[name]) for name in cases_of(op).pools if name in got}
    for name, tensor in {id(t): (name, t) for name, t in reversed(got.items())}.values():
        untouched = same(tensor, before[name] if name in before else unwritten(tensor).expand(tensor.shape))
        if tensor.is_floating_point():
            marked = tensor.float().isnan() | (untouched & (id(tensor) in pools))
        else:
            # Integers have no NaN. Each family's tests say what stands in its place; here it must only be written.
            marked = ~untouched | (id(tensor) in pools)
        as_bits(tensor).copy_(torch.where(marked, as_bits(clean[name]), as_bits(tensor)))


def faults_of(spec, op, case, corruption, clean_call, clean_returned):
    cases, guard = cases_of(op), guarded(op, case)
    call = guard.call
    objection = corruption.objection(op, call) if op.check_values else None
    good = corruption.apply(op, call)
    if refusal(spec, call):
        return []
    before = {path: tensor.clone() for path, tensor in tensors_of(op, call).items()}
    unused = Guarded(call, tensors_of(op, call).values(), op.attributes).call
    returned, reported = run(spec, op, call)

    faults = [] if guard.intact() else ["wrote into a guard zone"]
    written = {call[name].untyped_storage().data_ptr() for name in (*op.writes, *op.scratch) if name in before}
    for path, tensor in tensors_of(op, call).items():
        if tensor.untyped_storage().data_ptr() not in written and not torch.equal(bits(tensor), bits(before[path])):
            faults.append(f"changed {path}")
    if objection is None:
        # The value is a filler or is never used, so the reference says what is right.
        want = expected_results(op, cases, unused)
        faults += [f"reported {reported}"] if reported else []
        return faults + differences(op, cases, call, results_of(op, cases, call, returned), want)

    # A kernel that has no use for a bad value may give the clean result. One that reports may mark what it spoils.
    corruption._replace(value=good).apply(op, call)
    if reported:
        names = {corruption.path.rpartition(".")[2], objection.partition(":")[0].rpartition(".")[2]}
        if not reported.startswith(f"{op.name}: ") or not names & set(re.findall(r"\w+", reported.split(": ")[1])):
            faults.append(f"reported {reported}")
        if isinstance(returned, tuple):
            returned = tuple(map(resized, returned, clean_returned))
        clean = tensor_results(op, clean_call, clean_returned)
        mend(op, tensor_results(op, call, returned), clean, before)
    got, want = results_of(op, cases, call, returned), results_of(op, cases, clean_call, clean_returned)
    unlike = differences(op, cases, call, got, want, leeway=2.0)
    return faults + [fault if reported else f"reported nothing, and {fault}" for fault in unlike]
