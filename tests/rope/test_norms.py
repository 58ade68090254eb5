"""RMS norm alone and before a rotation, against answers worked out from the formulas."""

import pytest
import torch

from tests.support import DEVICE, case, each_spec, tensor


@each_spec("rms_normalize_triton")
def test_eps_joins_the_mean_square_and_the_weight_is_plain(kernel):
    # The mean square is 14, over the three real features and no padding.
    x = tensor([[1.0, -4, 5], [0, 0, 0]])
    assert kernel(x, 2.0, tensor([4, 1, 2], dtype=torch.float16)) is x
    torch.testing.assert_close(x, tensor([[1, -1, 2.5], [0, 0, 0]]))


@each_spec("rms_normalize_triton")
def test_a_view_whose_axes_cannot_be_merged_is_normalised_where_it_is(kernel):
    buffer = torch.full((3, 4, 5, 6), 7.0, device=DEVICE)
    expected = buffer.clone()
    expected[:2, ::2, :3, 1:] = 1
    kernel(buffer[:2, ::2, :3, 1:].permute(3, 0, 2, 1), 0)
    torch.testing.assert_close(buffer, expected)


@each_spec("fused_qk_gemma_rmsnorm_rope_gate")
def test_the_gated_prologue_adds_one_to_its_weights_and_copies_the_gate(kernel):
    # With eps 7 a head of threes becomes 0.75; the weights make that 3, 6, 9, 12 for Q, and leave it for K.
    q_gate, k = tensor([[3.0] * 4 + [10, 11, 12, 13] + [-3] * 4 + [20, 21, 22, 23]]), tensor([[3.0] * 4])
    weights, table = (tensor([3.0, 7, 11, 15]), tensor([0.0] * 4)), tensor([[0.0, 1]])
    q, k, gate = kernel(q_gate, k, *weights, table, tensor([0]), 7, 2, 1, 4, 2)
    torch.testing.assert_close(q, tensor([[-6.0, 3, 9, 12, 6, -3, -9, -12]]))
    torch.testing.assert_close(k, tensor([[-0.75, 0.75, 0.75, 0.75]]))
    assert gate.tolist() == [[[10, 11, 12, 13], [20, 21, 22, 23]]]


@each_spec("fused_qk_gemma_rmsnorm_rope_gate")
@pytest.mark.parametrize(("dtype", "difference"), [(torch.bfloat16, 0), (torch.float32, 2**-10)])
def test_the_gated_prologue_rounds_to_the_input_dtype_before_it_rotates(kernel, dtype, difference):
    # The norm gives (1 + 2^-10, 1), and the table takes one from the other.
    x, weight = tensor([[1, 1]], dtype=dtype), tensor([2**-10, 0])
    q, _, gate = kernel(x, x, weight, weight, tensor([[1.0, 1]]), tensor([0]), 0, 1, 1, 2, 2, has_gate=False)
    assert q[0, 0].item() == pytest.approx(difference, rel=1e-3)
    assert gate is None


@each_spec("fused_qk_gemma_rmsnorm_rope_gate")
def test_each_lane_of_the_gated_prologue_follows_its_mapped_axis(kernel):
    x, weight = torch.ones(1, 6, device=DEVICE), torch.zeros(6, device=DEVICE)
    table = tensor([[position] * 3 + [0.0] * 3 for position in range(8)])
    q, _, _ = kernel(x, x, weight, weight, table, tensor([[5], [6], [7]]), 0, 1, 1, 6, 6, False, tensor([2, 0, 1]))
    torch.testing.assert_close(q, tensor([[7.0, 5, 6] * 2]))


@each_spec("fused_qk_gemma_rmsnorm_rope_gate")
def test_the_gated_prologue_returns_contiguous_tensors(kernel):
    assert all(x.is_contiguous() for x in kernel(**case("fused_qk_gemma_rmsnorm_rope_gate", "strided")))
