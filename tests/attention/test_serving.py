"""What a server relies on: huge pools and batches, reused buffers, CUDA graphs and reproducible bits."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kernelcat import batch_invariant, get_kernel, list_kernels
from kernelcat.verification.compare import TOLERANCES, difference
from tests.attention.calls import BF16, assert_levels, decode_call, extend_call, nan, offsets, rows
from tests.support import DEVICE, capture, case, each_spec, ints, pinned

each_decode, each_extend = each_spec("decode_attention_fwd"), each_spec("extend_attention_fwd")
FAR_SLOT = 2097157


def assert_matches_reference(op, call, output):
    got = call[output].clone()
    get_kernel(f"attention.{op}", "reference")(**call)
    assert difference(got, call[output], TOLERANCES[BF16]) is None


def far_pool():
    """A slot whose offset passes 2^31 elements. On the CPU the pages before it are never touched."""
    pool = torch.empty(FAR_SLOT + 1, 8, 128, dtype=BF16, device=DEVICE)
    pool[FAR_SLOT] = 3
    return pool


@each_decode
def test_decode_offsets_are_64_bit(kernel):
    pool = far_pool()
    kernel(**(call := decode_call(pool, [1], q=rows([0], 8, 128), k_buffer=pool, kv_indices=ints([FAR_SLOT]))))
    assert_levels(call["o"], [3])


@each_extend
def test_extend_offsets_are_64_bit(kernel):
    pool, q = far_pool(), rows([0], 8, 128)
    heads = {"q_extend": q, "k_extend": q, "v_extend": q + 1, "o_extend": nan(1, 8, 128), "lse_extend": None}
    kernel(**(call := extend_call([0], [0], **heads, k_buffer=pool, v_buffer=pool, kv_indices=ints([FAR_SLOT]))))
    assert_levels(call["o_extend"], [2])


@each_spec("context_attention_fwd")
def test_context_offsets_are_64_bit(kernel):
    x, o = (far_pool()[1 :: (FAR_SLOT - 1) // 4] for _ in range(2))
    o[4] = 0
    kernel(x, x, x, o, ints([4]), ints([1]), 1)
    assert_levels(o[4:], [3])


@pytest.mark.gpu
@each_decode
def test_decode_takes_more_requests_than_a_grid_axis(kernel):
    levels = torch.arange(65536) % 251
    kernel(**(call := decode_call(levels.tolist(), [1] * len(levels))))
    assert_levels(call["o"], levels)


@each_spec("context_attention_fwd")
@pytest.mark.parametrize("index", [torch.int32, torch.int64])
def test_views_of_one_projection(kernel, index):
    q, k, v = torch.randn(5, 12, 64, device=DEVICE, dtype=BF16).split([8, 2, 2], dim=1)
    lengths = (ints([0, 2], index), ints([2, 3], index), 3)
    kernel(q, k, v, from_views := nan(5, 8, 64), *lengths)
    kernel(q.contiguous(), k.contiguous(), v.contiguous(), from_copies := nan(5, 8, 64), *lengths)
    assert torch.equal(from_views, from_copies)


@each_decode
def test_lengths_overwritten_in_place_are_followed(kernel):
    with torch.inference_mode():
        kernel(**(call := decode_call([1, 3, 5, 7], [2, 2])))
        call["kv_indptr"].copy_(offsets([3, 1]))
        kernel(**call)
    assert_levels(call["o"], [3, 7])


@each_decode
def test_buffers_longer_than_the_batch_are_left_alone(kernel):
    call = decode_call([1, 3, 5, 7], [2, 2], max_kv_splits=4)
    kernel(**call | {"q": call["q"][:1], "o": call["o"][:1]})
    assert_levels(call["o"][:1], [2])
    assert call["o"][1].isnan().all()
    assert call["attn_lse"][1].isneginf().all()


def invariant_specs(op):
    return [pytest.param(pinned(s), id=s.label) for s in list_kernels(f"attention.{op}") if s.batch_invariant]


@pytest.mark.parametrize("kernel", invariant_specs("decode_attention_fwd"))
def test_decode_bits_do_not_depend_on_the_batch(kernel):
    call = case("decode_attention_fwd", lengths=[9] * 17 + [3000] + [1] * 46, heads=2, kv_heads=1)
    alone = call | {"q": call["q"][17:18], "o": nan(1, 2, 64), "kv_indptr": call["kv_indptr"][17:19].clone()}
    with batch_invariant():
        kernel(**call)
        kernel(**alone)
    assert torch.equal(alone["o"][0], call["o"][17])


@pytest.mark.parametrize("kernel", invariant_specs("extend_attention_fwd"))
def test_extend_bits_do_not_depend_on_the_batch(kernel):
    call = case("extend_attention_fwd", requests=[(5, 90), (700, 3), (0, 1)])
    second = {name: call[name][1:3].clone() for name in ("qo_indptr", "kv_indptr")}
    alone = call | second | {"o_extend": torch.empty_like(call["o_extend"]), "max_len_extend": 3}
    with batch_invariant():
        kernel(**call)
        kernel(**alone)
    assert torch.equal(alone["o_extend"][90:93], call["o_extend"][90:93])


def graph_safe_specs(op):
    return [pytest.param(pinned(s), id=s.label) for s in list_kernels(f"attention.{op}") if s.graph_safe]


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", graph_safe_specs("decode_attention_fwd"))
@pytest.mark.parametrize("name", ["ragged", "mla"])
def test_a_captured_decode_follows_new_lengths(kernel, name):
    call = case("decode_attention_fwd", name, lengths=[5000] * 4)
    graph, _ = capture(kernel, **call)
    for lengths in ([1, 0, 19000, 7], [0, 0, 0, 0], [3, 2, 1, 64], [9000, 9000, 1, 1]):
        call["kv_indptr"].copy_(offsets(lengths))
        call["o"].fill_(torch.nan)
        graph.replay()
        assert_matches_reference("decode_attention_fwd", call, "o")


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", graph_safe_specs("extend_attention_fwd"))
@pytest.mark.parametrize("most", [4, 3000])
def test_a_captured_extend_follows_new_lengths(kernel, most):
    call = case("extend_attention_fwd", requests=[(4000, most)] * 3)
    graph, _ = capture(kernel, **call)
    for cached, new in (([11000, 0, 5], [most, 1, 2]), ([0, 0, 0], [0, most, 0]), ([70, 900, 3000], [3, 3, most])):
        call["kv_indptr"].copy_(offsets(cached))
        call["qo_indptr"].copy_(offsets(new))
        call["o_extend"].fill_(torch.nan)
        graph.replay()
        assert_matches_reference("extend_attention_fwd", call, "o_extend")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "name", "size", "output"),
    [
        ("extend_attention_fwd", "long", {"requests": [(700, 3000), (0, 5), (9000, 1)] * 8}, "o_extend"),
        ("extend_attention_fwd", "wide_window", {"requests": [(700, 3000), (0, 129)] * 8}, "o_extend"),
        ("extend_attention_fwd", "long", {"requests": [(7000, 130), (9000, 70), (0, 99)]}, "o_extend"),
        ("decode_attention_fwd", "mla_128_heads", {"lengths": [613 * i % 3001 for i in range(150)]}, "o"),
    ],
)
def test_repeated_launches_under_load_give_the_same_bits(op, name, size, output):
    kernel, call = get_kernel(f"attention.{op}", "triton"), case(op, name, **size)
    kernel(**call)
    first, noise, side = call[output].clone(), torch.ones(1 << 26, device=DEVICE), torch.cuda.Stream()
    torch.cuda.synchronize()
    for _ in range(100):
        with torch.cuda.stream(side):
            noise.neg_()
        call[output].zero_()
        kernel(**call)
        assert torch.equal(call[output], first)
    assert_matches_reference(op, call, output)


@pytest.mark.gpu
def test_a_threads_first_cuda_work_may_be_attention():
    kernel, call = get_kernel("attention.context_attention_fwd"), case("context_attention_fwd", "long")
    kernel(**call)
    call["o"].fill_(torch.nan)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(kernel, **call).result()
    assert_matches_reference("context_attention_fwd", call, "o")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_call_runs_on_its_tensors_device():
    call = case("decode_attention_fwd", device="cuda:1")
    get_kernel("attention.decode_attention_fwd")(**call)
    assert torch.cuda.current_device() == 0
    assert_matches_reference("decode_attention_fwd", call, "o")
