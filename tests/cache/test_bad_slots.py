"""A token with a bad slot or position is stored nowhere, and the others are stored as usual."""

import pytest
import torch

from kernelcat import check_indices, get_kernel
from kernelcat.ops.paged.pools import POOLS
from kernelcat.verification.compare import bits
from tests.indices.reports import blaming
from tests.support import DEVICE, capture, case, ints

WRITE, SWA, MOVE = "write_paged_kv", "fused_qk_norm_rope_swa_store", "move_paged_kv"


def test_slot_32_of_32_does_not_reach_the_next_layer():
    pool, new = torch.zeros(2, 2, 2, 16, 1, 8, device=DEVICE), torch.ones(3, 1, 8, device=DEVICE)
    caches = pool[0, 0], pool[1, 0]
    blaming("slot_mapping", "launch_reshape_and_cache_flash", new, new, *caches, ints([31, 32, -1]))
    expected = torch.zeros_like(pool)
    expected[:, 0, 1, 15] = 1
    assert torch.equal(pool, expected)


@pytest.mark.parametrize(
    ("op", "name", "options", "slots", "argument", "pools"),
    [
        (WRITE, "copy", {}, "slots", "slots", POOLS),
        (WRITE, "fp8_queries", {}, "slots", "positions", POOLS),
        (WRITE, "kv_scales", {"rotary_dim": 16}, "slots", "positions", POOLS),
        (WRITE, "nvfp4", {"rotary_dim": 16}, "slots", "positions", POOLS),
        (WRITE, "latent", {}, "slots", "positions", POOLS),
        (SWA, "packed_cache", {}, "swa_loc", "swa_loc", ["swa_cache"]),
        (SWA, "packed_cache", {}, "swa_loc", "positions", ["swa_cache"]),
        ("store_fp4_index_k_cache", "scattered", {}, "loc", "loc", ["cache"]),
    ],
)
def test_the_cache_is_as_if_the_token_were_padding(op, name, options, slots, argument, pools):
    call, padded = (case(op, name, **options) for _ in range(2))
    token = int((call[slots] >= 0).nonzero()[0])
    call[argument][token], padded[slots][token] = 2**20, -1
    got, want = blaming(argument, op, **call), get_kernel(f"attention.{op}", "triton")(**padded)
    for pool in pools:
        assert call.get(pool) is None or torch.equal(bits(call[pool]), bits(padded[pool]))
    if op == WRITE:
        want = want.float()
        want[token] = torch.nan
        torch.testing.assert_close(got.float(), want, rtol=0, atol=0, equal_nan=True)


def test_a_lane_without_an_axis_keeps_every_token_out_of_the_cache():
    call = case(WRITE, "mrope_mapped")
    call["mrope_axis_map"][5] = 3
    assert blaming("mrope_axis_map", WRITE, **call).isnan().all()
    assert call["k_cache"].isnan().all()
    assert call["v_cache"].isnan().all()


def test_a_table_without_rows_is_refused():
    call = case(WRITE, "rope")
    with pytest.raises(ValueError, match="cos_sin: expected a row for each"):
        get_kernel(f"attention.{WRITE}").bind(**call | {"cos_sin": call["cos_sin"][:0]})


@pytest.mark.gpu
def test_a_recorded_launch_and_a_replayed_graph_report():
    write, call = get_kernel(f"attention.{WRITE}", "triton"), case(WRITE, "rope")
    for _ in range(4):
        write(**call)
    graph, _ = capture(write, **call)
    call["slots"][0] = 2**20
    for run in (lambda: write(**call), graph.replay):
        with pytest.raises(ValueError, match=f"{WRITE}: slots: "):
            run()
            check_indices(wait=True)


@pytest.mark.parametrize(
    ("argument", "sources", "destinations", "expected"),
    [
        ("sources", [0, 6, 1], [1, 2, 0], [1, 0, 2, 3, 4, 5]),
        ("destinations", [0, 2, 1], [1, 6, 0], [1, 0, 2, 3, 4, 5]),
        ("destinations", [0, 2, 1, 4], [3, 3, 0, 3], [1, 1, 2, 3, 4, 5]),
    ],
    ids=["source", "destination", "repeated_destination"],
)
def test_bad_moves_are_left_out(argument, sources, destinations, expected):
    cache = torch.arange(6.0, device=DEVICE).view(2, 3, 1, 1).repeat(1, 1, 2, 8)
    blaming(argument, MOVE, cache, None, ints(sources), ints(destinations))
    assert cache.view(6, 16).T.tolist() == [expected] * 16


def test_a_move_within_an_empty_cache_is_reported():
    blaming("(sources|destinations)", MOVE, torch.zeros(0, 3, 2, 8, device=DEVICE), None, ints([0]), ints([1]))
