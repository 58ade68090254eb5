"""However a batch is dealt to programs, every request gets its answer."""

import dataclasses
import random

import pytest
import torch

from kernelcat import get_kernel
from kernelcat.kernels.triton.attention.core.config import Tile, Variant
from kernelcat.kernels.triton.attention.plan import combine, cost, kernels, plan, setup
from kernelcat.kernels.triton.attention.slots.problem import SLOTS
from kernelcat.kernels.triton.runtime.hardware import Gpu
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.ops.slots.cases.parts import MLA
from kernelcat.verification.verify import verify
from tests.support import DEVICE, case

# Each request as (cached, new).
SCHEDULES = {
    "own_parts": [(3000, 1), (0, 1), (0, 0), (700, 1)],
    "drafts": [(3000, 4), (0, 3), (5000, 0), (130, 9)],
    "turns": [(9000, 70), (5100, 45), (0, 66), (2000, 0), (4000, 33)],
    "one_turn": [(7343, 40)],
    "prompts": [(0, 700), (300, 1500), (17, 129), (0, 64)],
    "decodes_and_a_prompt": [(2500, 1)] * 9 + [(100, 2900), (0, 0), (9000, 7)],
    "decodes_and_a_turn": [(6000, 1)] * 20 + [(9000, 100)] + [(7000, 2)] * 3,
}


def faults(op, requests, name=None, once=False, **parameters):
    """`once` is for tests that count launches. On a GPU `verify` would make further calls, and a handle may replay."""
    kernel = get_kernel(f"attention.{op}", "triton", name=name)
    if op == "decode_attention_fwd":
        parameters["lengths"] = [cached + new for cached, new in requests]
    else:
        parameters["requests"] = requests if op == "extend_attention_fwd" else [(c + n, n) for c, n in requests]
    cases = dataclasses.replace(cases_of(kernel.op), tests={"batch": parameters})
    spec = kernel.select(**cases.make("batch", DEVICE)[0])
    return verify(spec, cases, "batch", DEVICE, (lambda _, call: CATALOG.launcher(spec)(**call)) if once else None)


def plan_on_h100(dims, variant, monkeypatch):
    monkeypatch.setattr(setup, "gpu_of", lambda _: Gpu(90, 232448, 132))
    return plan.Plan(setup.Setup.of(torch.device(DEVICE), dims, SLOTS, variant), kernels.PORTABLE)


@pytest.fixture
def launches(monkeypatch):
    """The name of each kernel that is launched for a share of the requests, with the fewest tokens that it serves."""
    seen = []

    def launch(kernel, grid, device, *args, **options):
        seen.append((kernel.fn.__name__, dict(zip(kernel.arg_names, args, strict=False)).get("min_q_len", 1)))
        return plain(kernel, grid, device, *args, **options)

    plain = plan.launch
    for module in (plan, kernels):
        monkeypatch.setattr(module, "launch", launch)
    return seen


@pytest.mark.parametrize("op", ["extend_attention_fwd", "paged_attention"])
def test_short_and_long_requests_of_a_batch_go_to_their_own_kernels(op, monkeypatch, launches):
    """Hopper's kernel takes them all in one launch."""
    monkeypatch.setattr(cost, "_LONG_CALL", 0)
    requests = [(200, 1), (10, 40), (0, 0), (70, 8), (0, 9), (0, 33)]
    assert faults(op, requests, "portable", once=True, head_dim=32, heads=2, kv_heads=1) == []
    assert launches == [("attention_split_kv", 1), ("attention_fwd", 9)]


@pytest.mark.parametrize("shape", ["_wide", "_deep"])
@pytest.mark.parametrize(("parts", "length"), [(2, 300), (11, 900), (70, 4600)])
def test_either_shape_of_the_merge_takes_any_number_of_parts(shape, parts, length, monkeypatch):
    merged = []

    def run(merge, out, buffer, parts, *rest):
        merged.append(parts)
        with monkeypatch.context() as patch:
            for name in ("_wide", "_deep"):
                patch.setattr(merge, name, getattr(merge, shape))
            plain(merge, out, buffer, parts, *rest)

    plain = combine.Combine.run
    monkeypatch.setattr(combine.Combine, "run", run)
    monkeypatch.setattr(plan.Plan, "_count_splits", lambda *_: parts)
    requests = [(length, 2), (0, 0), (70, 1)]
    sizes = {"head_dim": 128, "heads": 5, "kv_heads": 1}
    assert faults("extend_attention_fwd", requests, once=True, **sizes, lse=True, sinks=True) == []
    assert merged == [parts]


@pytest.mark.parametrize(
    ("load", "splits"),
    [
        ((1, 192, 192, 8192, 8384), True),
        ((1, 512, 512, 8192, 8704), False),
        ((1, 560, 560, 8192, 8752), True),
        ((1, 192, 192, 200, 392), False),
        ((8, 4096, 512, 65536, 32768), True),
        ((32, 16384, 512, 0, 1024), False),
    ],
)
def test_the_combining_kernel_is_left_out_only_where_no_split_could_pay(load, splits):
    assert cost.Workload(*load).may_split(4, 8, Tile(128, 128, 4, 1), 132) is splits


