"""Views of one pool as inputs of a compiled function: every layer gets eager's result, from one graph."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

from kernelcat import FallbackWarning, get_kernel
from kernelcat.layers import Attention, KVCache, PagedBatch
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from tests.support import DEVICE, each_op

WRITE, ATTEND = get_kernel("attention.write_paged_kv"), get_kernel("attention.paged_attention")
BACKENDS = pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
DYNAMIC = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
LAYERS = 10  # more than the compiler's limit on recompilations

pytestmark = pytest.mark.filterwarnings("error:a graph runs uncompiled")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend, dynamic=False):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, dynamic=dynamic), counter


def ints(*values):
    return torch.tensor(values, device=DEVICE)


def zeros(*shape):
    return torch.zeros(shape, device=DEVICE, dtype=torch.float16)


def store(k_cache, v_cache, x, slots):
    WRITE(None, k_cache, v_cache, slots, k=x, v=-x)


def assert_each_layer_has_its_own(function, pool):
    for layer in range(len(pool)):
        function(pool[layer, :, 0], pool[layer, :, 1], zeros(2, 2, 16) + layer + 1, ints(5, 6))
    want = torch.zeros_like(pool)
    levels = torch.arange(1, len(pool) + 1, device=DEVICE).view(-1, 1, 1, 1)
    want[:, 1, 0, 1:3], want[:, 1, 1, 1:3] = levels, -levels
    assert torch.equal(pool, want)


@BACKENDS
@DYNAMIC
def test_interleaved_keys_and_values_go_to_their_own_layer(backend, dynamic):
    function, counter = compiled(store, backend, dynamic)
    assert_each_layer_has_its_own(function, zeros(LAYERS, 3, 2, 4, 2, 16))
    assert counter.frame_count <= 1 + dynamic


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_cache_that_pytorch_fills_and_an_op_only_reads(mode):
    def step(k_cache, v_cache, x, slots):
        k_cache[slots // 4, slots % 4], v_cache[slots // 4, slots % 4] = x, -x
        return ATTEND(x, k_cache, v_cache, *batch, 2)

    batch = ints(0, 1)[None], ints(0, 2), ints(7)
    with mode():
        assert_each_layer_has_its_own(compiled(step, "aot_eager")[0], zeros(3, 3, 2, 4, 2, 16))


def test_a_graph_from_the_disk_caches_serves_every_layer_of_a_pool_made_for_inference():
    with torch.inference_mode():
        for _ in range(2):
            torch.compiler.reset()
            counters.clear()
            assert_each_layer_has_its_own(torch.compile(store, fullgraph=True), zeros(3, 3, 2, 4, 2, 16))
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


def latent_step(cache, values, x, slots, tables, offsets, lengths):
    WRITE(None, cache, None, slots, k=x)
    return ATTEND(x, cache, values, tables, offsets, lengths, 1), values.sum()


def latent_inputs(level):
    return zeros(1, 1, 48) + level, ints(4), ints([1]), ints(0, 1), ints(1)


@BACKENDS
@DYNAMIC
def test_values_that_are_a_view_of_the_keys_see_the_write(backend, dynamic):
    function, counter = compiled(latent_step, backend, dynamic)
    for pages in (3, 5)[: 1 + dynamic]:
        pool = zeros(pages, LAYERS, 4, 1, 48).transpose(0, 1)
        for layer in range(LAYERS):
            out, total = function(pool[layer], pool[layer][..., :32], *latent_inputs(layer + 1))
            assert (out.unique().item(), total.item()) == (layer + 1, 32 * (layer + 1))
        assert pool.flatten(1).sum(1).tolist() == [48 * (layer + 1) for layer in range(LAYERS)]
    assert counter.frame_count <= 1 + 2 * dynamic


@pytest.mark.parametrize("first", [0, 1])
def test_inputs_that_overlap_only_in_some_calls(first):
    function = compiled(latent_step, "aot_eager")[0]
    pool = zeros(2, 3, 4, 1, 48)
    assert function(pool[0], pool[first][..., :32], *latent_inputs(1))[1] == 32 * (first == 0)
    with pytest.warns(FallbackWarning, match="overlap in another way"):
        assert function(pool[0], pool[1 - first][..., :32], *latent_inputs(2))[1] == 64 * (first == 1)


@BACKENDS
def test_views_that_are_taken_inside_and_returned_stay_in_their_layer(backend):
    def first_pages(layer, x, slots):
        keys, values = layer.view(torch.float16)[:2].unbind(1)
        store(keys, values, x, slots)
        WRITE(None, layer[2:, 0].view(torch.float16), None, slots - 4, k=x)
        return layer[:2]

    function = compiled(first_pages, backend)[0]
    pool, twin = (zeros(3, 3, 2, 4, 2, 16).view(torch.int16) for _ in range(2))
    for layer in (1, 0, 2):
        x = zeros(2, 2, 16) + layer + 1
        returned = function(pool[layer], x, ints(5, 6))
        first_pages(twin[layer], x, ints(5, 6))
        assert returned.is_set_to(pool[layer, :2]) and torch.equal(pool, twin)


@BACKENDS
@pytest.mark.parametrize("layer_inside", [False, True])
def test_a_slice_counts_from_the_start_of_its_layer(backend, layer_inside):
    def later_pages(given, x, slots):
        WRITE(None, (given[1] if layer_inside else given).view(torch.float16)[1:], None, slots, k=x)

    pool = zeros(3, 3, 4, 1, 16).view(torch.int16 if layer_inside else torch.float16)
    compiled(later_pages, backend)[0](pool if layer_inside else pool[1], zeros(1, 1, 16) + 1, ints(2))
    assert pool[..., 0, 0].nonzero().tolist() == [[1, 1, 2]]


@BACKENDS
def test_all_layers_in_one_graph(backend):
    def model(caches, x, slots):
        for layer, cache in enumerate(caches):
            store(*cache, x + layer, slots)

    pool, twin = zeros(3, 3, 2, 4, 2, 16), zeros(3, 3, 2, 4, 2, 16)
    for run, target in ((compiled(model, backend)[0], pool), (model, twin)):
        for order in ((0, 1), (2, 0)):
            run([target[layer].unbind(1) for layer in order], zeros(2, 2, 16) + sum(order), ints(5, 6))
    assert torch.equal(pool, twin) and pool[:, 1, 0, 1, 0, 0].tolist() == [3, 2, 2]


def test_an_offset_into_the_storage_keeps_its_meaning():
    def strided(cache, x, slots):
        WRITE(None, cache.as_strided(cache.shape, cache.stride(), 0), None, slots, k=x)

    pool = zeros(2, 3, 4, 2, 16)
    with pytest.warns(FallbackWarning, match="as_strided"):
        compiled(strided, "aot_eager")[0](pool[1], zeros(1, 2, 16) + 1, ints(0))
    assert pool.flatten(1).sum(1).tolist() == [32, 0]


def as_half(tensor):
    return tensor.view(torch.int16).view(torch.float16)


OVERLAPPING_BASES = {
    "two casts": lambda layer: (as_half(layer)[:, 0], as_half(layer)[:, 1]),
    "cast keys": lambda layer: (as_half(layer[:, 0]), layer[:, 1]),
    "detached": lambda layer: (layer.detach()[:, 0], layer.detach()[:, 1]),
    "data": lambda layer: (layer.data[:, 0], layer.data[:, 1]),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("form", OVERLAPPING_BASES)
def test_views_whose_bases_overlap_keep_both_writes(form, mode):
    with mode():
        pool = zeros(2, 3, 2, 4, 2, 16)
        function = compiled(lambda layer, *new: store(*OVERLAPPING_BASES[form](layer), *new), "aot_eager", True)[0]
        with pytest.warns(FallbackWarning, match="take those views outside"):
            function(pool[1], zeros(2, 2, 16) + 1, ints(5, 6))
    assert pool.sum((1, 3, 4, 5)).tolist() == [[0, 0], [64, -64]]


def test_a_cast_keeps_its_write_among_inputs_that_overlap():
    def step(keys, values, latents, x, slots):
        store(as_half(keys), values, x, slots)
        return latents.sum()

    pool = zeros(3, 2, 4, 2, 16)
    with pytest.warns(FallbackWarning, match="take those views outside"):
        total = compiled(step, "aot_eager")[0](*pool.unbind(1), pool[:, 1, ..., :8], zeros(2, 2, 16) + 1, ints(5, 6))
    assert total == -32 and pool.sum((0, 2, 3, 4)).tolist() == [64, -64]


BYTES = {
    "after a header": lambda layer: layer.flatten()[128:1664].view(torch.float16).view(3, 2, 4, 2, 16).unbind(1),
    "padded pages": lambda layer: layer[:, :512].view(torch.float16).view(3, 2, 4, 2, 16).unbind(1),
    "halves": lambda layer: [
        x.view(torch.int16).view(torch.float16).view(3, 4, 2, 16) for x in layer.view(-1).split(768)[:2]
    ],
}


@pytest.mark.parametrize("form", BYTES)
def test_a_pool_of_bytes_that_is_cast_inside(form):
    def step(layer, x, slots):
        WRITE(None, *BYTES[form](layer), slots, k=x, v=x)

    pool, twin = zeros(2, 4, 3, 320).view(torch.uint8)
    with pytest.warns(FallbackWarning, match="another element size"):
        compiled(step, "inductor")[0](pool[1], zeros(2, 2, 16) + 1, ints(5, 6))
    step(twin[1], zeros(2, 2, 16) + 1, ints(5, 6))
    assert torch.equal(pool, twin) and pool.count_nonzero() == 128


def rotate(rows, positions, table):
    return get_kernel("attention.apply_rope")(*rows.view(3, 4, 16).split(2, 1), positions, table)


@pytest.mark.parametrize("compute", [lambda x: x * 2, lambda x: x.mul_(2)], ids=["new", "in place"])
@pytest.mark.parametrize("set_apart", [torch.detach, as_half])
def test_a_slice_of_a_result_that_is_set_apart(set_apart, compute):
    def step(x, *rope):
        return rotate(set_apart(compute(x)[1:, 64:]), *rope)

    x, rope = zeros(4, 128).normal_(), (ints(0, 1, 2), torch.randn(3, 16, device=DEVICE))
    with pytest.warns(FallbackWarning, match="before slicing"):
        torch.testing.assert_close(compiled(step, "inductor")[0](x.clone(), *rope), step(x, *rope))


@pytest.mark.parametrize("set_apart", [torch.detach, as_half])
def test_a_whole_result_that_is_set_apart_is_compiled(set_apart):
    def step(x, *rope):
        return rotate(set_apart(x * 2)[1:, 64:], *rope)

    call = zeros(4, 128).normal_(), ints(0, 1, 2), torch.randn(3, 16, device=DEVICE)
    torch.testing.assert_close(compiled(step, "inductor", True)[0](*call), step(*call))


def test_casts_that_do_not_overlap_are_compiled():
    inside = compiled(lambda keys, values, *new: store(as_half(keys), values, *new), "aot_eager")[0]
    assert_each_layer_has_its_own(inside, zeros(3, 3, 2, 4, 2, 16))
    pool = zeros(3, 2, 4, 2, 16)
    compiled(store, "aot_eager")[0](*OVERLAPPING_BASES["two casts"](pool), zeros(2, 2, 16) + 1, ints(5, 6))
    halves = compiled(lambda layer, *new: store(*[as_half(half) for half in layer.unbind(1)], *new), "aot_eager")[0]
    halves(pool, zeros(2, 2, 16) + 1, ints(0, 1))
    assert pool.sum((0, 2, 3, 4)).tolist() == [128, -128]


def test_views_whose_bases_overlap_are_refused_ahead_of_time():
    def step(layer, x, slots):
        store(layer.detach()[:, 0], layer.detach()[:, 1], x, slots)

    call = zeros(3, 2, 4, 2, 16), zeros(2, 2, 16), ints(5, 6)
    with torch._dynamo.config.patch(enable_aot_compile=True), pytest.raises(Exception, match="those views outside"):
        torch.compile(step, fullgraph=True).aot_compile((call, {}))


@BACKENDS
def test_an_output_inside_the_cache_raises_while_tracing(backend):
    cache = zeros(3, 4, 1, 48)
    x, _, *batch = latent_inputs(1)
    with pytest.raises(Exception, match=r"out: expected memory of its own.*overlaps k_cache"):
        compiled(lambda out: ATTEND(x, cache, cache, *batch, 1, out=out), backend)[0](cache[2, :1])


def test_a_view_of_a_pool_is_refused_ahead_of_time():
    pool = zeros(2, 3, 2, 4, 2, 16)
    call = pool[1, :, 0], pool[1, :, 1], zeros(2, 2, 16), ints(5, 6)
    with torch._dynamo.config.patch(enable_aot_compile=True), pytest.raises(Exception, match="pass the pool"):
        torch.compile(store, fullgraph=True).aot_compile((call, {}))


@pytest.mark.gpu
def test_cuda_graphs_write_each_layer():
    function = torch.compile(store, fullgraph=True, mode="reduce-overhead")
    pool = zeros(3, 3, 2, 4, 2, 16)
    caches = [layer.unbind(1) for layer in pool]
    for cache in caches:
        for tensor in cache:
            torch._dynamo.mark_static_address(tensor, guard=False)
    for step in range(4):
        for layer, cache in enumerate(caches):
            function(*cache, zeros(2, 2, 16) + layer + step, ints(5, 6))
        assert pool[:, 1, :, 1, 0, 0].tolist() == [[layer + step, -layer - step] for layer in range(3)]


@DYNAMIC
def test_a_compiled_attention_layer(dynamic):
    torch.manual_seed(0)
    layer = Attention(32, 2, 2, 16, device=DEVICE, dtype=torch.float16)
    function = compiled(layer, "inductor", dynamic)[0]
    pool, twin = zeros(3, 3, 2, 4, 2, 16), zeros(3, 3, 2, 4, 2, 16)
    slots = torch.arange(12, device=DEVICE, dtype=torch.int32)[None]
    step = PagedBatch(slots, 4, max_requests=1, max_tokens=8).extend([0], [0], [5])
    for i in range(3):
        x = torch.randn(5, 32, device=DEVICE).half()
        got, want = (run(x, step, KVCache(p[i, :, 0], p[i, :, 1])) for run, p in ((function, pool), (layer, twin)))
        torch.testing.assert_close(got, want)
    torch.testing.assert_close(pool, twin)


def in_pools(call, names, layers):
    """For each layer a call whose written tensors are slices of one buffer; and the buffer."""
    sizes = {name: -(-call[name].untyped_storage().nbytes() // 64) * 64 for name in names}
    pool = torch.zeros(layers, sum(sizes.values()), dtype=torch.uint8, device=DEVICE)
    calls = [dict(call) for _ in range(layers)]
    for own, row in zip(calls, pool, strict=True):
        for name, part in zip(sizes, row.split(list(sizes.values())), strict=True):
            given, typed = call[name], part.view(call[name].dtype)
            own[name] = typed[given.storage_offset() :].as_strided(given.shape, given.stride()).copy_(given)
    return calls, pool


@pytest.mark.filterwarnings("ignore:falling back")
@each_op(leaving_out=[op.name for op in CATALOG.ops() if not op.writes])
def test_every_op_that_writes(op):
    cases, kernel = cases_of(op), get_kernel(op.name)
    for case in cases.tests:
        call = cases.make(case, DEVICE)[0]
        if names := [name for name in op.written(op.bind((), call)) if call.get(name) is not None]:
            break
    (calls, pool), (twins, twin_pool) = in_pools(call, names, 3), in_pools(call, names, 3)
    before = pool.clone()
    function, counter = compiled(lambda call: kernel(**call), "aot_eager")
    for layer in (1, 2):
        function(calls[layer]), kernel(**twins[layer])
        assert torch.equal(pool, twin_pool)
    assert not torch.equal(pool, before) and counter.frame_count == 1
