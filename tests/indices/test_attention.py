"""What a bad index does to attention: which rows become NaN, which stay right, and when the error comes."""

import itertools
import os

import pytest
import torch

from kernelcat import BadIndexError, KernelBackend, check_indices, get_kernel, list_kernels
from kernelcat.verification.verify import refusal
from tests.indices.guards import confined_to_arguments
from tests.support import DEVICE, capture, case, ints, python

# Keys and queries. Between them they are split, run whole, and on a GPU share a launch with requests of other kinds.
BATCHES = {
    "decode": [(70, 1), (300, 1), (40, 1), (9, 1), (20, 1)],
    "mixed": [(70, 1), (150, 6), (40, 3), (90, 70), (20, 1)],
}
GPU_BATCHES = {
    "long_decode": [(700, 1), (9000, 1), (400, 1), (90, 1), (200, 1)],
    "turns": [(3000, 40), (9000, 60), (4000, 50), (90, 70), (200, 30)],
    "prompts": [(700, 1), (3000, 2500), (400, 1), (2000, 2000), (200, 1)],
}
LLAMA = {"heads": 8, "kv_heads": 2, "head_dim": 128}
MLA = {"heads": 128, "kv_heads": 1, "head_dim": 576, "v_dim": 512, "shared": True}


def each_call():
    batches = BATCHES | (GPU_BATCHES if DEVICE == "cuda" else {})
    rows = []
    for spec in list_kernels("attention.paged_attention", KernelBackend.TRITON):
        for name, requests in batches.items():
            dims = (
                MLA
                if spec.name.startswith("hopper_mla")
                else LLAMA
                if DEVICE == "cuda"
                else {"heads": 2, "kv_heads": 1}
            )
            marks = pytest.mark.slow if spec.name != "portable" else ()
            rows.append(pytest.param(spec, {"requests": requests, **dims}, id=f"{spec.name}-{name}", marks=marks))
    return pytest.mark.parametrize("spec,shape", rows)


def launcher_of(spec, call):
    if reason := refusal(spec, call):
        pytest.skip(reason)
    return get_kernel(spec.op, spec.backend, name=spec.name).bind(**call)


def rows_by_request(out, clean, offsets):
    """For each request, "NaN" if its last row is, and "right" if all its rows are."""
    verdicts = []
    for first, end in itertools.pairwise(offsets):
        right = torch.allclose(out[first:end].float(), clean[first:end].float(), rtol=2e-2, atol=4e-3)
        verdicts.append("right" if right else "NaN" if out[end - 1].isnan().all() else "wrong")
    return verdicts


@each_call()
@pytest.mark.parametrize(
    ("argument", "place", "value", "spoiled"),
    [
        ("block_tables", (1, 5), 10**6, [1]),
        ("block_tables", (1, 0), -1, [1]),
        ("seq_lens", 1, 10**6, [1]),
        ("cu_seqlens_q", 2, -4, [1, 2]),
    ],
)
def test_only_the_requests_that_rest_on_a_bad_index_are_spoiled(spec, shape, argument, place, value, spoiled):
    call = case("paged_attention", **shape)
    run, offsets = launcher_of(spec, call), call["cu_seqlens_q"].tolist()
    clean = run(**call).clone()
    good, call[argument][place] = int(call[argument][place]), value
    with confined_to_arguments():
        out = run(**call)
    with pytest.raises(BadIndexError, match=f"^attention.paged_attention: {argument}: "):
        check_indices(wait=True)
    assert rows_by_request(out, clean, offsets) == ["NaN" if b in spoiled else "right" for b in range(5)]
    call[argument][place] = good
    assert torch.equal(run(**call), clean)


@pytest.mark.parametrize("spec", list_kernels("attention.paged_attention", KernelBackend.TRITON), ids=lambda s: s.name)
@pytest.mark.parametrize("bound", [5, 1])
def test_a_request_longer_than_max_seqlen_q_is_nan(spec, bound):
    call = case(
        "paged_attention",
        requests=[(9, 1), (12, 6)],
        spare_rows=0,
        **(MLA if spec.name.startswith("hopper_mla") else {}),
    )
    clean = launcher_of(spec, call)(**call).clone()
    call["max_seqlen_q"] = bound
    out = launcher_of(spec, call)(**call)
    with pytest.raises(BadIndexError, match="max_seqlen_q"):
        check_indices(wait=True)
    assert rows_by_request(out, clean, [0, 1, 7]) == ["right", "NaN"]
    assert out[1:].isnan().all()


def test_offsets_that_end_in_zeros_leave_no_row_unwritten_and_clear_no_result():
    call = case("paged_attention", requests=[(9, 2), (12, 3), (20, 2), (5, 0), (5, 0)], spare_rows=3)
    run = get_kernel("attention.paged_attention", "triton").bind(**call)
    clean = run(**call).clone()
    call["cu_seqlens_q"][4:] = 0
    out = run(**call | {"out": torch.ones_like(clean)})
    with pytest.raises(BadIndexError, match="cu_seqlens_q"):
        check_indices(wait=True)
    assert rows_by_request(out, clean, [0, 2, 5]) == ["right", "right"]
    assert out[5:].isnan().all()


