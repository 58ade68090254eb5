"""The FP4 indexer format, bit by bit."""

import pytest
import torch

from tests.support import DEVICE, each_spec

THRESHOLDS = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])


def step(x, count):
    """The positive numbers `count` places above `x` in its dtype."""
    return (x.view(torch.int16 if x.itemsize == 2 else torch.int32) + count).view(x.dtype)


def nibbles(codes):
    codes = codes.view(torch.uint8)
    return torch.stack([codes & 15, codes >> 4], -1).flatten(1).tolist()


@each_spec("quantize_fp4_indexer_tensor")
@each_dtype
def test_ties_round_toward_zero_and_zero_has_no_sign(kernel, dtype):
    ties, x = THRESHOLDS.to(dtype), torch.zeros(4, 128, dtype=dtype)
    x[:, :7] = torch.stack([ties, step(ties, 1), -ties, -step(ties, 1)])
    x[:, 7], x[:, 8] = 6, -0.0
    assert [row[:9] for row in nibbles(kernel(x.to(DEVICE))[0])] == [
        [0, 1, 2, 3, 4, 5, 6, 7, 0],
        [1, 2, 3, 4, 5, 6, 7, 7, 0],
        [0, 9, 10, 11, 12, 13, 14, 7, 0],
        [9, 10, 11, 12, 13, 14, 15, 7, 0],
    ]


@each_spec("quantize_fp4_indexer_tensor")
@each_dtype
def test_the_exponent_is_an_exact_ceiling(kernel, dtype):
    x = torch.zeros(1, 128, dtype=dtype)
    x[0, 0], x[0, 40], x[0, 127] = 6, -3, step(torch.tensor(6, dtype=dtype), 1)
    assert kernel(x.to(DEVICE))[1].tolist() == [(127 | 126 << 8 | 114 << 16 | 128 << 24) - 2**32]


@each_spec("quantize_fp4_indexer_tensor")
def test_the_largest_and_the_smallest_numbers(kernel):
    x = torch.zeros(1, 128)
    x[0, 0], x[0, 32], x[0, 64], x[0, 96] = torch.finfo().max, -1e-45, 6 * 2.0**-13, 7 * 2.0**-13
    codes, scales = kernel(x.to(DEVICE))
    assert scales.view(torch.uint8).tolist() == [253, 114, 114, 115]
    assert nibbles(codes)[0][::32] == [6, 0, 7, 5]


@each_spec("store_fp4_index_k_cache")
def test_a_row_goes_to_its_codes_and_exponents_and_a_negative_slot_nowhere(kernel):
    x = torch.tensor([6.0, -1.0], device=DEVICE).repeat(2, 64)
    buffer = torch.full((3, 3 * 68 + 5), 9, dtype=torch.uint8, device=DEVICE)
    kernel(x, buffer[1:, : 3 * 68], torch.tensor([4, 0, -1], device=DEVICE)[::2], page_size=3)
    want = torch.full_like(buffer, 9)
    want[2, 64:128], want[2, 196:200] = 0xA7, 127
    assert torch.equal(buffer, want)
