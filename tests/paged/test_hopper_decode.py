"""The Hopper kernel for decodes and drafts, on batches that take each of its ways of dividing and combining the work."""

import pytest
import torch

from kernelcat import BadIndexError, check_indices
from tests.support import DEVICE, case, faults_of, pinned, spec_of

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="Gluon kernels need a GPU")

E4M3 = torch.float8_e4m3fn
TREE = "tree_mask", "position_offsets"
# Requests in many splits, in a few, in two and in one, among padding and requests without tokens.
UNEVEN = [5000, 0, 70, 1300, 129, 64, 400]
BATCHES = {
    "uneven": UNEVEN,
    "one": [9000],
    "more_requests_than_a_warp": [37 * i % 300 for i in range(40)] + [1500],
    "more_requests_than_a_scan": [13 * i % 50 for i in range(300)] + [700, 20],
    "too_short_to_split": [30, 0, 100, 7] * 40,
}
DECODES = {"heads": 8, "kv_heads": 2, "head_dim": 128, "spare_rows": 1}
DRAFTS = {"heads": 2, "kv_heads": 1, "head_dim": 128, "kv_dtype": E4M3, "window_left": 500, "uses": TREE}
kernel = pinned(spec_of("paged_attention", "hopper"))


def call_of(lengths, tokens, parameters):
    """Every third request has fewer tokens than the others, or none."""
    counts = [tokens if i % 3 < 2 else tokens // 2 for i in range(len(lengths))]
    requests = [(length, min(n, max(length, 1))) for length, n in zip(lengths, counts, strict=True)]
    return case("paged_attention", requests=requests, **parameters)


def checked(*description):
    call = call_of(*description)
    out = kernel(**call)
    assert faults_of("paged_attention", call, out, call_of(*description)) == []
    return call, out


@pytest.mark.parametrize("batch", BATCHES)
def test_decodes_match_the_reference(batch):
    checked(BATCHES[batch], 1, DECODES)


@pytest.mark.parametrize(
    ("tokens", "parameters"),
    [
        (4, DECODES),
        (16, DECODES),
        (3, {"heads": 7, "kv_heads": 1, "head_dim": 256, "uses": ("sinks",), "return_lse": True}),
        (1, {"heads": 72, "kv_heads": 1, "head_dim": 88, "dtype": torch.float16, "page": 5}),
        (1, {"heads": 16, "kv_heads": 1, "head_dim": 64, "dtype": E4M3}),
    ],
    ids=["16_rows", "64_rows", "21_wide_rows", "two_tiles_of_rows", "fp8_queries"],
)
def test_each_height_of_tile_matches_the_reference(tokens, parameters):
    checked(UNEVEN, tokens, parameters)


@pytest.mark.parametrize("column", [0, 150, 312])
def test_a_bad_page_in_any_split_spoils_only_its_own_request(column):
    call, clean = checked(UNEVEN, 1, DECODES)
    call["block_tables"][0, column] = 10**6
    out = kernel(**call)
    with pytest.raises(BadIndexError, match="block_tables"):
        check_indices(wait=True)
    assert out[0].isnan().all()
    assert torch.equal(out[1:], clean[1:])


@pytest.mark.parametrize("side", ["k_cache", "v_cache"])
def test_a_nan_in_a_draft_reaches_just_the_queries_that_see_it(side):
    tokens, draft = 32, 3
    call, clean = checked(UNEVEN, tokens, DRAFTS)
    place = UNEVEN[0] - tokens + draft
    call[side].view(torch.uint8)[call["block_tables"][0, place // 16], place % 16, :, 100] = 0x7F
    out, depths = kernel(**call), call["position_offsets"][:tokens]
    sees = torch.zeros(len(out), dtype=torch.bool, device=DEVICE)
    sees[:tokens] = (call["tree_mask"][:tokens, 0] >> draft & 1 != 0) & (depths >= depths[draft])
    assert 0 < sees.sum() < tokens
    assert out[sees].isnan().all()
    assert torch.equal(out[~sees], clean[~sees])


def test_a_bad_offset_spoils_only_its_own_request():
    call, clean = checked(UNEVEN, 32, DRAFTS)
    call["position_offsets"][3] = 32
    out = kernel(**call)
    with pytest.raises(BadIndexError, match="position_offsets"):
        check_indices(wait=True)
    assert out[:32].isnan().all()
    assert torch.equal(out[32:], clean[32:])