def test_a_negative_scale_on_the_device_is_reported():
    call = case("paged_attention", requests=[(9, 1)], spare_rows=0) | {"k_scale": torch.tensor(-1.0, device=DEVICE)}
    out = get_kernel("attention.paged_attention", "triton").bind(**call)(**call)
    with pytest.raises(BadIndexError, match="k_scale"):
        check_indices(wait=True)
    assert out.isnan().all()


def test_the_next_call_of_any_op_raises_once_and_writes_nothing():
    call, other = case("paged_attention", requests=[(9, 1)]), case("decode_attention_fwd")
    run = get_kernel("attention.paged_attention", "triton").bind(**call)
    decode = get_kernel("attention.decode_attention_fwd")
    call["seq_lens"][0] = -1
    for later in (decode, get_kernel("attention.decode_attention_fwd", "triton").bind(**other)):
        run(**call).cpu()
        with pytest.raises(BadIndexError, match="paged_attention: seq_lens: "):
            later(**other)
        assert other["o"].isnan().all()
    decode(**other)
    assert other["o"].isfinite().all()


@pytest.mark.gpu
def test_a_replayed_graph_reports_without_a_wait():
    call, kernel = case("paged_attention", requests=BATCHES["decode"]), get_kernel("attention.paged_attention")
    graph, out = capture(kernel, **call)
    graph.replay()
    clean, good = out.clone(), call["block_tables"].clone()
    call["block_tables"][1, 0] = len(call["k_cache"])
    graph.replay()
    assert out[1].isnan().all()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(BadIndexError, match="block_tables"):
            check_indices()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    call["block_tables"].copy_(good)
    graph.replay()
    assert torch.equal(out, clean)


@pytest.mark.gpu
def test_the_first_call_of_a_process_may_be_captured_and_its_last_report_is_not_lost():
    program = """
import torch
from kernelcat import get_kernel
from tests.support import case
call, graph = case("paged_attention", requests=[(9, 1)], spare_rows=0), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = get_kernel("attention.paged_attention")(**call)
call["seq_lens"][0] = -1
graph.replay()
assert out.isnan().all()
"""
    done = python("-c", program)
    assert done.returncode == 0, done.stderr
    assert "attention.paged_attention: seq_lens: " in done.stderr


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_can_ask_although_it_has_no_pinned_memory():
    get_kernel("attention.paged_attention")(**case("paged_attention"))
    if (child := os.fork()) == 0:
        try:
            check_indices()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("spec", list_kernels("context_attention_fwd", "triton"), ids=lambda spec: spec.name)
@pytest.mark.parametrize("empty", [0, 300])  # so many more requests take the scheduler's own kernel
@pytest.mark.parametrize(
    ("starts", "lengths", "spoiled"),
    [([4, 10, 0, 3], [4, 2, 2, 3], range(2, 10)), ([0, 4, 0, 2, 6], [4, 0, 0, 4, 6], range(6))],
)
def test_sequences_that_overlap_are_nan_although_they_are_not_neighbours(spec, empty, starts, lengths, spoiled):
    call = case("context_attention_fwd", lengths=[12], head_dim=64)
    if reason := refusal(spec, call):
        pytest.skip(reason)
    kernel = get_kernel(spec.op, "triton", name=spec.name).bind(**call)
    sound = [0 if start in spoiled else length for start, length in zip(starts, lengths, strict=True)]
    call["b_start_loc"], want = ints(starts + [12] * empty), torch.full_like(call["o"], torch.nan)
    kernel(**call | {"o": want, "b_seq_len": ints(sound + [0] * empty)})
    kernel(**call | {"b_seq_len": ints(lengths + [0] * empty)})
    with pytest.raises(BadIndexError, match="b_seq_len"):
        check_indices(wait=True)
    assert want[spoiled].isnan().all() and want.isfinite().any()
    torch.testing.assert_close(call["o"][:12], want[:12], equal_nan=True)


@pytest.mark.parametrize("name", ["portable", "unsplit"])
def test_a_row_that_two_requests_claim_is_nan_although_one_of_them_is_in_its_place(name):
    call = case("kda_qwen38_qsa_sm121", "permuted_queries", lengths=(5, 9, 2))
    run = get_kernel("attention.kda_qwen38_qsa_sm121", "triton", name=name).bind(**call)
    clean, got = run(**call), run(**call | {"cu_seqlens_q": ints([2, 1, 1, 3])})
    with pytest.raises(BadIndexError, match="cu_seqlens_q"):
        check_indices(wait=True)
    assert got[:2].isnan().all()
    torch.testing.assert_close(got[2], clean[2])


def test_an_empty_cache_without_keys_reports_nothing():
    call = case("paged_attention", requests=[(0, 200)], head_dim=128, spare_rows=0)
    call["k_cache"], call["v_cache"] = call["k_cache"][:0], call["v_cache"][:0]
    assert not get_kernel("attention.paged_attention", "triton")(**call).any()
    check_indices(wait=True)
