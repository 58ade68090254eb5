"""DeepSeek-V4's prologue and its packed cache, against answers worked out from the formulas."""

import pytest
import torch

from kernelcat import get_kernel
from tests.support import DEVICE, case, each_spec, tensor

OP = "fused_qk_norm_rope_swa_store"


@each_spec(OP)
def test_partial_sums_are_added_and_the_last_features_turn(kernel):
    # Q adds up to threes, which eps 7 makes 0.75. KV's fours become 0.8 with eps 9.
    q, kv = tensor([[[1.0] * 4], [[4] * 4], [[-2] * 4]]), tensor([[4.0] * 4])
    weights, tables = (
        (tensor([4.0, 8, 12, 16]), tensor([5.0, 10, 15, 20])),
        (tensor([[1.0], [0]]), tensor([[0.0], [1]])),
    )
    cache = torch.zeros(3, 4, device=DEVICE)
    out = kernel(q, kv, *weights, 7, 9, 2, *tables, tensor([1]), cache, tensor([2]), bf16_store=True)
    assert out.dtype == torch.bfloat16
    assert out.tolist() == [[[3, 6, -12, 9]]]
    torch.testing.assert_close(kv, tensor([[4.0, 8, -16, 12]]))
    torch.testing.assert_close(cache, torch.cat([0 * kv, 0 * kv, kv]))


@each_spec(OP)
def test_a_packed_page_holds_codes_rotated_features_and_scales(kernel):
    # A row of ones normalises to its weight. Each of the first 7 groups of 64 is constant; the pairs are (1, 2).
    groups = [448, 450, 1, 0, -3, 1.75, 2**-20]
    weight = torch.cat([tensor(groups).repeat_interleave(64), tensor([1.0, 2]).repeat(32)])
    kv = torch.ones(2, 512, dtype=torch.float16, device=DEVICE)
    cos, sin = torch.zeros(1, 32, device=DEVICE), torch.ones(1, 32, device=DEVICE)
    buffer = torch.full((3, 2 * 584), 77, dtype=torch.uint8, device=DEVICE)
    kernel(kv.clone(), kv, None, weight, 0, 0, 64, cos, sin, tensor([0, 0]), buffer[1:], tensor([3, -1]), 2)

    # 448, 450 / 2 rounded to 224, 1 · 2^8, 0, -3 · 2^7, 1.75 · 2^8 and 2^-20 · 2^28.
    codes, exponents = [0x7E, 0x76, 0x78, 0, 0xFC, 0x7E, 0x78], [0, 1, -8, -35, -7, -8, -28]
    expected = torch.full_like(buffer, 77)
    expected[2, 576:1024] = tensor(codes).repeat_interleave(64)
    expected[2, 1024:1152] = tensor([0x00, 0xC0, 0x80, 0x3F]).repeat(32)  # -2 and 1 in bf16
    expected[2, 1160:1167] = tensor(exponents) + 127
    assert torch.equal(buffer, expected)
    assert torch.equal(kv[1], kv[0]), "a padding token is still normalised"


@pytest.mark.parametrize("backend", [None, "triton", "reference"])
def test_the_two_pool_format_is_refused_before_anything_is_written(backend):
    call, kernel = case(OP, "packed_cache"), get_kernel(f"attention.{OP}", backend)
    kv = call["kv"].clone()
    with pytest.raises(NotImplementedError, match="fp8_2buff"):
        kernel(**call, fp8_2buff=True)
    assert not kernel.can_use(**call, fp8_2buff=True)
    assert torch.equal(call["kv"], kv)


def test_the_packed_format_needs_64_rotated_features():
    with pytest.raises(ValueError, match="rope_head_dim: expected 64"):
        get_kernel(f"attention.{OP}")(**case(OP, "packed_cache", rotary_dim=32))
