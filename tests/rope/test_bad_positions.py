"""A position outside the table spoils its own token, and no other."""

import pytest
import torch

from kernelcat import get_kernel
from tests.indices.reports import blaming
from tests.support import DEVICE, case, ints


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_position_20_of_8_rows_gives_nan_in_the_rotated_features(inplace, dtype):
    q, k = torch.ones(2, 3, 2, 12, device=DEVICE)
    quarter_turns = torch.tensor([0] * 4 + [1] * 4, dtype=dtype, device=DEVICE).repeat(8, 1)
    for turned in blaming("positions", "apply_rope", q, k, ints([7, 20, 0]), quarter_turns, inplace=inplace):
        good = [-1] * 4 + [1] * 8
        assert turned.nan_to_num(99).tolist() == [[row] * 2 for row in (good, [99] * 8 + [1] * 4, good)]


def test_a_table_without_rows_is_not_read():
    q, table = torch.ones(2, 1, 8, device=DEVICE), torch.ones(0, 8, device=DEVICE)
    assert blaming("positions", "apply_rope", q, None, ints([0, 0]), table)[0].isnan().all()


@pytest.mark.parametrize("axis", range(3))
def test_one_bad_axis_spoils_every_lane(axis):
    call, clean = case("triton_mrope_fused"), case("triton_mrope_fused")
    get_kernel("attention.triton_mrope_fused", "triton")(**clean)
    call["positions"][axis, 1] = len(call["cos_sin_cache"])
    blaming("positions", "triton_mrope_fused", **call)
    for name in "qk":
        clean[name][1].view(-1, call["head_size"])[:, : call["rotary_dim"]] = torch.nan
        torch.testing.assert_close(call[name], clean[name], rtol=0, atol=0, equal_nan=True)
