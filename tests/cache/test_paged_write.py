"""Slots, scales and layouts of the paged cache writes, against answers worked out from the formulas."""

import pytest
import torch

from tests.support import DEVICE, each_spec, tensor

E4M3 = torch.float8_e4m3fn
flash = each_spec("launch_reshape_and_cache_flash")
shuffled = each_spec("launch_reshape_and_cache_shuffle_5d")


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def tokens(*values):
    """One head of one feature for each value."""
    return tensor(values, dtype=torch.float32)[:, None, None]


@flash
def test_a_negative_slot_writes_nothing(kernel):
    # The caches are the middle of a buffer, so that a write in front of them shows too.
    keys, values = zeros(2, 4, 2, 1, 1)
    kernel(tokens(1, 2, 3), tokens(4, 5, 6), keys[1:3], values[1:3], tensor([2, -1, 0]))
    assert keys.flatten().tolist() == [0, 0, 3, 0, 1, 0, 0, 0]
    assert values.flatten().tolist() == [0, 0, 6, 0, 4, 0, 0, 0]


@flash
def test_a_slot_is_skipped_if_it_is_negative_before_or_after_remapping(kernel):
    keys, values = zeros(2, 2, 2, 1, 1)
    # Valid slots stand just before the table and at its end, where a lookup of -1 would land.
    table = tensor([0, 2, -1, 3])[1:]
    kernel(tokens(1, 2, 3), tokens(4, 5, 6), keys, values, tensor([-1, 0, 1]), table)
    assert (keys.flatten().tolist(), values.flatten().tolist()) == ([0, 0, 2, 0], [0, 0, 5, 0])


@flash
@pytest.mark.parametrize(("k_scale", "v_scale", "expected"), [(2, None, [4, 8]), (None, 4, [8, 2]), (2, 4, [4, 2])])
def test_the_two_scales_are_independent(kernel, k_scale, v_scale, expected):
    caches = zeros(2, 1, 1, 1, 1)
    scales = (None if scale is None else tensor(float(scale)) for scale in (k_scale, v_scale))
    kernel(tokens(8), tokens(8), *caches, tensor([0]), None, *scales)
    assert caches.flatten().tolist() == expected


@flash
@pytest.mark.parametrize(
    ("dtype", "given", "stored"),
    [
        (E4M3, [17, 19, 17.01, 500, -torch.inf, 2**-10, 3 * 2**-10, 0], [16, 20, 18, 448, -448, 0, 2**-8, 0]),
        (
            torch.float8_e5m2,
            [9, 11, 9.001, 1e6, -torch.inf, 2**-17, 3 * 2**-17, 0],
            [8, 12, 10, 57344, -57344, 0, 2**-15, 0],
        ),
    ],
)
def test_fp8_rounds_to_nearest_even_and_saturates(kernel, dtype, given, stored):
    caches, row = zeros(2, 1, 1, 1, 8, dtype=dtype), tensor([[given]])
    # Dividing by 3 must give each tie back exactly, which multiplying by a rounded third does not promise.
    kernel(row, 3 * row, *caches, tensor([0]), v_scale=tensor([3.0]))
    assert caches.float().flatten(1).tolist() == [stored, stored]


@flash
def test_keys_and_values_may_share_pages_and_differ_in_width(kernel):
    pool = zeros(2, 2, 1, 5)
    kernel(tensor([[[1.0, 2, 3]]]), tensor([[[4.0, 5]]]), pool[..., :3], pool[..., 3:], tensor([2]))
    assert pool.view(4, 5).tolist() == [[0] * 5, [0] * 5, [1, 2, 3, 4, 5], [0] * 5]


@shuffled
def test_the_vectorised_layout_groups_features_of_keys_and_places_of_values(kernel):
    keys, values = zeros(2, 1, 2, 4, 2), zeros(2, 1, 2, 4, 2)
    row = tensor([[[1.0, 2, 3, 4]], [[9, 9, 9, 9]]])
    kernel(row, -row, keys, values, tensor([1, -1]), tensor([0, 7, 0], dtype=torch.uint8))
    assert keys.flatten().tolist() == [0] * 16 + [0, 0, 0, 0, 0, 0, 1, 2] + [0, 0, 0, 0, 0, 0, 3, 4]
    assert values.flatten().tolist() == [0] * 24 + [0, -1, 0, -2, 0, -3, 0, -4]


@shuffled
def test_bytes_are_copied_as_they_are_and_floats_become_e4m3_bytes(kernel):
    keys, values = zeros(2, 1, 1, 1, 4, 4, dtype=torch.uint8)
    raw = [0x7F, 0xFF, 0x80, 1]
    kernel(tensor([[raw]], dtype=torch.uint8), tensor([[[1.0, -2, 1000, 0]]]), keys, values, tensor([0]))
    assert keys[0, 0, 0, 0].tolist() == raw
    assert values[0, 0, 0, :, 0].tolist() == [0x38, 0xC0, 0x7E, 0]


@flash
@pytest.mark.parametrize(("stored", "dtype"), [(torch.uint8, E4M3), (E4M3, E4M3), (torch.float8_e5m2,) * 2])
def test_every_float16_value_is_converted_as_pytorch_converts_it_after_clamping(kernel, stored, dtype):
    values = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(torch.float16).view(16, 1, 4096)
    caches, limit = zeros(2, 1, 16, 1, 4096, dtype=stored), torch.finfo(dtype).max
    kernel(values, values, *caches, torch.arange(16, device=DEVICE))
    expected = values.float().clamp(-limit, limit).to(dtype)
    torch.testing.assert_close(caches[0, 0].view(dtype).float(), expected.float(), rtol=0, atol=0, equal_nan=True)
