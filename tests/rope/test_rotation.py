"""Pairing, partial rotation and the choice of axis, against answers worked out from the formulas."""

import pytest
import torch

from kernelcat import get_kernel
from tests.support import DEVICE, case, each_spec, tensor

HEAD = [1.0, 2, 3, 4, 5, 6]
# HEAD with its first four features turned by 90 degrees, by `is_neox`.
TURNED = {True: [-3, -4, 1, 2, 5, 6], False: [-2, 1, -4, 3, 5, 6]}
each_style = pytest.mark.parametrize("neox", [True, False], ids=["neox", "adjacent"])


def quarter_turn():
    """Position 0 turns nothing, and position 1 turns two lanes by 90 degrees."""
    return tensor([[1.0, 1, 0, 0], [0, 0, 1, 1]])


@each_spec("apply_rope")
@each_style
@pytest.mark.parametrize("inplace", [True, False])
def test_only_the_rotary_features_turn(kernel, neox, inplace):
    q, k = tensor([[HEAD, HEAD]] * 2), tensor([[HEAD]] * 2)
    q_out, k_out = kernel(q, k, tensor([1, 0]), quarter_turn(), is_neox=neox, inplace=inplace)
    assert q_out.tolist() == [[TURNED[neox]] * 2, [HEAD] * 2]
    assert k_out.tolist() == [[TURNED[neox]], [HEAD]]
    assert (q_out is q, k_out is k) == (inplace, inplace)
    assert inplace or (q.tolist(), k.tolist()) == ([[HEAD, HEAD]] * 2, [[HEAD]] * 2)


@each_spec("apply_rope")
def test_a_slice_turns_the_last_features_of_the_callers_tensor(kernel):
    q = tensor([[[torch.inf, 0, 1, 2, 3, 4]]])
    assert kernel(q[..., 2:], None, tensor([1]), quarter_turn(), inplace=True)[1] is None
    assert q.tolist() == [[[torch.inf, 0, -3, -4, 1, 2]]]


@each_spec("apply_rope")
def test_a_16_bit_table_does_not_narrow_the_arithmetic(kernel):
    # (1 + 2^-7)² - (1 + 2^-6) is 2^-14, which a product rounded to bf16 loses.
    q = tensor([[[1 + 2**-7, 1 + 2**-6]]], dtype=torch.bfloat16)
    table = tensor([[1 + 2**-7, 1]], dtype=torch.bfloat16)
    assert kernel(q, None, tensor([0]), table)[0][0, 0, 0].item() == 2**-14


@each_spec("apply_rope")
def test_results_are_contiguous_whatever_the_inputs(kernel):
    assert all(x.is_contiguous() for x in kernel(**case("apply_rope", "transposed")))


@each_spec("triton_mrope_fused")
@each_style
@pytest.mark.parametrize(("interleaved", "glm"), [(False, False), (True, False), (True, True)])
def test_mrope_honours_the_pairing_in_every_mode(kernel, neox, interleaved, glm):
    q, k, positions = tensor([HEAD * 2]), tensor([HEAD]), tensor([[1]] * 3)
    kernel(q, k, quarter_turn(), positions, [1, 1, 0], 6, 4, interleaved, glm, neox, tensor([2, 0]) if glm else None)
    assert (q.tolist(), k.tolist()) == ([TURNED[neox] * 2], [TURNED[neox]])


@each_spec("triton_ernie45_rope_fused_inplace")
@each_style
def test_ernie_honours_the_pairing(kernel, neox):
    q, k = tensor([HEAD * 2]), tensor([HEAD])
    kernel(q, k, quarter_turn(), tensor([[1]] * 3), [1, 1, 0], 6, 4, neox)
    assert (q.tolist(), k.tolist()) == ([TURNED[neox] * 2], [TURNED[neox]])


def axes_followed(rotate):
    """The axis of each of 8 lanes, as letters: the table's cosine is the position, and the positions are 0, 1, 2."""
    q, k = torch.ones(2, 1, 16, device=DEVICE)
    table = tensor([[position] * 8 + [0.0] * 8 for position in range(3)])
    rotate(q, k, table, tensor([[0], [1], [2]]))
    assert torch.equal(q, k)
    return "".join("THW"[int(axis)] for axis in q[0, :8])


@each_spec("triton_mrope_fused")
@pytest.mark.parametrize(
    ("interleaved", "glm", "expected"),
    [(False, False, "TTTTHHWW"), (True, False, "THWTHWTT"), (True, True, "WWHTTHWT")],
)
def test_mrope_assigns_lanes_to_axes(kernel, interleaved, glm, expected):
    axis_map = tensor([2, 2, 1, 0, 0, 1, 2, 0], dtype=torch.uint8) if glm else None
    options = ([4, 2, 2], 16, 16, interleaved, glm, True, axis_map)
    assert axes_followed(lambda *tensors: kernel(*tensors, *options)) == expected


@each_spec("triton_ernie45_rope_fused_inplace")
def test_ernie_alternates_height_and_width_and_ends_with_time(kernel):
    assert axes_followed(lambda *tensors: kernel(*tensors, [3, 3, 2], 16, 16, True)) == "HWHWHWTT"


@pytest.mark.gpu
def test_ernie_takes_a_table_on_the_cpu():
    ernie = get_kernel("attention.triton_ernie45_rope_fused_inplace")
    near, far = (case("triton_ernie45_rope_fused_inplace") for _ in range(2))
    far["cos_sin_cache"] = far["cos_sin_cache"].cpu()
    assert ernie.select(**near).graph_safe
    assert not ernie.select(**far).graph_safe
    ernie(**near)
    ernie(**far)
    assert torch.equal(near["q"], far["q"])


@each_spec("apply_interleaved_rope_triton")
@pytest.mark.parametrize(
    ("sections", "expected"), [([4, 2, 2], "THWTHWTT"), ([0, 1, 9], "THWTTWTT"), ([8, 0, 0], "TTTTTTTT")]
)
def test_interleaving_copies_each_lane_from_its_axis(kernel, sections, expected):
    x = torch.arange(3.0, device=DEVICE)[:, None, None].expand(3, 2, 8)
    merged = kernel(x, sections)
    assert merged.is_contiguous()
    assert merged.tolist() == [["THW".index(letter) for letter in expected]] * 2


@each_spec("mla_quantize_and_rope_for_fp8")
@each_style
def test_mla_parts_are_joined_rotated_and_saturated(kernel, neox):
    # 17 lies halfway between 16 and 18, and 19 between 18 and 20: both go to the even code.
    nope, rope = tensor([[500, -1000, 17, 19]], dtype=torch.bfloat16), tensor([HEAD[:4]], dtype=torch.bfloat16)
    results = kernel(nope[:, None], rope[:, None], nope, rope, tensor([1]), quarter_turn(), neox, 4, 4)
    plain, turned = [448, -448, 16, 20], TURNED[neox][:4]
    assert [x.float().tolist() for x in results] == [[[plain + turned]], [plain], [turned]]
    assert all(x.dtype == torch.float8_e4m3fn and x.is_contiguous() for x in results)


@each_spec("mla_quantize_and_rope_for_fp8")
def test_mla_rounds_once(kernel):
    # 17.01 is nearer to 18, but in bf16 it is 17, which would go to 16.
    rope = tensor([[1, 0]], dtype=torch.bfloat16)
    results = kernel(rope[:, None], rope[:, None], rope, rope, tensor([0]), tensor([[17.01, 0]]), True, 2, 2)
    assert results[2].float().tolist() == [[18, 0]]