@pytest.mark.parametrize(("batch", "length", "parts"), [(3, 1500, 75), (15, 720, 120), (64, 4096, 256)])
def test_small_decodes_are_cut_no_finer_than_the_merge_repays(batch, length, parts, monkeypatch):
    qwen = plan_on_h100(setup.Dims(16, 1, 128, 128, 2, 2), Variant(one_token=True), monkeypatch)
    assert qwen._count_splits(264, Tile(16, 64, 4, 2), 16, batch, batch * length) == parts


@pytest.mark.long
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "parameters"),
    [
        ("extend_attention_fwd", {"head_dim": 128, "lse": True, "sinks": True}),
        ("extend_attention_fwd", {"heads": 7, "kv_heads": 1, "sliding_window_size": 1000}),
        ("paged_attention", {"head_dim": 128, "return_lse": True, "uses": ("sinks",), "spare_rows": 3}),
        ("paged_attention", {"heads": 7, "kv_heads": 1, "window_left": 1000, "kv_layout": "HND"}),
        ("paged_attention", {"head_dim": 192, "v_dim": 128, "page": 48, "chunk_size": 1100}),
        ("paged_attention", {"page": 5, "window_left": 100}),
        ("paged_attention", {"page": 256, "head_dim": 256, "causal": False, "kv_layout": "HND"}),
        ("paged_attention", {"head_dim": 256, "cyclic": True, "window_left": 3000}),
        ("paged_attention", {"head_dim": 256, "logit_cap": 2.0}),
        ("paged_attention", {**MLA, "return_lse": True}),
        ("attention", {"head_dim": 128, "form": "padded", "layout": "HND", "return_lse": True}),
        ("attention", {"window_left": 200, "spare_rows": 3}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_every_schedule(op, parameters):
    found = {name: faults(op, requests, **parameters) for name, requests in SCHEDULES.items()}
    assert not any(found.values()), found


@pytest.mark.long
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "parameters"),
    [
        ("decode_attention_fwd", {}),
        ("decode_attention_fwd", MLA),
        ("extend_attention_fwd", {}),
        ("paged_attention", {}),
        ("paged_attention", {"head_dim": 128, "kv_dtype": torch.int8, "window_left": 5000}),
    ],
)
def test_random_batches_at_serving_size(op, parameters):
    """Large enough for every SM to get work."""
    source = random.Random(0)
    for batch in (1, 3, 17, 70, 300):
        for most in (1,) if op == "decode_attention_fwd" else (5, 80, 2500 / batch**0.5):
            lengths = [round(source.random() ** 3 * 30000 / batch**0.5) for _ in range(batch)]
            requests = [(length, round(source.random() ** 3 * most) + (batch < 5)) for length in lengths]
            assert faults(op, requests, **parameters) == [], (batch, most)


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "heads"), [("extend_attention_fwd", 32), ("paged_attention", 24)])
def test_requests_too_long_for_the_l2_cache(op, heads):
    requests = [(0, 4300), (7000, 1500), (0, 130), (100, 6100)]
    assert faults(op, requests, head_dim=128, heads=heads, kv_heads=heads) == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", [None, "portable"], ids=["selected", "portable"])
@pytest.mark.parametrize("decodes", [[(9000, 1)] * 100, [(900, 1)] * 2], ids=["decodes_last", "prompt_last"])
def test_a_mixed_batch_keeps_its_place_in_the_stream(name, decodes, monkeypatch):
    """It has several kernels. Each must see what came before, and what follows must see them all."""
    monkeypatch.setattr(cost, "_LONG_CALL", 0)
    kernel = get_kernel("attention.paged_attention", "triton", name=name)
    call = case("paged_attention", requests=[*decodes, (700, 700)], head_dim=128, uses=())
    queries, wanted = [call["q"].clone(), -call["q"]], []
    for q in queries:
        wanted.append(kernel(**call | {"q": q}))
        torch.cuda.synchronize()
    assert not torch.equal(*wanted)
    out, got = torch.empty_like(wanted[0]), []

    def steps():
        for q in queries * 20:
            torch.mul(q, 1, out=call["q"])
            got.append(kernel(**call | {"out": out}) * 1)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        steps()
    graph.replay()
    steps()
    assert all(map(torch.equal, got, wanted * 40))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :1].expand_as(x),
        lambda x: x[:1].expand_as(x),
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: torch.cat([x.flatten(1), x[:, 0, 0, :8]], 1)[:, :-8].view(x.shape),
    ],
    ids=["one_key", "one_request", "tokens_first", "rows_out_of_line"],
)
def test_keys_in_layouts_that_are_not_plain_rows(view):
    attention, (q, k, v) = get_kernel("attention.attention"), torch.randn(3, 2, 300, 2, 128, device=DEVICE).bfloat16()
    assert torch.equal(attention(q, view(k), view(v)), attention(q, view(k).contiguous(), view(v).contiguous()))
