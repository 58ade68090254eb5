"""The attention variants in a server: huge pools and batches, CUDA graphs, streams, and no compiling under way."""

import pytest
import torch

from kernelcat import get_kernel
from kernelcat.verification.compare import TOLERANCES, difference
from tests.attention.calls import BF16, assert_levels, nan, rows
from tests.far_memory import far_apart
from tests.support import DEVICE, capture, case, each_spec, in_a_new_process, ints

VERIFY, MTP, ROPE = "verify_splitkv_fwd", "unified_attention_3d_mtp_func", "decode_attention_fwd_grouped_rope"
SUFFIX, QSA = "merge_suffix_attention_in_place", "kda_qwen38_qsa_sm121"
OUTPUTS = {VERIFY: "o_extend", MTP: "out", ROPE: "o", SUFFIX: "prefix"}


def far(tensor):
    """Two rows of NaN, then `tensor[0]` beyond 2^31 elements."""
    blank = torch.full_like(tensor[:1], torch.nan)
    return far_apart(torch.cat([blank, blank, tensor[:1]]))


@each_spec(MTP)
def test_page_offsets_are_64_bit(kernel):
    pool = far(rows([3] * 16, 2, dtype=torch.float8_e4m3fn)[None])
    call = case(MTP, requests=[(5, 1)], descales=(1.0, 1.0)) | {"k": pool, "v": pool, "block_table": ints([[2]])}
    assert_levels(kernel(**call), [3])


@each_spec(ROPE)
def test_the_newest_keys_offset_is_64_bit(kernel):
    pool = far(rows([3], dim=96))
    call = case(ROPE, lengths=[1]) | {"k_buffer": pool, "v_buffer": pool[..., :64], "kv_indices": ints([2])}
    call["cos_sin_cache"][:, :16], call["cos_sin_cache"][:, 16:] = 1, 0
    kernel(**call)
    assert_levels(call["o"], [3])
    assert_levels(call["k_pe_tokens"], [3])


@each_spec(SUFFIX)
def test_suffix_offsets_are_64_bit(kernel):
    pool = far(rows([3], 2))
    call = case(SUFFIX, lengths=[1], prefix_lses=[-torch.inf])
    assert_levels(kernel(**call | {"k_cache": pool, "v_cache": pool, "suffix_page_table": ints([[2]])}), [3])


def batch_of(op, lengths):
    """A call whose requests have these numbers of keys. Tables are as wide as they need to be."""
    if op == MTP:
        return case(op, requests=[(length, min(length, 4)) for length in lengths])
    return case(op, lengths=lengths, **({"width": max(lengths)} if op == SUFFIX else {}))


def result(op, call, backend):
    returned = get_kernel(f"attention.{op}", backend)(**call)
    return call[OUTPUTS[op]] if op in OUTPUTS else returned


def assert_close(got, want):
    assert difference(got, want, TOLERANCES[BF16]) is None


def only_the_first_call_compiles(op):
    from triton import knobs

    result(op, batch_of(op, [40, 5]), "triton")
    compiled = []
    knobs.runtime.jit_post_compile_hook = lambda **event: compiled.append(event["repr"])
    for lengths in ([1], [16] * 3, [17] * 16, [256], [1000, 1, 3], [4001] + [9] * 150):
        assert_close(result(op, batch_of(op, lengths), "triton"), result(op, batch_of(op, lengths), "reference"))
    assert compiled == [], compiled


@pytest.mark.long
@pytest.mark.gpu
@pytest.mark.parametrize("op", [VERIFY, MTP, ROPE, SUFFIX, QSA])
def test_batches_and_table_widths_compile_nothing(op):
    in_a_new_process(only_the_first_call_compiles, op)


@pytest.mark.gpu
def test_more_queries_than_a_grid_axis():
    levels = torch.arange(65536) % 251
    values, indices = rows(levels, 2), ints(range(len(levels)))
    empty_prefix = nan(len(levels), 4, 64), torch.full((4, len(levels)), -torch.inf, device=DEVICE)
    suffix = get_kernel(f"attention.{SUFFIX}", "triton")
    out = suffix(rows(levels * 0, 4), values, values, indices[:, None], indices * 0 + 1, *empty_prefix, 1.0)
    assert_levels(out, levels)


@pytest.mark.gpu
@pytest.mark.parametrize("op", [VERIFY, MTP, ROPE, SUFFIX, QSA])
def test_a_much_repeated_call_follows_new_tensors(op):
    for _ in range(20):
        result(op, batch_of(op, [300, 5]), "triton")
    got, want = (result(op, negated(batch_of(op, [300, 5])), backend) for backend in ("triton", "reference"))
    assert_close(got, want)


def negated(call):
    return call | {name: -call[name] for name in ("q", "q_extend") if name in call}


@pytest.mark.gpu
def test_a_much_repeated_call_follows_a_scale_on_the_host():
    call = case(VERIFY) | {"k_scale": torch.ones(()), "v_scale": torch.ones(())}
    for _ in range(20):
        result(VERIFY, call, "triton")
    call["v_scale"].fill_(3.0)
    assert_close(result(VERIFY, call, "triton").clone(), result(VERIFY, call, "reference"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "name", "changes"),
    [
        (VERIFY, "device_scales", {"kv_indptr": [0, 0, 320], "k_scale": [0.3], "v_scale": [-2.0]}),
        (MTP, "kv_scales", {"seqused_k": [90, 4, 3, 17], "k_descale": [0.3], "v_descale": [-2.0]}),
        (ROPE, "rope", {"kv_indptr": [0, 1, 2, 500, 595], "positions": [3, 0, 1, 2]}),
    ],
)
def test_a_graph_follows_new_lengths_and_scales_after_a_larger_batch_has_run(op, name, changes):
    call = case(op, name)
    graph, out = capture(lambda: result(op, call, "triton"))
    result(op, batch_of(op, [900] * 40), "triton")
    for argument, values in changes.items():
        call[argument].copy_(torch.tensor(values))
    graph.replay()
    assert_close(out.clone(), result(op, call, "reference"))


@pytest.mark.gpu
@pytest.mark.parametrize("op", [VERIFY, QSA])
def test_streams_do_not_share_scratch(op):
    calls = [batch_of(op, lengths) for lengths in ([2000, 900], [700, 2050])]
    wanted = [result(op, call, "triton").clone() for call in calls]
    streams, results = [torch.cuda.Stream() for _ in calls], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # holds both queues back, so that their kernels then run side by side
    for _ in range(20):
        for stream, call in zip(streams, calls, strict=True):
            with torch.cuda.stream(stream):
                results.append(result(op, call, "triton").clone())
    torch.cuda.synchronize()
    assert all(torch.equal(got, wanted[i % 2]) for i, got in enumerate(results))
