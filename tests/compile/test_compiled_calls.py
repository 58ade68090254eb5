"""Handles inside `torch.compile`."""

import numpy
import pytest
import torch
from torch import Tensor
from torch._dynamo.testing import CompileCounterWithBackend

from kernelcat import NewTensor, NoKernelError, Op, get_kernel, register_op, trace
from kernelcat.compiler.custom_ops import CUSTOM_OPS
from kernelcat.ops.common.cases import cases_of
from kernelcat.verification.verify import results_of
from tests.inventory.conftest import toy_catalog
from tests.support import DEVICE, case

__all__ = ["toy_catalog"]
pytestmark = pytest.mark.filterwarnings("ignore::kernelcat.FallbackWarning")

MERGE = get_kernel("attention.merge_states")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, **{"fullgraph": True} | options), counter


def step(qkv, pool, slots, tables, offsets, lengths, scale):
    k_cache, v_cache = pool[:, 0], pool[:, 1]
    q = get_kernel("attention.write_paged_kv")(qkv, k_cache, v_cache, slots, k_scale=scale, v_scale=0.5)
    attend = get_kernel("attention.paged_attention")
    return attend(q, k_cache, v_cache, tables, offsets, lengths, len(q), k_scale=scale, v_scale=0.5, return_lse=True)


def step_inputs(tokens, dtype):
    torch.manual_seed(tokens)
    pools = torch.zeros(2, 5, 2, 16, 3, 32, dtype=dtype, device=DEVICE)
    indices = (torch.arange(tokens), [[0, 1, 2, 3]], [0, tokens], [tokens])
    qkv, scale = torch.randn(tokens, 12 * 32, device=DEVICE).half(), torch.full((1,), 2.0, device=DEVICE)
    return qkv, pools[1], *(torch.as_tensor(values, device=DEVICE) for values in indices), scale


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.float8_e4m3fn, marks=pytest.mark.gpu)])
def test_a_serving_step_on_views_of_one_pool_is_one_graph_for_every_length(dtype):
    function, counter = compiled(step, "inductor", dynamic=True)
    for tokens in (7, 20, 41):
        ours, eager = step_inputs(tokens, dtype), step_inputs(tokens, dtype)
        torch.testing.assert_close(function(*ours), step(*eager), rtol=0, atol=0)
        assert torch.equal(ours[1]._base.float(), eager[1]._base.float())
    assert counter.frame_count == 1
    targets = {str(node.target) for node in counter.graphs[0].graph.nodes}
    assert targets >= {"kernelcat.write_paged_kv.default", "kernelcat.paged_attention.default"}


@torch.no_grad()
def test_a_strided_output_is_written_and_returned():
    def attend(q, k, out):
        options = {"layout": "HND", "block_sparse": (2, 1, 2, 1), "out_dtype": torch.float32}
        return get_kernel("attention.attention").bind(q, k, k)(q, k, k[..., :16], out=out.transpose(1, 2), **options)

    q, k = torch.randn(2, 2, 3, 5, 32, device=DEVICE, requires_grad=True)
    out = torch.empty(2, 5, 3, 16, device=DEVICE)
    result = compiled(attend)[0](q, k, out)
    assert result.data_ptr() == out.data_ptr() and not result.requires_grad
    torch.testing.assert_close(result, attend(q, k, torch.empty_like(out)))


def test_checks_pins_and_settings_apply_when_the_graph_runs():
    function, counter = compiled(lambda outputs, lses: MERGE(outputs, lses))
    outputs, lses = torch.ones(2, 3, 1, 8, device=DEVICE), torch.zeros(2, 3, 1, device=DEVICE)
    function(outputs, lses)
    with trace() as calls:
        function(outputs, lses)
    assert [row.calls for row in calls.served] == [1] and counter.frame_count == 1
    with pytest.raises(ValueError, match=r"attention\.merge_states: lses: expected shape"):
        function(outputs, lses[:, :2])
    with pytest.raises(NoKernelError, match="not float64"):
        compiled(lambda *parts: get_kernel(MERGE.op.name, "triton")(*parts))[0](outputs.double(), lses.double())


@pytest.mark.parametrize("op", ["seg_la_fwd", "expand_prefill_causally", "chunk_gated_delta_rule"])
def test_objects_namespaces_and_sizes_that_depend_on_values(op):
    kernel = get_kernel(f"attention.{op}")
    call, twin, cases = case(op), case(op), cases_of(kernel.op)
    got = results_of(kernel.op, cases, call, compiled(lambda call: kernel(**call))[0](call))
    torch.testing.assert_close(got, results_of(kernel.op, cases, twin, kernel(**twin)), equal_nan=True)


