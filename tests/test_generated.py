"""The suite that every op and spec inherits from its declaration."""

import inspect

import pytest
import torch

from kernelcat import KernelBackend, NoKernelError, get_kernel, list_kernels
from kernelcat.inventory.comparison import bits
from kernelcat.inventory.verification import differences, expected_results, refusal, tensors_of, verify
from kernelcat.ops.cases import cases_of
from kernelcat.ops.catalog import CATALOG
from kernelcat.registry.selector import Call, call_reasons
from tests.support import DEVICE

OPS = CATALOG.ops()
SPECS = list_kernels()
CASES = {op.name: cases_of(op) for op in OPS}


def ids(value):
    if hasattr(value, "label"):
        return f"{ids(CATALOG.op(value.op))}-{value.label}"
    return getattr(value, "name", getattr(value, "argument", str(value))).removeprefix("attention.")


def check(outcome):
    if isinstance(outcome, str):
        pytest.skip(outcome)
    assert outcome == []


@pytest.mark.parametrize(("spec", "case"), [(s, case) for s in SPECS for case in CASES[s.op].tests], ids=ids)
def test_matches_the_float64_reference(spec, case):
    check(verify(spec, CASES[spec.op], case, DEVICE))


@pytest.mark.parametrize("spec", SPECS, ids=ids)
def test_each_declared_feature_is_exercised_by_a_case_that_the_spec_accepts(spec):
    op, cases = CATALOG.op(spec.op), CASES[spec.op]
    calls = [Call.of(op, op.bind((), cases.make(name, "cpu")[0])) for name in cases.tests]
    accepted = [call for call in calls if not call_reasons(spec, call)]
    assert accepted
    assert {feature for call in accepted for feature in call.features} == spec.features


@pytest.mark.parametrize(("op", "feature"), [(op, feature) for op in OPS for feature in op.features], ids=ids)
def test_each_option_changes_the_answer(op, feature):
    cases = CASES[op.name]
    on, off = cases.make(feature.name, "cpu")[0], cases.make(feature.name, "cpu")[0] | feature.off
    assert feature.used(op.bind((), on))
    assert not feature.used(op.bind((), off))
    assert differences(op, cases, on, expected_results(op, cases, on), expected_results(op, cases, off))


@pytest.mark.parametrize(("op", "bad"), [(op, bad) for op in OPS for bad in CASES[op.name].malformed], ids=ids)
@pytest.mark.filterwarnings("ignore::kernelcat.FallbackWarning")
def test_a_malformed_call_raises_before_writing_even_after_a_valid_one(op, bad, monkeypatch):
    if bad.by_value:
        monkeypatch.setenv("KERNELCAT_CHECK", "1")
    good = CASES[op.name].make(bad.case, DEVICE)[0]
    call = CASES[op.name].make(bad.case, DEVICE)[0]
    call[bad.argument] = bad.value(op.bind((), call))
    before = {path: bits(tensor) for path, tensor in tensors_of(op, call).items()}
    get_kernel(op.name)(**good)
    for backend in (None, KernelBackend.TRITON):
        kernel = get_kernel(op.name, backend)
        if backend and not kernel.can_use(**good):
            continue
        with pytest.raises((ValueError, TypeError), match=rf"^{op.name}: .*\b{bad.blames or bad.argument}\b"):
            kernel(**call)
        assert bad.by_value or not kernel.can_use(**call)
    assert all(torch.equal(bits(tensor), before[path]) for path, tensor in tensors_of(op, call).items())


@pytest.mark.parametrize("op", OPS, ids=ids)
def test_the_declaration_is_complete(op):
    cases = CASES[op.name]
    assert op.reference.__doc__
    assert cases.malformed
    assert not cases.tests.keys() & cases.benchmarks.keys()
    assert cases.cost(op.bind((), cases.make(None, "cpu")[0])).bytes > 0
    for name in cases.benchmarks:
        op.enforce(op.check, op.bind((), cases.make(name, "meta")[0]))
    assert all(spec.priority < 100 for spec in list_kernels(op.name)), "a user's spec must outrank it"


@pytest.mark.parametrize("spec", [spec for spec in SPECS if spec.backend is not KernelBackend.REFERENCE], ids=ids)
def test_the_launcher_has_the_signature_of_its_op(spec):
    def outline(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    try:
        launcher = CATALOG.launcher(spec)
    except ModuleNotFoundError as error:
        if error.name.startswith("kernelcat"):
            raise
        pytest.skip(str(error))
    assert outline(launcher) == outline(CATALOG.op(spec.op).reference)


def first_runnable_case(spec):
    cases = CASES[spec.op]
    for name in cases.tests:
        if not (reason := refusal(spec, cases.make(name, DEVICE)[0])):
            return name
    pytest.skip(reason)


@pytest.mark.gpu
@pytest.mark.parametrize("spec", SPECS, ids=ids)
def test_graph_capture_works_or_is_declined_as_declared(spec):
    op, cases, name = CATALOG.op(spec.op), CASES[spec.op], first_runnable_case(spec)
    warm_up = cases.make(name, DEVICE)[0]
    if not any(tensor.is_cuda for tensor in tensors_of(op, warm_up).values()):
        pytest.skip("takes no tensors")

    def capture_and_replay(kernel, call):
        kernel(**warm_up)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            torch.zeros(1, device=DEVICE)  # a graph with nothing in it warns
            returned = kernel(**call)
        graph.replay()
        return returned

    if spec.graph_safe:
        check(verify(spec, cases, name, DEVICE, capture_and_replay))
    else:
        with pytest.raises(NoKernelError, match="CUDA graph"):
            verify(spec, cases, name, DEVICE, capture_and_replay)
