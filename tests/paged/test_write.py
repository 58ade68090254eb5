"""attention.write_paged_kv: answers worked out by hand, and agreement with the separate ops that it fuses."""

import random
from dataclasses import replace

import pytest
import torch

from kernelcat import get_kernel, list_kernels
from kernelcat.ops.paged.cases.write import CASES
from kernelcat.ops.paged.quantised import encode
from kernelcat.verification.compare import bits
from kernelcat.verification.verify import verify
from tests.support import DEVICE, case, each_spec

E4M3 = torch.float8_e4m3fn


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def stored(kernel, row, dtype, **options):
    """One key as a cache of `dtype` holds it."""
    cache = torch.zeros(1, 1, 1, len(row) // (2 if dtype == torch.uint8 else 1), dtype=dtype, device=DEVICE)
    kernel(tensor([row]), cache, None, tensor([0], torch.int32), **options)
    return cache.flatten().float().tolist()


@each_spec("write_paged_kv")
@pytest.mark.parametrize(
    ("options", "turned"),
    [
        ({}, [-3, -4, 1, 2, 5, 6]),
        ({"is_neox": False}, [-2, 1, -4, 3, 5, 6]),
        ({"rotate_last": True}, [1, 2, -5, -6, 3, 4]),
    ],
)
def test_a_quarter_turn(kernel, options, turned):
    rope = {"cos_sin": tensor([[1, 1, 0, 0], [0, 0, 1, 1]]), "positions": tensor([1], torch.int32)}
    assert stored(kernel, [1, 2, 3, 4, 5, 6], torch.float32, **rope, **options) == turned


@each_spec("write_paged_kv")
@pytest.mark.parametrize(("interleaved", "axes"), [(False, "TTTTHHWW"), (True, "THWTHWTT")])
def test_each_pair_follows_its_axis(kernel, interleaved, axes):
    rope = {"cos_sin": tensor([[0], [1], [2]]).expand(3, 16), "positions": tensor([[0], [1], [2]], torch.int32)}
    row = stored(
        kernel, [1] * 8 + [0] * 8, torch.float32, **rope, mrope_section=[4, 2, 2], mrope_interleaved=interleaved
    )
    assert "".join("THW"[int(axis)] for axis in row[:8]) == axes


@each_spec("write_paged_kv")
def test_int8_rounds_ties_to_even_and_saturates(kernel):
    row = [0.25, 0.75, -1.25, 1.3, 63.75, 1e9, -64.25, -torch.inf]
    assert stored(kernel, row, torch.int8, k_scale=0.5) == [0, 2, -2, 3, 127, 127, -128, -128]


@each_spec("write_paged_kv")
def test_nvfp4_rounds_ties_to_even_and_saturates(kernel):
    midpoints = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.25, -0.26, -0.74, -1.26, -1.74, -2.51, -3.49, -5.01]
    scales = torch.zeros(1, 1, 1, 3, dtype=E4M3, device=DEVICE)
    row = [8 * x for x in midpoints] + [1e-5] * 16 + [1e6, -1792] * 8
    packed = stored(kernel, row, torch.uint8, k_scale=4.0, k_block_scales=scales)
    codes = [int(byte) >> shift & 15 for byte in packed for shift in (0, 4)]
    assert scales.flatten().float().tolist() == [2, 0, 448]
    assert codes == [7, 0, 2, 2, 4, 4, 6, 6, 0, 9, 9, 11, 11, 13, 13, 15] + [0] * 16 + [7, 10] * 8


@each_spec("write_paged_kv")
def test_padding_stores_nothing_and_still_gets_its_queries(kernel):
    call = case("write_paged_kv", "nvfp4", tokens=2)
    pools = {name: bits(pool) for name, pool in call.items() if name.endswith(("cache", "block_scales"))}
    queries = kernel(**call | {"slots": tensor([-1, -16], torch.int32)})
    assert all(torch.equal(bits(call[name]), before) for name, before in pools.items())
    assert torch.equal(queries, kernel(**call))


