"""What a handle checks, and what it may remember between calls."""

import dataclasses
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kernelcat import Op, Rule
from kernelcat.registry import handle
from kernelcat.registry.device import Device
from tests.registry import toy
from tests.registry.toy import NAME, X

pytestmark = pytest.mark.filterwarnings("ignore::kernelcat.FallbackWarning")


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X[0],), {"window": 1}, r"x: expected shape \[T, D\], got \[4\]"),
        ((X, X.T), {}, r"cache: expected shape \[_, D\] with D = 4, got \[4, 3\]"),
        (([1.0],), {}, "x: expected a tensor, got list"),
        ((X,), {"window": 1.0}, "window: expected an integer, got 1.0"),
        ((X,), {"window": True}, "window: expected an integer, got True"),
        ((X,), {"window": -1}, "window: expected at least 0, got -1"),
        ((X,), {"windows": 1}, "unexpected keyword argument 'windows'"),
        ((), {}, "missing a required argument: 'x'"),
    ],
)
@pytest.mark.parametrize("backend", [None, "triton", "reference"])
def test_a_malformed_call_is_an_error_even_after_a_valid_one(world, backend, args, kwargs, message):
    world.add(features=["window"])
    kernel = world.kernel(backend)
    kernel(X, window=1)
    for method in (kernel, kernel.select, kernel.bind, kernel.explain):
        with pytest.raises(ValueError, match=f"^{NAME}: .*{message}"):
            method(*args, **kwargs)
    assert kernel.can_use(*args, **kwargs) is False


def test_index_values_are_checked_at_every_call_on_the_cpu(world):
    world.device, rows = Device("cpu"), torch.tensor([0, 2])
    assert world.kernel()(X, rows=rows) == "reference"
    rows[1] = 3
    with pytest.raises(ValueError, match=f"{NAME}: rows: expected values of at most 2, got 3"):
        world.kernel()(X, rows=rows)


@pytest.mark.parametrize("backend", ["cuda", "reference"])
def test_a_kernel_that_trusts_its_indices_is_never_given_a_bad_one(world, backend):
    world.add("cuda", trusts_indices=True)
    kernel, rows = world.kernel(backend), torch.tensor([2])
    for run in (kernel, kernel.bind(X, rows=rows)):
        assert run(X, rows=rows) == backend
        with pytest.raises(ValueError, match=f"{NAME}: rows: expected values of at least 0, got -1"):
            run(X, rows=rows - 3)
    with pytest.raises(ValueError, match="graph_safe: expected False"):
        world.add(trusts_indices=True, graph_safe=True)


def test_a_reference_is_captured_only_if_it_takes_no_indices(world):
    capturable = dataclasses.replace(world.op, reference_graph_safe=True)
    assert not capturable.reference_spec.graph_safe
    assert dataclasses.replace(capturable, check_values=None).reference_spec.graph_safe


def test_index_values_are_read_on_a_gpu_only_on_request_and_never_during_capture(world, monkeypatch):
    world.add(graph_safe=True)
    rows = torch.tensor([-1])
    assert world.kernel()(X, rows=rows) == "triton"
    monkeypatch.setenv("KERNELCAT_CHECK", "1")
    assert world.kernel().can_use(X, rows=rows)
    with pytest.raises(ValueError, match="rows: expected values of at least 0, got -1"):
        world.kernel()(X, rows=rows)
    world.capturing = True
    assert world.kernel()(X, rows=rows) == "triton"


def test_equal_metadata_is_judged_once(world):
    world.add()
    for _ in range(5):
        assert world.kernel()(torch.rand(3, 4), layer=SimpleNamespace(scale=1.0)) == "triton"
    assert world.checks == 1


class Layer(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale


@pytest.mark.parametrize(
    ("first", "second", "holds"),
    [
        (X, X[:2], lambda v: len(v) == 3),
        (X, X.T.contiguous().T, lambda v: v.is_contiguous()),
        (X, X.half(), lambda v: v.dtype == torch.float32),
        (torch.nn.Parameter(X), torch.nn.Parameter(X.half()), lambda v: v.dtype == torch.float32),
        (None, X, lambda v: v is None),
        (1, True, lambda v: v is not True),
        (1.0, 2.0, lambda v: v == 1),
        (np.int64(1), np.int64(2), lambda v: v == 1),
        (np.True_, np.False_, bool),
        (np.arange(2), np.arange(3), lambda v: len(v) == 2),
        (range(2), range(3), lambda v: len(v) == 2),
        ("neox", "gptj", lambda v: v == "neox"),
        (torch.float16, torch.bfloat16, lambda v: v == torch.float16),
        ([1, 2], [1, 3], lambda v: max(v) == 2),
        ([X], [X.half()], lambda v: v[0].dtype == torch.float32),
        ({"a": 1}, {"b": 1}, lambda v: "a" in v),
        (toy.triton, toy.cuda, lambda v: v is toy.triton),
        (SimpleNamespace(scale=1), SimpleNamespace(scale=2), lambda v: v.scale == 1),
        (SimpleNamespace(scale=None), SimpleNamespace(), lambda v: hasattr(v, "scale")),
    ],
)
def test_a_changed_argument_never_gets_a_stale_choice(world, first, second, holds):
    world.add(can_use=[Rule("the first", lambda a: holds(a.layer))])
    assert [world.kernel()(X, layer=value) for value in (first, second, first)] == ["triton", "reference", "triton"]


@pytest.mark.parametrize("holder", [SimpleNamespace, Layer])
def test_an_object_that_is_changed_in_place_is_judged_again(world, holder):
    world.add(can_use=[Rule("no scale", lambda a: a.layer.scale == 1)])
    layer = holder(scale=1)
    assert world.kernel()(X, layer=layer) == "triton"
    layer.scale = 2
    assert world.kernel()(X, layer=layer) == "reference"


def test_equal_values_under_other_keywords_are_another_call(world):
    world.add(can_use=[Rule("no cache", lambda a: a.cache is None)])
    assert (world.kernel()(X, rows=X), world.kernel()(X, cache=X)) == ("triton", "reference")


def test_the_memo_is_bounded(world):
    world.add(features=["window"])
    kernel = world.kernel()
    for window in range(2 * handle._MEMO_SIZE + 10):
        kernel(X, window=window)
    assert 0 < len(kernel._memo) <= handle._MEMO_SIZE


@pytest.mark.parametrize("window", [0, 1], ids=["kernel", "fallback"])
def test_the_memo_keeps_no_argument_alive(world, window):
    world.add()
    x, layer = torch.ones(3, 4), Layer(torch.ones(1))
    world.kernel()(x, window=window, layer=layer)
    references = weakref.ref(x), weakref.ref(layer)
    del x, layer
    assert [reference() for reference in references] == [None, None]


def test_bind_gives_the_bare_launcher(world):
    world.add()
    assert world.kernel().bind(X) is toy.triton


def test_like_a_kernel_the_reference_computes_no_gradients(world):
    world.catalog.register_op(Op("toy.double", lambda x: 2 * x))
    with pytest.raises(NotImplementedError, match="forward only"):
        world.catalog.get_kernel("toy.double")(torch.ones(2, requires_grad=True)).sum().backward()
    assert torch.is_grad_enabled()


def test_like_a_kernel_the_reference_keeps_its_precision_under_autocast(world):
    world.catalog.register_op(Op("toy.square", lambda x: x @ x))
    with torch.autocast("cpu", torch.bfloat16):
        assert world.catalog.get_kernel("toy.square")(torch.tensor([[257.0]])).item() == 257**2
