"""The number formats, and the comparison of quantised outputs."""

import pytest
import torch

from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.paged.paged_attention import PAGED_ATTENTION
from kernelcat.ops.paged.quantised import NVFP4, decode, encode
from kernelcat.verification.verify import differences, expected_results
from tests.support import case


def test_nvfp4_puts_the_even_element_low_and_breaks_ties_to_the_even_code():
    values = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6, -0.1, -0.5, -1.5, -3, -6, 0.3, 2.6, 5.1]])
    stored, block_scales = encode(values * 6, NVFP4, 3.0)
    assert stored.tolist() == [[0x20, 0x42, 0x64, 0x76, 0x90, 0xDB, 0x1F, 0x75]]
    assert block_scales.float().tolist() == [[2]]
    want = [0, 1, 1, 2, 2, 4, 4, 6, 0, -0.5, -1.5, -3, -6, 0.5, 3, 6]
    assert (decode(stored, torch.float32, 3.0, block_scales) / 6).tolist() == [want]


@pytest.mark.parametrize(("value", "want"), [(0.0, 0), (1e-6, 0), (-1e9, -6 * 448)])
def test_nvfp4_blocks_beyond_the_range_of_their_scale_stay_finite(value, want):
    stored, block_scales = encode(torch.full((1, 16), value), NVFP4)
    assert decode(stored, torch.float32, None, block_scales).tolist() == [[want] * 16]


def test_int8_saturates_and_takes_a_scale_for_each_head():
    stored, _ = encode(torch.tensor([[1.0, 3, 900, -900]] * 2), torch.int8, torch.tensor([2.0, 0.5]))
    assert stored.tolist() == [[0, 2, 127, -128], [2, 6, 127, -128]]


@pytest.mark.parametrize("name", ["fp8_output", "nvfp4_output"])
def test_the_comparison_allows_a_neighbouring_code_only_near_a_boundary(name):
    op, cases = PAGED_ATTENTION, cases_of(PAGED_ATTENTION)
    call = case("paged_attention", name, "cpu")
    want = expected_results(op, cases, call)
    exact = op.reference(**call | {"out_dtype": torch.float32, "out_block_scales": None})

    def faults(values, change=lambda stored: stored):
        stored, block_scales = encode(values, want["output"].dtype)
        got = {"output": change(stored.view(torch.uint8)).view(stored.dtype), "out_block_scales": block_scales}
        return differences(op, cases, call, {key: got[key] for key in want}, want)

    assert faults(exact.bfloat16()) == []
    assert faults(exact * 1.05)
    assert faults(exact, lambda stored: stored & 0xFE)
