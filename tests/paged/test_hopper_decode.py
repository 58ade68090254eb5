"""The Hopper kernel for decodes and drafts, on batches that take each way of dividing and combining the work."""

import pytest
import torch

from kernelcat import BadIndexError, check_indices
from tests.support import DEVICE, capture, case, faults_of, pinned, spec_of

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
# Their tokens, and their parameters. The first are multiplied by teams of warps, and the second with wgmma.
TREES = {
    "fp8": (16, {"heads": 2, "kv_heads": 1, "head_dim": 128, "kv_dtype": E4M3, "window_left": 500, "uses": TREE}),
    "two_words": (50, {"heads": 1, "kv_heads": 1, "head_dim": 64, "chunk_size": 2000, "uses": TREE}),
}
KINDS = {
    "16_rows": (4, DECODES),
    "64_rows": (16, DECODES),
    "21_wide_rows": (3, {"heads": 7, "kv_heads": 1, "head_dim": 256, "uses": ("sinks",), "return_lse": True}),
    "two_tiles_of_rows": (1, {"heads": 72, "kv_heads": 1, "head_dim": 88, "dtype": torch.float16, "page": 5}),
    "fp8_queries": (1, {"heads": 16, "kv_heads": 1, "dtype": E4M3, "uses": ("request_scales", "q_scale")}),
    "ring_and_beams": (3, {"head_dim": 32, "window_left": 1500, "cyclic": True, "beams": True, "logit_cap": 1.5}),
}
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


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_tile_matches_the_reference(kind):
    checked(UNEVEN, *KINDS[kind])


def test_a_padded_batch_without_a_cache_matches_the_reference():
    scores = {"causal": False, "window_right": 1, "logn_length": 16, "return_lse": True}
    shapes = {"requests": [(900, 5), (3, 7), (0, 2), (200, 0), (70, 1)], "head_dim": 192, "v_dim": 128}
    call, fresh = (case("attention", form="padded", layout="HND", **shapes, **scores) for _ in range(2))
    assert faults_of("attention", call, pinned(spec_of("attention", "hopper"))(**call), fresh) == []


def test_one_graph_serves_any_lengths():
    call = call_of(UNEVEN, 4, DECODES | {"whole": True})
    graph, out = capture(kernel, **call)
    for lengths in (UNEVEN, [4, 0, 4, 4, 4, 4, 4], [0] * 7, [64, 0, 70, 1300, 5, 2, 399]):
        call["seq_lens"].copy_(torch.tensor(lengths))
        out.fill_(torch.nan)
        graph.replay()
        assert faults_of("paged_attention", call, out, call) == []
        assert torch.equal(out, kernel(**call))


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
@pytest.mark.parametrize("tree", TREES)
def test_a_nan_in_a_draft_reaches_just_the_queries_that_see_it(tree, side):
    (tokens, parameters), draft = TREES[tree], 3
    call, clean = checked(UNEVEN, tokens, parameters)
    place = UNEVEN[0] - tokens + draft
    call[side].view(torch.uint8)[call["block_tables"][0, place // 16], place % 16, :, 100:102] = 0xFF
    out, depths = kernel(**call), call["position_offsets"][:tokens]
    sees = torch.zeros(len(out), dtype=torch.bool, device=DEVICE)
    sees[:tokens] = (call["tree_mask"][:tokens, 0] >> draft & 1 != 0) & (depths >= depths[draft])
    assert 0 < sees.sum() < tokens
    assert out[sees].isnan().all()
    assert torch.equal(out[~sees], clean[~sees])


def test_a_bad_offset_spoils_only_its_own_request():
    call, clean = checked(UNEVEN, *TREES["fp8"])
    call["position_offsets"][3] = 16
    out = kernel(**call)
    with pytest.raises(BadIndexError, match="position_offsets"):
        check_indices(wait=True)
    assert out[:16].isnan().all()
    assert torch.equal(out[16:], clean[16:])