@each_spec("write_paged_kv")
def test_it_equals_the_steps_taken_one_by_one(kernel):
    call = case("write_paged_kv", "qk_norm", padding=False)
    q, k, v = (call["qkv"] + call["bias"]).unflatten(1, (8, 32)).split([4, 2, 2], 1)
    q, k = (torch.nn.functional.rms_norm(x, [32], call[name], 0.3) for x, name in ((q, "q_norm"), (k, "k_norm")))
    q, k = get_kernel("attention.apply_rope", "reference")(q, k, call["positions"], call["cos_sin"])
    torch.testing.assert_close(kernel(**call), q)
    torch.testing.assert_close(call["k_cache"].flatten(0, 1)[call["slots"]], k)
    torch.testing.assert_close(call["v_cache"].flatten(0, 1)[call["slots"]], v)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.int8, E4M3, torch.float8_e5m2, torch.uint8])
def test_a_million_values_get_the_bits_of_the_reference(dtype):
    call = case("write_paged_kv", tokens=4096, head_dim=128, kv_dtype=dtype, padding=False, k_scale=[0.3, 0.011])
    call["qkv"] *= torch.logspace(-4, 4, 4096, device=DEVICE)[:, None]
    get_kernel("attention.write_paged_kv", "triton")(**call)
    wanted = encode(call["qkv"].unflatten(1, (8, 128))[:, 4:6], dtype, call["k_scale"])
    for name, rows in zip(("k_cache", "k_block_scales"), wanted, strict=True):
        assert rows is None or torch.equal(
            call[name].view(torch.uint8).flatten(0, 1)[call["slots"]], rows.view(torch.uint8)
        )


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
def test_random_combinations_of_options(seed):
    pick = random.Random(seed).choice
    dim, kv_heads = pick([64, 80, 96, 128, 192, 256]), pick([1, 3, 8])
    options = {
        "tokens": pick([1, 9]),
        "heads": kv_heads * pick([1, 4, 7]),
        "kv_heads": kv_heads,
        "head_dim": dim,
        "v_dim": pick([dim, 48, 0]),
        "page_size": pick([1, 5, 16, 128]),
        "kv_layout": pick(["NHD", "HND"]),
        "dtype": pick([torch.float16, torch.bfloat16]),
        "kv_dtype": pick([None, None, E4M3, torch.float8_e5m2, torch.uint8]),
        "k_scale": pick([None, 0.3, [0.25 + head for head in range(kv_heads)]]),
        "q_scale": pick([None, None, 0.1]),
        "normed": pick([(0, 0), (dim, dim), (0, dim // 2)]),
        "rotary_dim": pick([dim, dim // 2, 20]),
    }
    flags = ("packed", "bias", "is_neox", "rotate_last", "axis_map", "strided")
    cases = replace(CASES, tests={"drawn": options | {name: pick([False, True]) for name in flags}})
    assert verify(list_kernels("attention.write_paged_kv", "triton")[0], cases, "drawn", DEVICE) == []


@each_spec("write_paged_kv")
def test_norm_eps_does_nothing_without_a_norm(kernel):
    plain, qualified = case("write_paged_kv"), case("write_paged_kv")
    assert plain.get("q_norm") is None and plain.get("k_norm") is None
    assert torch.equal(kernel(**plain), kernel(**qualified | {"norm_eps": 9.0}))
    assert torch.equal(bits(plain["k_cache"]), bits(qualified["k_cache"]))


@pytest.mark.parametrize("scales", [{}, {"k_scale": 0.1}])
def test_an_int8_cache_without_its_scales_is_refused(scales):
    call = case("write_paged_kv", kv_dtype=torch.int8) | {"k_scale": None, "v_scale": None} | scales
    with pytest.raises(ValueError, match=f"{'v' if scales else 'k'}_scale: expected a scale for an int8 cache"):
        get_kernel("write_paged_kv")(**call)