@pytest.mark.gpu
def test_a_step_is_captured_by_reduce_overhead():
    function = torch.compile(step, fullgraph=True, mode="reduce-overhead")
    ours, eager = (step_inputs(7, torch.float16) for _ in range(2))
    torch._dynamo.mark_static_address(ours[1])
    with trace() as calls:
        for _ in range(6):
            eager[0].copy_(ours[0].normal_())
            got = function(*ours)
    assert max(row.calls for row in calls.served) < 6, "later steps are replays"
    torch.testing.assert_close(got, step(*eager), rtol=0, atol=0)


def test_a_call_that_fits_no_schema_breaks_the_graph_and_says_why():
    kernel = get_kernel("attention.decode_attention_fwd")
    call, twin = (case("decode_attention_fwd", "score_mod") for _ in range(2))
    with pytest.raises(Exception, match="its schema cannot hold this value of score_mod"):
        compiled(lambda: kernel(**call))[0]()
    torch.compiler.reset()
    compiled(lambda: kernel(**call), fullgraph=False)[0]()
    kernel(**twin)
    assert torch.equal(call["o"], twin["o"])


def test_numbers_that_numpy_computes_in_the_function_are_still_numbers():
    def attend(x):
        scale, block = 1 / numpy.sqrt(x.shape[-1]), numpy.gcd(x.shape[0], 4)
        return get_kernel("attention.attention")(x, x, x, sm_scale=scale, block_sparse=(block, 1, 2, 1))

    x = torch.randn(6, 2, 32, device=DEVICE)
    torch.testing.assert_close(compiled(attend, fullgraph=False)[0](x), attend(x))


def test_a_launch_grid_is_traced():
    kernel = get_kernel("attention.get_num_kv_splits_triton")
    call, twin = (case("get_num_kv_splits_triton") for _ in range(2))
    grid = kernel.op.grid(kernel.op.bind((), call))
    compiled(lambda: kernel[grid](*call.values()))[0]()
    kernel(**twin)
    torch.testing.assert_close(call, twin)


def test_an_expanded_tensor_that_an_op_might_write_is_kept_out_of_the_graph():
    call = case("apply_rope", inplace=False)
    call["k"] = call["k"][:, :1].expand(call["k"].shape)
    assert "may write k" in CUSTOM_OPS["attention.apply_rope"].schema.encode(call)


def test_a_module_exports():
    class Merge(torch.nn.Module):
        def forward(self, outputs, lses):
            return MERGE(outputs, lses)

    small, large = ([torch.randn(2, tokens, *rest, device=DEVICE) for rest in ((1, 8), (1,))] for tokens in (3, 9))
    tokens = {1: torch.export.Dim("tokens")}
    program = torch.export.export(Merge(), tuple(small), dynamic_shapes=(tokens, tokens))
    torch.testing.assert_close(program.module()(*large), MERGE(*large))


def doubled(x: Tensor, times: int = 2) -> Tensor:
    return x * times


@pytest.mark.parametrize(
    ("reference", "returns", "reason"),
    [
        (doubled, lambda a: NewTensor(a.x.shape, a.x.dtype), None),
        (doubled, None, "it declares no `returns`"),
        (lambda x: x * 2, None, "its argument x has no type annotation"),
    ],
)
def test_a_users_op_is_a_custom_op_if_it_declares_enough(toy_catalog, reference, returns, reason):
    register_op(Op("toy.doubled", reference, returns=returns))
    function = compiled(lambda x: get_kernel("toy.doubled")(x) + 1, fullgraph=reason is None)[0]
    assert function(torch.ones(2)).tolist() == [3, 3]
    assert reason is None or reason in CUSTOM_OPS["toy.doubled"]


def unlisted_write(x: Tensor) -> None:
    x.zero_()


def clashing(x: Tensor, backend: str = "") -> Tensor:
    return x


def odd_default(x: Tensor, weights: Tensor = torch.ones(2)) -> Tensor:  # noqa: B008
    return x


@pytest.mark.parametrize(
    ("reference", "reason"), [(unlisted_write, "would drop it"), (clashing, "another slot"), (odd_default, "default")]
)
def test_an_op_that_would_be_a_wrong_custom_op_still_registers(toy_catalog, reference, reason):
    register_op(Op("toy.odd", reference, returns=lambda a: a.x))
    assert reason in CUSTOM_OPS["toy.odd"]
