"""What the generated cases do not show: known answers, the top-k's rarer paths, passes, and bad indices."""

import math

import pytest
import torch

from kernelcat import BadIndexError, check_indices, get_kernel
from kernelcat.kernels.triton.indexer import launchers
from kernelcat.kernels.triton.runtime.hardware import Gpu
from kernelcat.ops import store_fp4_index_k_cache
from tests.support import DEVICE, case, each_spec, faults_of, ints, tensor

NAN, INF = math.nan, math.inf


def triton(op):
    return get_kernel(op, "triton")


@each_spec("top_k_positions")
def test_ties_go_to_the_earlier_position_nan_ranks_first_and_minus_infinity_is_never_chosen(kernel):
    scores = tensor([[-1, -0.0, 0.0, 5, 0.0], [INF, INF, INF, NAN, 9], [-INF, -3e38, -INF, -INF, -INF]])
    assert kernel(scores, 2).tolist() == [[1, 3], [0, 3], [1, -1]]


@each_spec("top_k_positions")
def test_a_nan_of_any_sign_and_payload_ranks_alike(kernel):
    bits = ints([[0x7F800000, -1, 0x7F800001, -0x400000, 0x7FFFFFFF]])
    assert kernel(bits.view(torch.float32), 2).tolist() == [[1, 2]]


def _rows_of_every_path(width):
    """All ties, ascending, hardly a score above -inf, tiny negative, ties at the limit, and the best in one lane."""
    place = torch.arange(width)
    noise = torch.randn(width, generator=torch.Generator().manual_seed(0))
    few, one_lane = noise.masked_fill(place % 8192 >= 5, -INF), noise + 9 * (place % 128 < 4)
    return torch.stack([place * 0.0, place * 1.0, few, -noise.abs() * 1e-40, (8 * noise).round(), one_lane])


@pytest.mark.parametrize(("width", "top_k"), [(20484, 1000), pytest.param(20000, 5000, marks=pytest.mark.slow)])
def test_long_rows_are_exact_whatever_passes_the_filter(width, top_k):
    scores = _rows_of_every_path(width).to(DEVICE)
    assert torch.equal(
        triton("top_k_positions")(scores, top_k), get_kernel("top_k_positions", "reference")(scores, top_k)
    )


