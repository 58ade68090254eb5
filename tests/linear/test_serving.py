"""What a server needs of the linear kernels: one compilation, any size, linear growth, and fresh metadata."""

import sys

import pytest
import torch

from kernelcat import get_kernel, list_kernels
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.verification.verify import tensors_of
from tests.far_memory import arena_of, wait_for_memory
from tests.support import DEVICE, case, faults_of

triton = pytest.importorskip("triton")

CHUNKED, SEG_LA = "chunk_gated_delta_rule", "seg_la_fwd"
PLANNED = "kernelcat.kernels.triton.linear.", "kernelcat.kernels.triton.recurrent."
# An op, a case and its overrides, for each way through the launchers. `batch` and `tokens` are left to vary.
PATHS = {
    "chunked": (CHUNKED, "model_dims", {}),
    "chunked_packed": (CHUNKED, "model_dims", {"packed": True}),
    "recurrent": ("fused_recurrent_gated_delta_rule", "l2norm", {}),
    "kda": ("fused_recurrent_kda_fwd", "l2norm", {"packed": True}),
    "prefill": (SEG_LA, "tree", {"mask_dtype": None, "gap": 1}),
    "chain": (SEG_LA, "chain", {}),
    "tree": (SEG_LA, "tree", {}),
    "lightning": ("lightning_attention", "history", {}),
    "decode": ("linear_decode_forward_triton", "padding", {}),
}


def launcher(name):
    return CATALOG.launcher(max(list_kernels(f"attention.{name}", "triton"), key=lambda spec: spec.priority))


def sized(path, batch, tokens, device="meta", **more):
    name, which, overrides = PATHS[path]
    sizes = {"batch": batch} if path == "decode" else {"batch": batch, "tokens": tokens}
    return name, case(name, which, device, **overrides | sizes | more)


@pytest.fixture
def plan(monkeypatch):
    """Gives a call's grids and what Triton would compile for it, without running anything."""
    from kernelcat.kernels.triton.runtime.hardware import Gpu

    backend = triton.compiler.make_backend(triton.backends.compiler.GPUTarget("cuda", 90, 32))
    grids, compiled = [], set()

    def compile_ahead(kernel, device, *args, **options):
        if not isinstance(kernel, triton.JITFunction):
            kernel = triton.JITFunction(kernel.fn, **kernel.kwargs)
        bind = triton.runtime.jit.create_function_from_signature(kernel.signature, kernel.params, backend)
        key = kernel.fn.__name__, str(bind(*args, **options)[1:])
        new = key not in compiled
        compiled.add(key)
        return new

    def launch(kernel, grid, device, *args, **options):
        grids.append(grid)
        return compile_ahead(kernel, device, *args, **options)

    def planned(name, call):
        run = launcher(name)
        stand_ins = {"launch": launch, "compile_ahead": compile_ahead, "gpu_of": lambda _: Gpu(90, 232448, 8)}
        for module in [m for path, m in sys.modules.items() if path.startswith(PLANNED)]:
            for attribute in stand_ins.keys() & vars(module).keys():
                monkeypatch.setattr(module, attribute, stand_ins[attribute])
        grids.clear()
        run(**call)
        return list(grids), set(compiled)

    return planned


@pytest.mark.parametrize("path", PATHS)
def test_the_first_call_compiles_all_that_other_batches_and_lengths_need(plan, path):
    _, first = plan(*sized(path, 3, 2))
    for batch, tokens in [(1, 1), (1, 16), (16, 17), (1, 257), (400, 1), (3, 512 if path != "tree" else 32)]:
        assert plan(*sized(path, batch, tokens))[1] == first


@pytest.mark.parametrize("path", PATHS)
def test_every_grid_has_only_the_long_axis(plan, path):
    assert {len(grid) for grid in plan(*sized(path, 3, 2))[0]} == {1}


