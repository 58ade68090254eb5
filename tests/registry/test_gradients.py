"""With inputs that require gradients an op still runs, and a backward pass that reaches it raises."""

import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad

from kernelcat import get_kernel
from kernelcat.ops.common.cases import cases_of
from kernelcat.registry.results import named_results
from kernelcat.verification.verify import differences, results_of
from tests.support import DEVICE, case, each_op, ints

ATTENTION, ROPE = get_kernel("attention.attention"), get_kernel("attention.apply_rope")
WRITE, ATTEND = get_kernel("attention.write_paged_kv"), get_kernel("attention.paged_attention")
pytestmark = pytest.mark.filterwarnings("ignore::kernelcat.FallbackWarning")


def refused(op=""):
    return pytest.raises(NotImplementedError, match=f"{op} is forward only")


def learned(*shape):
    return torch.randn(shape, device=DEVICE, requires_grad=True)


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


@each_op()
def test_every_op_gives_its_usual_results_and_refuses_a_backward_pass(op):
    cases, kernel = cases_of(op), get_kernel(op.name)
    call, twin = (cases.make(None, DEVICE)[0] for _ in range(2))
    floats = [name for name, value in call.items() if is_float(value)]
    if not floats:
        pytest.skip("takes no floating-point tensor")
    call[floats[0]] = call[floats[0]].detach().requires_grad_()
    returned = kernel(**call)
    with torch.no_grad():
        want = results_of(op, cases, twin, kernel(**twin))
        assert differences(op, cases, call, results_of(op, cases, call, returned), want) == []
    spared = set(op.writes) - set(op.written(op.bind((), call)))
    for name, result in named_results(op, call, returned).items():
        if is_float(result) and name not in spared:
            with refused(op.name):
                result.float().sum().backward()


def residual(x, weight):
    q = x @ weight
    return x + ATTENTION(q, q, q)


def into_a_buffer(x, weight):
    q, out = x @ weight, torch.empty_like(x)
    ATTENTION(q, q, q, out=out)
    return x + out


def into_a_part_of_a_buffer(x, weight):
    q, (unused, out) = x @ weight, x.new_zeros(2, *x.shape).unbind()
    ATTENTION(q, q, q, out=out)
    return x + out + unused


def rotated_in_place(x, weight):
    q, k, v = (x @ weight).split(1, 1)
    ROPE(q, k, torch.arange(4, device=DEVICE), torch.ones(4, 16, device=DEVICE), inplace=True)
    return x + q + k + v


def through_a_cache(x, weight):
    keys, values = torch.zeros(2, 1, 4, 3, 16, device=DEVICE).unbind()
    WRITE(None, keys, values, torch.arange(4, device=DEVICE), k=x.detach(), v=x @ weight)
    return x + ATTEND(x.detach(), keys, values, ints([[0]]), ints([0, 4]), ints([4]), 4)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("block", [residual, into_a_buffer, into_a_part_of_a_buffer, rotated_in_place, through_a_cache])
def test_a_residual_connection_does_not_let_the_backward_pass_by(block, backend):
    torch.compiler.reset()
    x, weight = learned(4, 3, 16), learned(16, 16)
    run = torch.compile(block, backend=backend, fullgraph=True) if backend else block
    with torch.no_grad():
        want = block(x, weight)
    torch.testing.assert_close(run(x, weight), want)
    with refused():
        run(x, weight).sum().backward()
    with refused():
        torch.autograd.grad(run(x, weight).sum(), weight, allow_unused=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:a graph runs uncompiled")
def test_inductor_compiles_the_forward_pass_and_keeps_the_refusal():
    torch.compiler.reset()
    out = torch.compile(lambda q: ATTENTION(q, q, q), fullgraph=True)(learned(4, 3, 16))
    with refused("attention.attention"):
        out.sum().backward()


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_what_follows_a_detached_result_can_still_learn(backend):
    def head(q, weight):
        with torch.no_grad():
            first = ATTENTION(q, q, q)
        return ((first + ATTENTION(q, q, q).detach()) * weight).sum()

    q, weight = learned(4, 3, 16), learned()
    (torch.compile(head, backend=backend, fullgraph=True) if backend else head)(q, weight).backward()
    torch.testing.assert_close(weight.grad, 2 * ATTENTION(q, q, q).sum())
    assert q.grad is None


def by_dual_tensors(function, x):
    with torch.no_grad(), forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))))


def by_jvp(function, x):
    return torch.func.jvp(function, (x,), (x,))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("differentiate", [by_dual_tensors, by_jvp])
def test_forward_mode_is_refused_even_after_an_equal_call(differentiate, compiled):
    def block(q):
        return q + ATTENTION(q, q, q)

    torch.compiler.reset()
    q = torch.randn(4, 3, 16, device=DEVICE)
    block(q)
    with pytest.raises(NotImplementedError, match="attention computes no derivatives in forward mode"):
        (torch.compile(differentiate, backend="aot_eager") if compiled else differentiate)(block, q)


def test_forward_mode_may_go_round_an_op():
    q = torch.randn(4, 3, 16, device=DEVICE)
    _, tangent = by_dual_tensors(lambda x: x * ATTENTION(q, q, x.detach()), q)
    torch.testing.assert_close(tangent, q * ATTENTION(q, q, q))


def test_a_bound_launcher_refuses_too():
    q = learned(4, 3, 16)
    with refused():
        ATTENTION.bind(q, q, q)(q, q, q).sum().backward()


def test_a_cache_does_not_keep_every_step_alive_and_its_other_layers_stay_usable():
    layers, steps = torch.zeros(3, 1, 4, 1, 16, device=DEVICE).unbind(), []
    for step in range(6):
        x = learned(1, 1, 16)
        WRITE(None, layers[step % 3][..., :16], None, ints([step // 3]), k=x * 2)
        steps.append(weakref.ref(x))
    del x
    gc.collect()
    assert [step() for step in steps[1:]] == [None] * 5


def test_a_call_without_gradients_leaves_autograd_out():
    call = case("merge_state_triton")
    assert not any(result.requires_grad for result in get_kernel("attention.merge_state_triton")(**call))
