"""What every op's custom op inherits from its declaration."""

import pytest
import torch

from kernelcat import get_kernel
from kernelcat.compiler.custom_ops import CUSTOM_OPS, encoded
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.results import NewTensor, parts_of
from kernelcat.verification.verify import differences, results_of, tensors_of
from tests.support import DEVICE, each_op

WITHOUT_TENSORS = ["attention.build_rope_table", "attention.precompute_freqs_cis"]
pytestmark = pytest.mark.filterwarnings("ignore::kernelcat.FallbackWarning")


@each_op(leaving_out=WITHOUT_TENSORS)
def test_the_declared_results_are_the_real_ones(op):
    custom, cases = CUSTOM_OPS[op.name], cases_of(op)
    assert not isinstance(custom, str), custom
    for name in cases.tests:
        call = cases.make(name, DEVICE)[0]
        assert isinstance(encoded(custom, (), call)[1], dict) or call["score_mod"] is not None
        if not op.returns:
            continue
        given = {t.untyped_storage().data_ptr() for t in tensors_of(op, call).values() if t.numel()}
        planned, real = custom.planned(call), get_kernel(op.name)(**call)
        for plan, part in zip(parts_of(planned), parts_of(real), strict=True):
            if isinstance(plan, NewTensor):
                sizes = zip(plan.shape, part.shape, strict=True)
                assert plan.dtype == part.dtype and all(size in (None, actual) for size, actual in sizes), name
                assert not part.numel() or part.untyped_storage().data_ptr() not in given, name
            elif isinstance(plan, torch.Tensor):
                assert plan.is_set_to(part), name
            else:
                assert plan == part, name


def zeroing(allocate):
    def zeroed(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        return tensor.zero_() if type(tensor) is torch.Tensor and tensor.device.type == DEVICE else tensor

    return zeroed


@each_op(leaving_out=WITHOUT_TENSORS)
def test_opcheck(op, monkeypatch):
    def allclose(a, b, *args, original=torch.allclose, **kwargs):
        """`opcheck` looks for mutations with it, and it cannot take fp8."""
        return original(*(t.float() if t.itemsize == 1 else t for t in (a, b)), *args, **kwargs)

    monkeypatch.setattr(torch, "allclose", allclose)
    # It also compares the parts of a result that an op leaves undefined, so they must not hold what memory did.
    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, zeroing(getattr(owner, name)))
    custom = CUSTOM_OPS[op.name]
    slots = encoded(custom, (), cases_of(op).make(None, DEVICE)[0])[1]
    assert set(torch.library.opcheck(custom.overload, (), slots).values()) == {"SUCCESS"}
    written = {argument.name for argument in custom.overload._schema.arguments if argument.is_write}
    assert {slot.argument for slot in custom.schema.slots if slot.name in written} == {*op.writes, *op.scratch}


@each_op(leaving_out=WITHOUT_TENSORS)
def test_arguments_come_out_of_the_schema_as_they_went_in(op):
    custom, cases = CUSTOM_OPS[op.name], cases_of(op)
    for name in cases.tests:
        call = cases.make(name, "cpu")[0]
        if isinstance(slots := encoded(custom, (), call)[1], dict):
            decoded = custom.schema.decode([slots.get(slot.name, slot.default) for slot in custom.schema.slots])
            assert outline(op, decoded) == outline(op, call), name


def outline(op, call):
    def plain(value):
        if isinstance(value, (list, tuple)):
            return [plain(item) for item in value]
        read = {name: plain(part) for name in op.attributes if (part := getattr(value, name, None)) is not None}
        return id(value) if isinstance(value, torch.Tensor) else read or value

    return {name: plain(value) for name, value in vars(op.bind((), call)).items()}


@pytest.mark.gpu
@each_op(leaving_out=WITHOUT_TENSORS)
def test_a_compiled_call_gives_the_eager_results(op):
    torch.compiler.reset()
    cases, kernel = cases_of(op), get_kernel(op.name)
    compiled = torch.compile(lambda call: kernel(**call), fullgraph=True, dynamic=True)
    call, twin = (cases.make(None, DEVICE)[0] for _ in range(2))
    got, want = results_of(op, cases, call, compiled(call)), results_of(op, cases, twin, kernel(**twin))
    assert differences(op, cases, call, got, want) == []


@pytest.mark.parametrize("name", WITHOUT_TENSORS)
def test_an_op_without_a_custom_op_says_why(name):
    assert "takes no tensor" in CUSTOM_OPS[name]


def returns_one_tensor_and_may_write(op):
    custom = CUSTOM_OPS[op.name]
    if isinstance(custom, str) or not op.writes or op.signature.return_annotation != "Tensor":
        return False
    return all(op.signature.parameters[name].default is None for name in (*op.writes, *op.scratch))


@each_op(leaving_out=[op.name for op in CATALOG.ops() if not returns_one_tensor_and_may_write(op)])
def test_inductor_compiles_a_call_that_leaves_out_all_that_it_could_write(op):
    torch.compiler.reset()
    cases, kernel = cases_of(op), get_kernel(op.name)
    call = cases.make(None, DEVICE)[0] | dict.fromkeys(op.writes)
    got, want = torch.compile(lambda call: kernel(**call), fullgraph=True)(call), kernel(**call)
    assert differences(op, cases, call, results_of(op, cases, call, got), results_of(op, cases, call, want)) == []
