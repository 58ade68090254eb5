"""Every index argument of every op, too high and too low, on tensors with guard zones round them.

Without `--slow` or a GPU, each argument is tried in one small case, on the op's first kernel.
"""

import functools
import math

import pytest
import torch

from kernelcat import KernelBackend, list_kernels
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.verification.verify import refusal, tensors_of
from tests.hardening.calls import accepts, mapped
from tests.indices.corruptions import corruptions, index_paths
from tests.indices.judging import Case, faults_of, guarded, run


@functools.cache
def cases_by_path(name):
    """For each index argument of an op, the cases that have it, with their FLOPs.

    Those are infinite if the case computes nothing, or leaves a bad value without good ones on both sides.
    """
    op, found = CATALOG.op(name), {}
    for case in cases_of(op).tests:
        call = cases_of(op).make(case, "cpu")[0]
        tensors, flops = tensors_of(op, call), cases_of(op).cost(op.bind((), call)).flops
        for path in index_paths(op, call):
            size = tensors[path].numel() if path in tensors else call[path]
            found.setdefault(path, {})[case] = flops if flops and size >= 3 else math.inf
    return found


def pytest_generate_tests(metafunc):
    rows = []
    for op in CATALOG.ops():
        specs = list_kernels(op.name, KernelBackend.TRITON)
        first = next((spec for spec in specs if all(c.max_sm is None for c in spec.capabilities)), None)
        for spec in specs:
            for path in cases_by_path(op.name):
                name = f"{op.name.removeprefix('attention.')}-{spec.name}-{path}"
                if spec is first:
                    rows.append(pytest.param(spec, path, False, id=name))
                rows.append(pytest.param(spec, path, True, id=f"{name}-thorough", marks=pytest.mark.slow))
    metafunc.parametrize("spec,path,thorough", rows)


def accepted(spec, op, path, cases):
    """Each of `cases` that the spec runs, with its call. If none has `path` in 64 bits, the first is also widened."""
    narrow, has_wide = [], False
    for case in cases:
        if not refusal(spec, call := guarded(op, case).call):
            dtype = getattr(tensors_of(op, call).get(path), "dtype", None)
            narrow += [case] * (dtype == torch.int32)
            has_wide |= dtype == torch.int64
            yield case, call
    if narrow and not has_wide:
        # With all its indices widened at once, a case compiles one kernel for the tests of them all.
        for paths in (index_paths(op, guarded(op, narrow[0]).call), [path]):
            call = guarded(op, case := narrow[0]._replace(widened=tuple(paths))).call
            if accepts(spec, call, {}):
                yield case, call
                break


def test_a_bad_index_stays_inside_and_is_reported(spec, path, thorough):
    op, faults, widths = CATALOG.op(spec.op), [], set()
    work = cases_by_path(op.name)[path]
    for case, clean in accepted(spec, op, path, map(Case, work if thorough else sorted(work, key=work.get))):
        # Far values are tried once for each width of the argument.
        width = getattr(tensors_of(op, clean).get(path), "dtype", None)
        on_host = mapped(op, clean, lambda _, tensor: tensor.cpu())
        bad = corruptions(op, on_host, path, thorough and (width not in widths or case.name == "strided"))
        widths.add(width)
        returned, reported = run(spec, op, clean)
        assert reported is None
        for corruption in bad:
            faults += [f"{case}, {corruption}: {f}" for f in faults_of(spec, op, case, corruption, clean, returned)]
        if not thorough:
            break
    if not widths:
        pytest.skip(f"{spec.label} runs no case with {path} here")
    assert not faults, "\n".join(faults[:12])
