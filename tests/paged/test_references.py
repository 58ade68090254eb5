"""The references against formulas written out independently, in float64."""

import itertools
import math

import pytest
import torch

from kernelcat import get_kernel
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.paged.formula import t5_buckets
from tests.attention.calls import offsets
from tests.paged.calls import paged_call
from tests.support import DEVICE, case, ints

PAGED, PLAIN = (get_kernel(f"attention.{op}", "reference") for op in ("paged_attention", "attention"))
HEADS, DIM = 4, 8


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def qkv(queries, keys):
    return normal(queries, HEADS, DIM), *normal(2, keys, 2, DIM)


def dense(q, k, v, visible=lambda h, p, j: j <= p, score=lambda s, h, p, j: s, sinks=None):
    """One score at a time. `s` is the scaled dot product."""
    out, lse = torch.zeros(len(q), HEADS, DIM, dtype=torch.float64), torch.zeros(len(q), HEADS, dtype=torch.float64)
    q, k, v = q.cpu(), k.cpu(), v.cpu()
    for i, h in itertools.product(range(len(q)), range(HEADS)):
        p, dots = len(k) - len(q) + i, (k[:, h // 2] @ q[i, h] / math.sqrt(DIM)).tolist()
        weights = [math.exp(score(s, h, p, j)) if visible(h, p, j) else 0.0 for j, s in enumerate(dots)]
        total = sum(weights) + (0 if sinks is None else math.exp(sinks[h]))
        out[i, h] = v.new_tensor(weights) @ v[:, h // 2] / (total or 1)
        lse[i, h] = math.log(total) if total else -math.inf
    return out.to(DEVICE), lse.to(DEVICE)


SLOPES, SINKS, TABLE = normal(HEADS), normal(2, HEADS)[0], normal(1, HEADS, 9, 30)
FORMULAS = {
    "plain": ({}, {}),
    "streaming": ({"window_left": 5, "sink_tokens": 2}, {"visible": lambda h, p, j: j <= p and (j >= p - 5 or j < 2)}),
    "open_window": ({"window_left": 5, "causal": False}, {"visible": lambda h, p, j: j >= p - 5}),
    "chunk": ({"chunk_size": 4, "causal": False}, {"visible": lambda h, p, j: j // 4 == p // 4}),
    "block_sparse": (
        {"block_sparse": (3, 2, 4, 1)},
        {"visible": lambda h, p, j: j <= p and (p // 3 - j // 3 < 2 or (j // 3 + h + 1) % 4 == 0)},
    ),
    "custom_mask": ({"custom_mask": TABLE > 0}, {"visible": lambda h, p, j: j <= p and TABLE[0, h, p - 21, j] > 0}),
    "order_of_steps": (
        {"sm_scale": 2 / math.sqrt(DIM), "logn_length": 25, "logit_cap": 1.5, "alibi_slopes": SLOPES, "sinks": SINKS},
        {
            "score": lambda s, h, p, j: (
                1.5 * math.tanh(2 * s * (math.log(p + 1, 25) if p >= 25 else 1) / 1.5) + SLOPES[h] * (j - p)
            ),
            "sinks": SINKS,
        },
    ),
    "relative_table": (
        {"relative_bias": TABLE, "logit_cap": 1.0},
        {"score": lambda s, h, p, j: math.tanh(s) + TABLE[0, h, p - 21, j]},
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_both_ops_follow_the_formula_a_few_queries_at_a_time(name, monkeypatch):
    monkeypatch.setattr("kernelcat.ops.slots.formula.BLOCK", 250)
    (options, formula), (q, k, v) = FORMULAS[name], qkv(9, 30)
    want = dense(q, k, v, **formula)
    torch.testing.assert_close(PLAIN(q, k, v, return_lse=True, **options), want)
    torch.testing.assert_close(PAGED(**paged_call(q, k, v, [(30, 9)], 5), return_lse=True, **options), want)


@pytest.mark.parametrize("name", ["plain", "open_window", "chunk"])
def test_more_queries_than_keys(name):
    (options, formula), (q, k, v) = FORMULAS[name], qkv(9, 6)
    got = PAGED(**paged_call(q, k, v, [(6, 9)]), return_lse=True, **options)
    torch.testing.assert_close(got, dense(q, k, v, **formula))


@pytest.mark.parametrize("causal", [True, False])
def test_buckets_are_those_of_transformers(causal):
    theirs = pytest.importorskip("transformers.models.t5.modeling_t5").T5Attention._relative_position_bucket
    ahead = torch.arange(-2100, 2100)
    for buckets, distance in ((32, 128), (32, 256), (64, 256), (16, 64), (128, 2048), (9, 20)):
        assert torch.equal(
            t5_buckets(ahead, buckets, distance, not causal), theirs(ahead, not causal, buckets, distance)
        )
    (q, k, v), weights = qkv(9, 30), normal(HEADS, 8)
    table = weights[:, theirs(torch.arange(30) - torch.arange(21, 30)[:, None], not causal, 8, 16)]
    got = PLAIN(q, k, v, causal=causal, relative_bias=weights, relative_max_distance=16)
    torch.testing.assert_close(got, PLAIN(q, k, v, causal=causal, relative_bias=table[None]))


def rope_table(rows, width):
    angles = torch.arange(rows, dtype=torch.float64)[:, None] * 0.5 ** torch.arange(width // 2)
    return torch.cat([angles.cos(), angles.sin()], 1).to(DEVICE)


@pytest.mark.parametrize("cached", [1, 20])
@pytest.mark.parametrize(
    "options",
    [
        {"window_left": 2, "sink_tokens": 3, "shift_cos_sin": rope_table(60, DIM)},
        {"chunk_size": 3, "alibi_slopes": SLOPES, "logn_length": 4},
        {"block_sparse": (2, 1, 3, 1), "relative_bias": normal(HEADS, 8), "relative_max_distance": 16},
    ],
    ids=lambda options: next(iter(options)),
)
def test_each_token_of_a_tree_attends_as_its_own_path_would(cached, options):
    paths = [[0]]
    for token in range(1, 36):
        paths.append([*paths[(token - 1) // 2], token])
    bits = [sum(1 << token for token in path) for path in paths]
    words = torch.tensor([[word & 0xFFFFFFFF, word >> 32] for word in bits], device=DEVICE).int()
    q, k, v = qkv(36, cached + 36)
    got = PLAIN(q, k, v, position_offsets=ints(len(path) - 1 for path in paths), tree_mask=words, **options)
    for token in (0, 2, 5, 13, 31, 35):
        line = [*range(cached), *(cached + t for t in paths[token])]
        torch.testing.assert_close(got[token], PLAIN(q[token, None], k[line], v[line], **options)[0])


def test_a_tree_mask_does_not_restrict_tokens_beyond_its_words():
    q, k, v = qkv(40, 45)
    want, _ = dense(q, k, v, lambda h, p, j: j <= p and not 5 <= j < 5 + 32)
    torch.testing.assert_close(PLAIN(q, k, v, tree_mask=ints([[0]] * 40)), want)


def turned(x, positions, neox):
    """The first 6 features as three complex numbers."""
    a, b = ([0, 1, 2], [3, 4, 5]) if neox else ([0, 2, 4], [1, 3, 5])
    angles = x.new_tensor(positions)[:, None, None] * x.new_tensor([1, 0.5, 0.25])
    z, x = torch.complex(x[..., a], x[..., b]) * torch.exp(1j * angles), x.clone()
    x[..., a], x[..., b] = z.real, z.imag
    return x


@pytest.mark.parametrize(("step", "neox"), [(1, True), (4, False)])
def test_a_cyclic_cache_of_the_least_capacity_with_the_shift_is_streaming_llm(step, neox):
    """In the paper the cache holds the sinks and the latest tokens, which are rotated by their place in it."""
    sinks, window, capacity = 2, 5, 2 + 5 + step
    q, k, v = qkv(24, 24)
    ring = torch.full((2, 3, 4, 2, DIM), torch.nan, dtype=torch.float64, device=DEVICE)
    options = {"window_left": window, "sink_tokens": sinks, "cache_capacity": capacity, "shift_is_neox": neox}
    for start in range(0, 24, step):
        for x in range(start, start + step):
            slot = x if x < sinks else sinks + (x - sinks) % (capacity - sinks)
            ring[:, 2 - slot // 4, slot % 4] = torch.stack([k[x], v[x]])
        tables = ints([[2, 1, 0]]), offsets([step]), ints([start + step]), step
        got = PAGED(q[start : start + step], *ring, *tables, shift_cos_sin=rope_table(capacity, 6), **options)
        for p in range(start, start + step):
            kept = [j for j in range(p + 1) if j < sinks or j >= p - window]
            want, _ = dense(turned(q[p, None], [len(kept) - 1], neox), turned(k[kept], range(len(kept)), neox), v[kept])
            torch.testing.assert_close(got[p - start], want[0])


@pytest.mark.parametrize("op", ["paged_attention", "attention"])
def test_shift_is_neox_does_nothing_without_a_table(op):
    kernel, call = get_kernel(f"attention.{op}"), case(op, "window")
    assert kernel.select(**call, shift_is_neox=False) is kernel.select(**call)
    assert torch.equal(kernel(**call, shift_is_neox=False), kernel(**call))


def test_a_beam_reads_each_key_from_the_beam_that_wrote_it():
    q, k, v = qkv(3, 3 * 7)
    sources = [[0, 0, 0, 0, 1, 2, 0], [0, 0, 0, 0, 1, 1, 1], [0, 0, 0, 0, 2, 0, 2]]
    got = PAGED(**paged_call(q, k, v, [(7, 1)] * 3, 5), cache_indirection=ints(sources))
    for beam, rows in enumerate(sources):
        line = [7 * row + j for j, row in enumerate(rows)]
        torch.testing.assert_close(got[beam], dense(q[beam, None], k[line], v[line])[0][0])


def test_each_scale_multiplies_its_own_head():
    (q, k, v), (q_scale, k_scale, v_scale) = qkv(9, 30), normal(8).exp().split([4, 2, 2])
    k, v = (3 * k).to(torch.int8), (30 * v).to(torch.int8)
    got = PLAIN(q, k, v, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, out_scale=4.0)
    torch.testing.assert_close(got, dense(q * q_scale[:, None], k * k_scale[:, None], v * v_scale[:, None])[0] / 4)


def test_a_padded_request_is_its_live_tokens_alone_with_their_part_of_the_tables():
    uses = ("relative_table", "custom_mask", "position_offsets", "tree_mask", "alibi")
    call = case("attention", "padded", layout="HND", dtype=torch.float64, uses=uses)
    out, lse = PLAIN(**call)
    for b, (queries, keys) in enumerate(zip(call["q_ranges"].tolist(), call["kv_ranges"].tolist(), strict=True)):
        i, j = slice(*queries), slice(*keys)
        alone = {
            "q": call["q"][b, :, i].transpose(0, 1),
            **{name: call[name][b, :, j].transpose(0, 1) for name in ("k", "v")},
            **{name: call[name][b, None, :, i, j] for name in ("relative_bias", "custom_mask")},
            **{name: call[name][b, i] for name in ("position_offsets", "tree_mask")},
        }
        want = PLAIN(**alone, alibi_slopes=call["alibi_slopes"], return_lse=True)
        torch.testing.assert_close((out[b, :, i].transpose(0, 1), lse[b, :, i].T), want)
        out[b, :, i], lse[b, :, i] = 0, -math.inf
    assert not out.any()
    assert lse.isneginf().all()


@pytest.mark.parametrize("options", [{}, {"causal": False}, {"window_left": 9, "sink_tokens": 3, "chunk_size": 32}])
def test_the_flop_count_is_that_of_the_visible_pairs(options):
    call = case("paged_attention", "lse", requests=((70, 50), (3, 5), (9, 0)), **options)
    _, lse = PAGED(**call | {"q": torch.zeros_like(call["q"])})
    assert cases_of(PAGED.op).cost(PAGED.op.bind((), call)).flops == 2 * (64 + 64) * int(lse.exp().round().sum())