class Allocations(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.total = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if "empty" in function.__name__:
            self.total += result.nbytes
        return result


@pytest.mark.parametrize("path", ["chunked", "chunked_packed", "prefill", "lightning"])
def test_tenfold_tokens_take_about_tenfold_programs_and_memory(plan, path):
    def needs(tokens):
        name, call = sized(path, 2, tokens)
        with Allocations() as allocations:
            grids, _ = plan(name, call)
        return sum(programs for (programs,) in grids), allocations.total

    for small, large in zip(needs(8192), needs(81920), strict=True):
        assert 8 * small < large < 10.5 * small


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["chunked", "chunked_packed", "recurrent", "kda", "lightning", "decode"])
def test_more_than_65535_sequences(path):
    wait_for_memory()
    dims = {"head_dim": 32} if path in ("decode", "lightning") else {"head_dim": 32, "v_dim": 64, "heads": 2}
    name, call = sized(path, 66000, 1, DEVICE, **dims)
    # The reference takes packed sequences one by one, and those of a batch all at once.
    fresh = sized(path, 66000, 1, DEVICE, **dims | ({"packed": False} if "cu_seqlens" in call else {}))[1]
    returned = launcher(name)(**call)
    if call.get("cu_seqlens") is not None:
        returned = [x.transpose(0, 1) if x is not None and len(x) == 1 else x for x in returned]
        call["cu_seqlens"] = None
    assert faults_of(name, call, returned, fresh) == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "which", "sizes"),
    [
        (CHUNKED, "L1", {"lengths": [1000, 3]}),
        (CHUNKED, "L1", {"lengths": [700, 0, 65, 300, 1], "spare": 9, "dtype": torch.float16}),
        ("fused_recurrent_kda_fwd", "kimi_linear_64x1", {"tokens": 3}),
        (SEG_LA, "ring_mini_16x512", {"lengths": [1100, 0, 513, 70], "track_lens": [777, 0, 512, 1], "fresh": (2,)}),
        (SEG_LA, "ring_mini_16x512", {"lengths": [800, 300], "dtype": torch.bfloat16}),
        (SEG_LA, "ring_mini_decode_64", {}),
        (SEG_LA, "ring_mini_chain_32x4", {}),
        ("lightning_attention", "minimax_tp8_8192", {"tokens": 2500}),
    ],
)
def test_model_sized_calls_match_the_reference(name, which, sizes):
    """Pipelines reach their steady state, and programs share SMs."""
    call = case(name, which, **sizes)
    assert faults_of(name, call, launcher(name)(**call), case(name, which, **sizes)) == []


@pytest.mark.parametrize("captured", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["eager", "captured"])
@pytest.mark.parametrize(
    ("name", "which", "before", "after"),
    [
        (CHUNKED, "empty_sequences", [64, 64, 0, 0, 0, 0], [100, 27, 1, 0, 0, 0]),
        ("fused_recurrent_kda_fwd", "empty_sequences", [1, 2], [3, 0]),
        (SEG_LA, "long_requests", [130, 0, 130, 0], [1, 0, 259, 0]),
    ],
    ids=["chunked", "kda", "seg_la"],
)
def test_buffers_that_are_refilled_in_place_are_read_afresh(name, which, before, after, captured):
    op, call, fresh = (
        CATALOG.op(f"attention.{name}"),
        case(name, which, lengths=before),
        case(name, which, lengths=after),
    )
    kernel = get_kernel(op.name, "triton")
    kernel(**call)
    if captured:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            returned = kernel(**call)
    for target, values in zip(tensors_of(op, call).values(), tensors_of(op, fresh).values(), strict=True):
        target.copy_(values)
    if not captured:
        returned = kernel(**call)
    else:
        if name == CHUNKED:
            returned[2].fill_(1)
        graph.replay()
        if name == CHUNKED:
            assert not returned[2][:, 4:].any()
            returned = *returned[:2], returned[2][:, :4]
    assert faults_of(name, call, returned, fresh) == []


@pytest.mark.long
def test_offsets_past_32_bits():
    """Each tensor's first long axis spans more than 2^31 elements. One test, so that one arena exists at a time."""
    elements, period = 5 << 29, 1 << 23

    def spread(tensor, place):
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point() or max(tensor.shape[:3]) < 3:
            return tensor
        axis = next(axis for axis, count in enumerate(tensor.shape) if count > 2)
        strides = list(tensor.stride())
        strides[axis] = elements // (tensor.shape[axis] - 1) // period * period
        return (
            arena.view(tensor.dtype).as_strided(tensor.shape, strides, (place << 19) // tensor.itemsize).copy_(tensor)
        )

    found = {}
    with arena_of(4 * elements + period) as arena:
        for path in PATHS:
            more = {} if path in ("decode", "lightning", "prefill", "chain", "tree") else {"head_dim": 32, "v_dim": 32}
            (name, call), (_, fresh) = (sized(path, 3, 2, DEVICE, **more) for _ in range(2))
            call = {key: spread(value, place) for place, (key, value) in enumerate(call.items())}
            found[path] = faults_of(name, call, launcher(name)(**call), fresh)
    assert found == {path: [] for path in PATHS}


def test_one_positive_gate_does_not_undo_the_decay_of_the_others():
    def build():
        shape = {"tokens": 64, "heads": 1, "gates": (-30.0, -30.0), "l2norm": False, "key_std": 2.0}
        call = case("chunk_gated_delta_rule", **shape, lengths=None)
        call["g"][:, 0] = 1e-3
        return call

    call, kernel = build(), get_kernel("attention.chunk_gated_delta_rule", "triton")
    assert faults_of("chunk_gated_delta_rule", call, kernel(**call), build()) == []


@pytest.mark.parametrize("tokens", [70, 71, 72])
def test_positive_gates_keep_their_precision_from_a_zero_state(tokens):
    """No large initial state hides the updates here, which mostly cancel."""
    call, fresh = (case(CHUNKED, "positive_gates", tokens=tokens, slots=[-1]) for _ in range(2))
    assert faults_of(CHUNKED, call, launcher(CHUNKED)(**call), fresh) == []