def test_programs_that_share_a_row_are_exact_also_after_a_misleading_sample():
    scores = torch.randn(2, 135168, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    scores[1].view(1024, -1)[:, :4] += 0.5  # the sampled runs, so that fewer than 1,000 scores reach their bound
    scores[0, 132001:], lengths = NAN, ints([132001, 135168])
    want = get_kernel("top_k_positions", "reference")(scores, 1000, lengths=lengths)
    assert torch.equal(triton("top_k_positions")(scores, 1000, lengths=lengths), want)


@each_spec("select_keys")
def test_groups_become_their_tokens_and_the_tail(kernel):
    keys = torch.zeros(1, 4, 32, device=DEVICE)
    keys[0, :, 0] = tensor([1.0, -7.0, 2.0, 9.0])
    batch = torch.ones(2, 1, 32, device=DEVICE), None, keys, ints([[0]]), ints([0, 2]), ints([8]), 2
    chosen = kernel(*batch, 2, group_size=2, as_tokens=True, with_tail=True)
    assert chosen.tolist() == [[0, 1, 4, 5, 6], [4, 5, 6, 7, -1]]


@each_spec("write_index_keys")
def test_mxfp4_pages_are_those_of_store_fp4_index_k_cache(kernel):
    call = case("write_index_keys", "mxfp4", odd_values=False)
    theirs = call["k_cache"].flatten(1).clone()
    store_fp4_index_k_cache(call["k"], theirs, call["slots"], page_size=call["k_cache"].shape[1])
    kernel(**call)
    assert torch.equal(call["k_cache"].flatten(1), theirs)


@pytest.mark.parametrize("name", ["mixed", "mxfp4"])
def test_a_stored_key_scores_like_its_values_and_one_with_infinity_as_nan(name):
    call = case("index_scores", name, batch=((1, 16),), spare_rows=0, out=False, weighted=False)
    cache, q = call["k_cache"], call["q"]
    k = torch.randn(16, q.shape[2], generator=torch.Generator().manual_seed(0)).to(q)
    k[3, 7] = INF
    triton("write_index_keys")(k, cache, call["block_tables"][0, 0] * cache.shape[1] + ints(range(16)))
    want = (q[0].float() @ k.float().T).relu().sum(0).index_fill(0, ints([3], torch.int64), NAN)
    torch.testing.assert_close(triton("index_scores")(**call)[0, :16], want, rtol=0.1, atol=0.7, equal_nan=True)


def test_passes_cut_requests_anywhere_and_bound_the_scratch(monkeypatch):
    call, fresh = (case("select_keys", batch=((4, 70), (3, 40)), out=False) for _ in range(2))
    monkeypatch.setattr(launchers, "SCRATCH_BYTES", budget := 3 * 4 * 96)
    made, empty = [], launchers.empty
    monkeypatch.setattr(launchers, "empty", lambda *args: made.append(empty(*args)) or made[-1])
    chosen = launchers.select_keys(**call)
    assert faults_of("select_keys", call, chosen, fresh) == []
    assert 0 < sum(each.nbytes for each in made if each is not chosen) <= budget


def test_requests_beyond_the_first_block_are_found():
    batch = ((1, 20), *((0, 3),) * 260, (2, 70))
    call, fresh = (case("select_keys", batch=batch) for _ in range(2))
    assert faults_of("select_keys", call, triton("select_keys")(**call), fresh) == []


def test_a_bad_page_is_chosen_a_bad_length_gives_fillers_and_other_requests_stay_right():
    call = case("select_keys", batch=((1, 70),) * 3, spare_rows=0, out=False)
    clean = launchers.select_keys(**call)
    call["block_tables"][0, 2], call["seq_lens"][1] = len(call["k_cache"]), 1000
    chosen = launchers.select_keys(**call)
    with pytest.raises(BadIndexError, match=r"select_keys: (block_tables|seq_lens)"):
        check_indices(wait=True)
    assert chosen.tolist() == [list(range(32, 40)), [-1] * 8, clean[2].tolist()]


def test_a_cache_at_an_odd_address_is_read_in_bytes():
    call, fresh = (case("index_scores", batch=((1, 20),)) for _ in range(2))
    cache = call["k_cache"]
    call["k_cache"] = cache.new_empty(cache.numel() + 1)[1:].view(cache.shape).copy_(cache)
    assert faults_of("index_scores", call, triton("index_scores")(**call), fresh) == []


@pytest.mark.parametrize("name", [pytest.param("fp8_decode"), pytest.param("mixed", marks=pytest.mark.slow)])
def test_the_path_of_cards_without_fp8_instructions(name, monkeypatch):
    monkeypatch.setattr(launchers, "gpu_of", lambda _: Gpu(86, 101376, 2))
    call, fresh = (case("index_scores", name) for _ in range(2))
    for each in (call, fresh):
        each["k_cache"][each["block_tables"][0, 0], 0, 5] = 0xFF  # NaN
    assert faults_of("index_scores", call, launchers.index_scores(**call), fresh) == []


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16])
@pytest.mark.parametrize("batch", [((1, 131072), (1, 9000), (1, 2048), (1, 1)), ((700, 40000), (1, 3000), (300, 2200))])
def test_deepseek_v32s_dims(batch, dtype):
    sizes = {"heads": 64, "dim": 128, "page": 64, "top_k": 2048, "batch": batch, "dtype": dtype}
    call, fresh = (case("select_keys", **sizes) for _ in range(2))
    assert faults_of("select_keys", call, triton("select_keys")(**call), fresh) == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen4_decode_64_of_32k", "deepseek_v4_decode_64_of_128k"])
def test_pooled_indexers_dims(name):
    call, fresh = (case("select_keys", name, batch=((1, 131075), (40, 50001), (3, 2050))) for _ in range(2))
    assert faults_of("select_keys", call, triton("select_keys")(**call), fresh) == []
