"""The tests that follow from a declaration."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import pytest
import torch

from kernelcat.ops.common.cases import Cases, Malformed
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.errors import NoKernelError
from kernelcat.registry.op import Call, Feature, Op
from kernelcat.registry.selector import call_reasons
from kernelcat.registry.spec import KernelBackend, KernelSpec
from kernelcat.registry.targets import resolve
from kernelcat.verification.compare import bits
from kernelcat.verification.machine import local_device
from kernelcat.verification.verify import differences, expected_results, refusal, tensors_of, verify

_DEVICE = local_device()


def specs_of(plugin: str) -> list[KernelSpec]:
    """The specs that an installed plug-in adds, with the references of its own ops. A broken plug-in raises."""
    found = [outcome for outcome in CATALOG.plugins.outcomes() if outcome.name == plugin]
    if not found:
        raise LookupError(f"no plug-in named {plugin!r} is installed and enabled")
    if failures := [outcome.failure for outcome in found if outcome.failure]:
        raise LookupError(f"the plug-in {plugin} was skipped: {failures[0]}")
    return [spec for outcome in found for spec in outcome.specs]


def _cases(name: str) -> Cases:
    if (target := CATALOG.op(name).cases) is None:
        raise LookupError(f"{name} declares no cases, so nothing can test it")
    return resolve(target)


def _id(value: Any) -> str:
    if isinstance(value, KernelSpec):
        return f"{_id(value.op)}-{value.label}"
    return getattr(value, "name", getattr(value, "argument", str(value))).removeprefix("attention.")


def _passes(outcome: list[str] | str) -> None:
    if isinstance(outcome, str):
        pytest.skip(outcome)
    assert outcome == []


def _first_runnable_case(spec: KernelSpec) -> str:
    cases, reason = _cases(spec.op), None
    for name in cases.tests:
        if not (reason := refusal(spec, cases.make(name, _DEVICE)[0])):
            return name
    pytest.skip(str(reason))


class Suite:
    """Subclass it under a name that starts with `Test`, and set `specs`.

    Each spec is tested on its op's cases. An op's own declaration is tested if its reference is among the specs.
    """

    specs: ClassVar[Sequence[KernelSpec]] = ()

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if not self.specs:
            raise ValueError(f"{type(self).__name__}.specs is empty, so nothing would be tested")
        ops = [op for spec in self.specs if spec is (op := CATALOG.op(spec.op)).reference_spec]
        rows: dict[str, Callable[[], list[Any]]] = {
            "spec,case": lambda: [(spec, case) for spec in self.specs for case in _cases(spec.op).tests],
            "op,feature": lambda: [(op, feature) for op in ops for feature in op.features],
            "op,bad": lambda: [(op, bad) for op in ops for bad in _cases(op.name).malformed],
            "kernel_spec": lambda: [spec for spec in self.specs if spec is not CATALOG.op(spec.op).reference_spec],
            "spec": lambda: list(self.specs),
            "op": lambda: ops,
        }
        wanted = (names for names in rows if set(names.split(",")) <= set(metafunc.fixturenames))
        if names := next(wanted, None):
            metafunc.parametrize(names, rows[names](), ids=_id)

    def test_matches_the_float64_reference(self, spec: KernelSpec, case: str) -> None:
        _passes(verify(spec, _cases(spec.op), case, _DEVICE))

    def test_each_declared_feature_is_exercised_by_a_case_that_the_spec_accepts(self, spec: KernelSpec) -> None:
        op, cases = CATALOG.op(spec.op), _cases(spec.op)
        calls = [Call.of(op, op.bind((), cases.make(name, "cpu")[0])) for name in cases.tests]
        accepted = [call for call in calls if not call_reasons(spec, call)]
        assert accepted
        assert {feature for call in accepted for feature in call.features} == spec.features

    def test_each_option_changes_the_answer(self, op: Op, feature: Feature) -> None:
        cases = _cases(op.name)
        on, off = cases.make(feature.name, "cpu")[0], {**cases.make(feature.name, "cpu")[0], **feature.off}
        assert feature.used(op.bind((), on))
        assert not feature.used(op.bind((), off))
        assert differences(op, cases, on, expected_results(op, cases, on), expected_results(op, cases, off))

    @pytest.mark.filterwarnings("ignore::kernelcat.FallbackWarning")
    def test_a_malformed_call_raises_before_writing_even_after_a_valid_one(
        self, op: Op, bad: Malformed, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        if bad.by_value:
            monkeypatch.setenv("KERNELCAT_CHECK", "1")
        good, call = (_cases(op.name).make(bad.case, _DEVICE)[0] for _ in range(2))
        call[bad.argument] = bad.value(op.bind((), call))
        before = {path: bits(tensor) for path, tensor in tensors_of(op, call).items()}
        CATALOG.get_kernel(op.name)(**good)
        for backend in (None, KernelBackend.TRITON):
            kernel = CATALOG.get_kernel(op.name, backend)
            if backend and not kernel.can_use(**good):
                continue
            with pytest.raises((ValueError, TypeError), match=rf"^{op.name}: .*\b{bad.blames or bad.argument}\b"):
                kernel(**call)
            assert bad.by_value or not kernel.can_use(**call)
        assert all(torch.equal(bits(tensor), before[path]) for path, tensor in tensors_of(op, call).items())

    def test_the_declaration_is_complete(self, op: Op) -> None:
        cases = _cases(op.name)
        assert op.reference.__doc__
        assert cases.malformed
        assert not cases.tests.keys() & cases.benchmarks.keys()
        assert cases.cost(op.bind((), cases.make(None, "cpu")[0])).bytes > 0
        for name in cases.benchmarks:
            op.enforce(op.check, op.bind((), cases.make(name, "meta")[0]))

    def test_the_launcher_has_the_signature_of_its_op(self, kernel_spec: KernelSpec) -> None:
        def outline(function: Callable[..., Any]) -> dict[str, tuple[Any, ...]]:
            """No call can tell the order of keyword-only parameters, so they have no place."""
            parameters = enumerate(inspect.signature(function).parameters.values())
            return {p.name: (p.kind, p.default, None if p.kind is p.KEYWORD_ONLY else place) for place, p in parameters}

        try:
            launcher = CATALOG.launcher(kernel_spec)
        except ModuleNotFoundError as error:
            # Only another package may be missing.
            if str(error.name).partition(".")[0] in ("kernelcat", kernel_spec.target.replace(":", ".").split(".")[0]):
                raise
            pytest.skip(str(error))
        assert outline(launcher) == outline(CATALOG.op(kernel_spec.op).reference)

    @pytest.mark.skipif(_DEVICE == "cpu", reason="needs a CUDA device")
    def test_graph_capture_works_or_is_declined_as_declared(self, spec: KernelSpec) -> None:
        op, cases, name = CATALOG.op(spec.op), _cases(spec.op), _first_runnable_case(spec)
        warm_up = cases.make(name, _DEVICE)[0]
        if not any(tensor.is_cuda for tensor in tensors_of(op, warm_up).values()):
            pytest.skip("takes no tensors")

        def capture_and_replay(kernel: Callable[..., Any], call: dict[str, Any]) -> Any:
            kernel(**warm_up)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                torch.zeros(1, device=_DEVICE)  # a graph with nothing in it warns
                returned = kernel(**call)
            graph.replay()
            return returned

        if spec.graph_safe:
            _passes(verify(spec, cases, name, _DEVICE, capture_and_replay))
        else:
            with pytest.raises(NoKernelError, match="CUDA graph"):
                verify(spec, cases, name, _DEVICE, capture_and_replay)
