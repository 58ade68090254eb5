"""What a server relies on in the Triton kernels: no stalls to compile, no work on hidden keys, graphs, and size."""

import dataclasses

import pytest
import torch

from kernelcat import get_kernel
from kernelcat.kernels.triton import INTERPRETED
from kernelcat.kernels.triton.attention.core import mainloop
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.verification.verify import differences, expected_results, results_of, verify
from tests.attention.calls import BF16, offsets
from tests.far_memory import far_apart
from tests.paged.calls import paged_call
from tests.support import DEVICE, capture, case, ints, python, spec_of

OPS = {name: CATALOG.op(f"attention.{name}") for name in ("paged_attention", "attention")}
PAIRS = [(name, n) for name, op in OPS.items() for n in cases_of(op).tests if n.startswith("pairs_")]
each_schedule = pytest.mark.parametrize("schedule", ["portable", "unsplit"])


def paged(schedule):
    return get_kernel("attention.paged_attention", "triton", name=schedule)


def assert_matches_reference(call, returned):
    op = OPS["paged_attention"]
    got = results_of(op, cases_of(op), call, returned)
    assert differences(op, cases_of(op), call, got, expected_results(op, cases_of(op), call)) == []


def faults(name, case_name, schedule="portable", **changes):
    """`verify` for a case with other parameters."""
    cases = cases_of(OPS[name])
    spec = spec_of(name, schedule)
    return verify(spec, dataclasses.replace(cases, tests={"it": cases.tests[case_name] | changes}), "it", DEVICE)


@pytest.mark.long
@pytest.mark.parametrize(
    "checks",
    [
        ("odd_widths_are_loaded_16_bytes_at_a_time", "unpacked_operands_are_no_wider_than_their_products"),
        ("lengths_compile_nothing", "unpacked_operands_compile_for_sm100", "fp8_queries_meet_fp8_instructions"),
        ("lengths_compile_nothing_on_hopper",),
    ],
    ids=["before_sm89", "from_sm89", "hopper"],
)
def test_compiled_for_an_absent_card(checks):
    """Triton 3.6 chooses its instructions for e5m2 once in a process, so older cards need a process of their own."""
    done = python("-m", "tests.paged.compilation", *checks, TRITON_STORE_BINARY_ONLY="0")
    assert done.returncode == 0, done.stderr[-2000:]


@each_schedule
@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({"window_left": 40, "sink_tokens": 4}, lambda j: (j < 4) | (j >= 1996 - 40)),
        ({"chunk_size": 100}, lambda j: j >= 1900),
        # The two heads have the columns 15 and 12, and the queries' local blocks are 248 and 249.
        ({"block_sparse": (8, 2, 16, 3)}, lambda j: (j // 8 % 16 == 15) | (j // 8 % 16 == 12) | (j >= 248 * 8)),
    ],
    ids=["sink_tokens", "chunk", "block_sparse"],
)
def test_hidden_keys_are_neither_read_nor_visited(schedule, options, seen, monkeypatch):
    q, k, v = (
        torch.randn(rows, heads, 16, dtype=BF16, device=DEVICE) for rows, heads in ((4, 2), (2000, 1), (2000, 1))
    )
    clean = paged_call(q, k, v, [(2000, 4)]) | options
    hidden = ~seen(torch.arange(2000, device=DEVICE))[:, None, None]
    spoilt = paged_call(q, k.masked_fill(hidden, torch.nan), v.masked_fill(hidden, torch.nan), [(2000, 4)]) | options
    visited, accumulate = [], mainloop.accumulate
    if INTERPRETED:
        monkeypatch.setattr(
            mainloop, "accumulate", lambda *args: visited.append(int(args[1].shape[1])) or accumulate(*args)
        )
    assert_matches_reference(clean, paged(schedule)(**spoilt))
    assert not INTERPRETED or 0 < sum(visited) <= 2000 // 3


@each_schedule
def test_a_prompt_beside_drafts_keeps_its_own_positions(schedule):
    """Offsets that count up change nothing, although the kernel has to search them for the keys in reach."""
    options = {"window_left": 30, "sink_tokens": 2, "uses": ("shift",), "heads": 1, "kv_heads": 1, "head_dim": 16}
    call = case("paged_attention", requests=[(150, 150)], spare_rows=0, **options)
    assert_matches_reference(call, paged(schedule)(**call, position_offsets=ints(range(150))))


@pytest.mark.parametrize(
    "changes",
    [
        {"block_sparse": (8, 0, 3, 1)},
        {"block_sparse": (5, 2, 4, 2), "causal": False},
        {"head_dim": 96, "kv_dtype": torch.uint8, "uses": ("shift", "nvfp4_output")},
        {"head_dim": 80, "dtype": torch.float8_e4m3fn, "uses": ()},
    ],
    ids=["no_local_blocks", "blocks_ahead", "nvfp4_with_a_tail", "fp8_with_a_short_tail"],
)
def test_corners_of_the_kernel(changes):
    assert faults("paged_attention", "ragged", "unsplit", requests=[(150, 140)], heads=2, **changes) == []


