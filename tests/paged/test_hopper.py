"""The ways in which tiles reach the Hopper prefill kernel's products, on requests long enough to fill its rings."""

import pytest
import torch

from kernelcat import BadIndexError, check_indices
from tests.support import DEVICE, case, faults_of, pinned, spec_of

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="Gluon kernels need a GPU")

E4M3 = torch.float8_e4m3fn
REQUESTS = [(1400, 150), (70, 1), (20, 0), (300, 60), (0, 1), (270, 270)]
DRAFTS = {"head_dim": 128, "kv_dtype": E4M3, "window_left": 500, "uses": ("tree_mask", "position_offsets")}
PATHS = {
    "tails": {"head_dim": 88},
    "two_passes": {"head_dim": 512},
    "two_passes_gathered": {"head_dim": 512, "page": 8},
    "fp8_products": {"head_dim": 128, "dtype": E4M3},
    "widened_with_drafts": DRAFTS,
}
kernel = pinned(spec_of("paged_attention", "hopper"))


def call_of(parameters):
    return case("paged_attention", requests=REQUESTS, **parameters)


@pytest.mark.parametrize("path", PATHS)
def test_long_requests_match_the_reference_and_a_bad_page_spoils_only_its_own(path):
    call = call_of(PATHS[path])
    clean = kernel(**call)
    assert faults_of("paged_attention", call, clean, call_of(PATHS[path])) == []
    call["block_tables"][0, 70] = 10**6
    out = kernel(**call)
    with pytest.raises(BadIndexError, match="block_tables"):
        check_indices(wait=True)
    assert out[149].isnan().all()
    assert torch.equal(out[150:], clean[150:])


@pytest.mark.parametrize("path", ["tails", "fp8_products"])
def test_scores_far_above_the_earlier_ones_match_the_reference(path):
    """Weighed by the maxima so far, these keys would pass the range of fp16, and then that of fp32."""
    call, fresh = call_of(PATHS[path]), call_of(PATHS[path])
    for each in (call, fresh):
        keys = each["k_cache"].float()
        for place, gain in ((200, 4), (700, 12), (1100, 64), (1390, 96)):
            keys[each["block_tables"][0, place // 16], place % 16] *= gain
        each["k_cache"].copy_(keys.clamp(-448, 448))
    assert faults_of("paged_attention", call, kernel(**call), fresh) == []


def test_a_nan_in_a_draft_reaches_just_the_queries_that_see_it():
    call, draft = call_of(DRAFTS), 20
    clean, place = kernel(**call), 1400 - 150 + draft
    call["v_cache"].view(torch.uint8)[call["block_tables"][0, place // 16], place % 16, :, 100] = 0x7F
    out, depths = kernel(**call), call["position_offsets"][:150]
    sees = (call["tree_mask"][:150, 0] >> draft & 1 != 0) & (depths >= depths[draft])
    assert 0 < sees.sum() < 150
    assert out[:150][sees].isnan().all()
    assert torch.equal(out[:150][~sees], clean[:150][~sees])


def test_offsets_may_be_in_any_order_but_not_outside_their_request():
    call, fresh = call_of(DRAFTS), call_of(DRAFTS)
    for each in (call, fresh):
        each["position_offsets"][:150] = torch.arange(150) * 7 % 150
        each["position_offsets"][-270:] = torch.arange(270).flip(0)
    clean = kernel(**call)
    assert faults_of("paged_attention", call, clean, fresh) == []
    call["position_offsets"][3] = 150
    out = kernel(**call)
    with pytest.raises(BadIndexError, match="position_offsets"):
        check_indices(wait=True)
    assert out[:150].isnan().all()
    assert torch.equal(out[150:], clean[150:])
