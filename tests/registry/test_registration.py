"""Declaring ops and specs, and finding them again."""

import copy
import dataclasses
import inspect

import pytest
import torch

from kernelcat import CapabilityRequirement, FormatSignature, KernelBackend, KernelSpec, Op, get_kernel
from kernelcat.registry.errors import MalformedCallError
from tests.registry import toy
from tests.registry.toy import NAME, X


@pytest.mark.parametrize("typo", ["attention.merge_stat_triton", "merge_state_tritn", "atention.MERGE_STATE_TRITON"])
def test_an_unknown_op_suggests_the_nearest_name_first(typo):
    with pytest.raises(LookupError, match=rf"unknown op '{typo}'; did you mean attention.merge_state_triton\b"):
        get_kernel(typo)


def test_a_name_like_no_other_points_to_the_list():
    with pytest.raises(LookupError, match="`kernelcat list`"):
        get_kernel("attention.zzzzzz")


def test_registering_the_same_thing_twice_is_harmless(world):
    assert world.add(features=["window"]) is world.add(features={"window"})
    assert world.catalog.register_op(dataclasses.replace(world.op)) is world.op
    assert len(world.catalog.list_kernels()) == 2


@pytest.mark.parametrize("change", [{"launcher": "other"}, {"priority": 1}, {"capabilities": toy.HOPPER_ONLY}])
def test_a_conflicting_spec_raises_and_changes_nothing(world, change):
    first = world.add(name="mine")
    with pytest.raises(ValueError, match="already has a different spec named triton/mine"):
        world.add(name="mine", **change)
    assert world.catalog.list_kernels(backend="triton") == [first]


def test_a_conflicting_op_raises(world):
    with pytest.raises(ValueError, match=f"already registered as {NAME}"):
        world.catalog.register_op(Op(NAME, toy.other))


def test_a_new_spec_takes_effect_on_existing_handles(world):
    world.add("cuda")
    free, pinned = world.kernel(), world.kernel("cuda")
    assert (free(X), pinned(X)) == ("cuda", "cuda")
    world.add("triton")
    world.add("cuda", "other", priority=101)
    assert (free(X), pinned(X)) == ("triton", "other")


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"op": "toy.gathr"}, LookupError, f"did you mean {NAME}"),
        ({"backend": "metal"}, ValueError, "use triton, cuda or reference"),
        ({"target": "module.attribute"}, ValueError, "module:attribute"),
        ({"target": toy.triton}, ValueError, "module:attribute"),
        ({"prepare": "module"}, ValueError, "module:attribute"),
        ({"features": ["windows"]}, ValueError, "no feature 'windows'; it has window"),
        ({"features": "window"}, TypeError, "features: expected a collection"),
        ({"format_signature": FormatSignature(roles={"k": ["float16"]})}, ValueError, "no tensor role 'k'"),
        ({"requires": ["triton>>3"]}, ValueError, "triton>>3"),
        ({"capabilities": CapabilityRequirement.cuda()}, TypeError, "capabilities: expected a collection"),
        ({"capabilities": ["sm90"]}, TypeError, "capabilities: expected a collection"),
        ({"can_use": [lambda a: True]}, TypeError, "can_use: expected a collection of Rule"),
    ],
)
def test_a_faulty_spec_is_refused_when_it_is_declared(world, fields, error, message):
    with pytest.raises(error, match=message):
        world.add(**fields)


def test_faulty_parts_of_a_declaration_are_refused():
    with pytest.raises(TypeError, match=r"a pair such as \(9, 0\)"):
        CapabilityRequirement.cuda(min_sm=90)
    with pytest.raises(ValueError, match="above max_sm"):
        CapabilityRequirement.cuda(min_sm=(9, 0), max_sm=(8, 0))
    with pytest.raises(TypeError, match="supported_dtypes"):
        FormatSignature("bfloat16")
    with pytest.raises(ValueError, match="no argument 'out'"):
        Op(NAME, toy.reference, writes=["out"])
    with pytest.raises(TypeError, match="writes: expected a sequence"):
        Op(NAME, toy.reference, writes="x")


def test_backends_and_dtypes_may_be_given_in_either_form():
    by_name = KernelSpec(NAME, "CUDA", "a:b", format_signature=FormatSignature(("bfloat16",)))
    assert by_name == KernelSpec(NAME, KernelBackend.CUDA, "a:b", format_signature=FormatSignature([torch.bfloat16]))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (None, ["toy.gather", "toy.gather_rows", "toy.scatter"]),
        ("toy.gather", ["toy.gather"]),
        ("gather", ["toy.gather"]),
        ("gath", ["toy.gather", "toy.gather_rows"]),
        ("*er", ["toy.gather", "toy.scatter"]),
        ("s*r", ["toy.scatter"]),
        ("nothing", []),
    ],
)
def test_patterns(world, pattern, expected):
    for name in ("toy.scatter", "toy.gather_rows"):
        world.catalog.register_op(Op(name, toy.reference))
    assert [spec.op for spec in world.catalog.list_kernels(pattern)] == expected


def test_a_handle_stands_in_for_a_function(world):
    kernel = world.kernel()
    assert inspect.signature(kernel) == inspect.signature(toy.reference)
    assert kernel.__doc__ == "The toy op."
    assert copy.deepcopy({"attend": kernel})["attend"] is kernel is world.kernel()
    with pytest.raises(TypeError, match="not iterable"):
        iter(kernel)


def variadic(a, /, b=2, *rest, c, **options): ...


def plain(a, b=2, *, c, d=4): ...


@pytest.mark.parametrize("function", [plain, variadic])
@pytest.mark.parametrize("args", [(), (1,), (1, 2), (1, 2, 3)])
@pytest.mark.parametrize("names", ["", "c", "ac", "bc", "cba", "cd", "ce", "d"])
def test_arguments_bind_as_python_binds_them(function, args, names):
    op, kwargs = Op(NAME, function), {name: name for name in names}
    try:
        expected = inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        with pytest.raises(MalformedCallError, match=f"^{NAME}: "):
            op.bind(args, kwargs)
    else:
        expected.apply_defaults()
        assert list(vars(op.bind(args, kwargs)).items()) == list(expected.arguments.items())


def test_a_launch_grid_must_be_the_one_that_the_arguments_imply(world):
    world.catalog.register_op(Op("toy.rows", toy.reference, grid=lambda a: (len(a.x),)))
    kernel = world.catalog.get_kernel("toy.rows")
    assert kernel[(3,)](X) == kernel[3, 1](X) == "reference"
    with pytest.raises(ValueError, match=r"grid: expected \(3,\), got \(2,\)"):
        kernel[(2,)](X)
    with pytest.raises(TypeError, match="takes no launch grid"):
        world.kernel()[(3,)]
