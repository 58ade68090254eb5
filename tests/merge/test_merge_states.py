"""The many-way merge, against answers worked out from the formula."""

import math

import pytest
import torch

from tests.support import DEVICE, each_spec

INF, NAN = math.inf, math.nan


@each_spec("merge_states")
@pytest.mark.parametrize(
    ("outputs", "lses", "output", "lse"),
    [
        ([1, 5, 10], [0, math.log(3), math.log(4)], 7, math.log(8)),
        ([NAN, 7, INF], [-INF, 0.5, INF], 7, 0.5),
        ([NAN, 3], [-INF, -INF], 0, -INF),
        ([], [], 0, -INF),
        ([1, 3, 8], [-262144] * 3, 4, -262144 + math.log(3)),
        ([1, 3], [0, NAN], NAN, NAN),
    ],
    ids=["natural_log", "empty_parts", "all_empty", "no_parts", "far_below_zero", "nan_is_not_hidden"],
)
def test_parts_are_weighed_by_their_share_of_the_keys(kernel, outputs, lses, output, lse):
    outputs, lses = (torch.tensor(x, dtype=torch.float32, device=DEVICE)[:, None, None] for x in (outputs, lses))
    merged, total = kernel(outputs[..., None].repeat(1, 1, 1, 64), lses)
    assert merged.flatten().tolist() == pytest.approx([output] * 64, rel=1e-5, nan_ok=True)
    assert total.item() == pytest.approx(lse, nan_ok=True)