def test_the_largest_quantised_keys_can_be_turned():
    """An eighth of a turn takes (x, x) to (0, 1.41 x), which for e5m2's largest is beyond fp16."""
    q, k = (torch.full((rows, 1, 16), x, device=DEVICE) for rows, x in ((1, 1e-6), (2, 57344.0)))
    k[0] = 0
    call = paged_call(q.to(BF16), k.to(torch.float8_e5m2), k.to(torch.float8_e5m2), [(2, 1)])
    call["shift_cos_sin"] = torch.full((2, 16), 0.5**0.5, device=DEVICE)
    assert_matches_reference(call, paged("unsplit")(**call))


DECODES = [(3000, 1), (70, 0), (1, 1), (0, 1), (777, 1)] * 3
CHUNKS = [(3000, 14), (100, 0), (9, 9), (1500, 1)]
MIXED = [(3000, 7), (100, 0), (9, 9), (700, 300), (1500, 1)]


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize(("name", "case_name"), PAIRS)
def test_options_combine_at_serving_size(name, case_name):
    """Large enough for many tiles and for splits. Every other case reaches far enough back to need them.

    The first two calls use the kernels of the case itself. The last one takes the tile for few rows.
    """
    given = cases_of(OPS[name]).tests[case_name]
    wider = {option: 41 * given[option] for option in ("window_left", "chunk_size") if option in given}
    wider = wider if int(case_name[-2:]) % 2 else {}
    drafts = {"tree_mask", "position_offsets"} & set(given["uses"])
    assert faults(name, case_name, "portable", requests=CHUNKS) == []
    assert faults(name, case_name, "unsplit", requests=MIXED, **wider) == []
    assert faults(name, case_name, "portable", requests=MIXED if drafts else DECODES, **wider) == []


@pytest.mark.gpu
def test_decodes_may_be_given_a_tree():
    assert faults("paged_attention", "ragged", requests=DECODES, uses=("tree_mask", "position_offsets")) == []


FORMATS = {
    "bf16": {},
    "fp32": {"dtype": torch.float32},
    "int8": {"kv_dtype": torch.int8},
    "e5m2": {"kv_dtype": torch.float8_e5m2, "dtype": torch.float16},
    "nvfp4": {"kv_dtype": torch.uint8},
    "nvfp4_fp32": {"kv_dtype": torch.uint8, "dtype": torch.float32, "uses": ("shift",)},
    "fp8_queries": {"dtype": torch.float8_e4m3fn},
    "shifted_e4m3": {"kv_dtype": torch.float8_e4m3fn, "uses": ("shift",), "shift_is_neox": False},
}
WIDTHS = [(80, 80), (16, 16), (96, 32), (192, 128), (256, 256), (576, 512)]
STEPS = {"decode": ("portable", 1), "drafts": ("portable", 9), "prefill": ("unsplit", 150)}


@pytest.mark.gpu
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("form", "widths"), [(form, w) for w in WIDTHS for form in FORMATS if w[0] < 576 or "fp32" not in form], ids=str
)
def test_each_format_at_each_width(form, widths, step):
    """The compiler's faults depend on these and on the tile, and the interpreter shows none of them."""
    schedule, new = STEPS[step]
    shape = {"heads": 8, "head_dim": widths[0], "v_dim": widths[1], "shared": widths[0] == 576}
    assert faults("paged_attention", "ragged", schedule, requests=[(700, new), (33, 1)], **shape, **FORMATS[form]) == []


@pytest.mark.gpu
@each_schedule
@pytest.mark.parametrize("most", [1, 4, 600])
def test_a_graph_follows_its_requests_under_many_options(schedule, most):
    options = {"window_left": 700, "sink_tokens": 4, "block_sparse": (16, 8, 4, 1), "return_lse": True}
    call = case("paged_attention", requests=[(4000, most)] * 3, whole=True, spare_rows=0, uses=("alibi",), **options)
    kernel = paged(schedule)
    graph, returned = capture(kernel, **call)
    for lengths, new in (([4000, 0, 5], [most, 1, 0]), ([0, 0, 0], [0, 0, 0]), ([70, 900, 3000], [1, 1, most])):
        call["seq_lens"].copy_(ints(lengths))
        call["cu_seqlens_q"].copy_(offsets(new))
        graph.replay()
        assert_matches_reference(call, returned)


@pytest.mark.gpu
def test_a_replayed_call_reads_and_writes_its_own_tensors():
    call = case("paged_attention", "decode", uses=("head_scales", "custom_mask"), return_lse=True)
    kernel, kept = paged("portable"), []
    for _ in range(20):
        call = call | {"q": torch.randn_like(call["q"]), "k_scale": call["k_scale"] * 1.01}
        kept.append((call, kernel(**call)))
    for call, returned in kept[-4:]:
        assert_matches_reference(call, returned)


def test_a_scales_heads_may_lie_over_32_bits_apart():
    call, kernel = case("paged_attention", "request_scales", heads=4, kv_heads=4), paged("unsplit")
    far = far_apart(call["k_scale"], 1)
    torch.testing.assert_close(kernel(**call | {"k_scale": far}), kernel(**call))
