"""The delta rule against answers worked out by hand, and its three ops against one another."""

import math

import pytest
import torch

from kernelcat import get_kernel, list_kernels
from kernelcat.verification.compare import relative_error
from tests.support import DEVICE, case, each_spec, pinned

each_chunked = pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        pytest.param(pinned(spec), torch.float32 if spec.name == "stepped" else torch.float16, id=spec.label)
        for spec in list_kernels("attention.chunk_gated_delta_rule")
    ],
)


def tokens(rows, dtype=torch.float32):
    """One sequence of one head."""
    return torch.tensor(rows, dtype=dtype, device=DEVICE)[None, :, None]


def assert_values(got, want):
    torch.testing.assert_close(got.cpu().float().flatten(), torch.tensor(want).float().flatten(), rtol=2e-3, atol=1e-5)


def two_tokens(dtype=torch.float32):
    """From S = [4, 8]: halved to [2, 4], u = (6 - 2) / 2, S = [4, 4]; then u = 12 - 8, S = [8, 8]."""
    return {
        "q": tokens([[1, 2], [1, -3]], dtype),
        "k": tokens([[1, 0], [1, 1]], dtype),
        "v": tokens([[6], [12]], dtype),
        "g": tokens([math.log(0.5), 0]),
        "beta": tokens([0.5, 1]),
        "scale": 0.5,
        "initial_state": tokens([[[4, 8]]]).view(1, 1, 1, 2),
    }


@each_chunked
def test_chunked_decays_then_corrects_then_reads(kernel, dtype):
    call = two_tokens(dtype)
    o, nothing, h = kernel(**call)
    assert nothing is None
    assert_values(o, [6, -8])
    assert_values(h, [4, 8])
    assert_values(call["initial_state"], [8, 8])


@each_spec("fused_recurrent_gated_delta_rule")
def test_recurrent_decays_then_corrects_then_reads(kernel):
    o, final = kernel(**two_tokens(), output_final_state=True)
    assert_values(o, [6, -8])
    assert_values(final, [8, 8])


@each_spec("fused_recurrent_gated_delta_rule")
def test_value_heads_share_normalised_keys_in_consecutive_groups_and_beta_defaults_to_one(kernel):
    q = torch.tensor([[[[0.0, 7], [2, 0]]]], device=DEVICE)
    k = torch.tensor([[[[3.0, 4], [3, 4]]]], device=DEVICE)
    v = torch.ones(1, 1, 4, 1, device=DEVICE)
    o, _ = kernel(q, k, v, torch.zeros(1, 1, 4, device=DEVICE), use_qk_l2norm_in_kernel=True)
    assert_values(o * math.sqrt(2), [0.8, 0.8, 0.6, 0.6])


@each_spec("fused_recurrent_kda_fwd")
def test_kda_decays_the_columns_of_every_head_in_a_group_and_returns_the_whole_pool(kernel):
    pool, q = torch.full((2, 2, 2, 2), 8.0, device=DEVICE), tokens([[1, 10]])
    v, beta = torch.zeros(1, 1, 2, 2, device=DEVICE), torch.zeros(1, 1, 2, device=DEVICE)
    o, final = kernel(q, q, v, tokens([[math.log(0.5), math.log(0.25)]]), beta, 1, pool)
    assert final is pool
    assert_values(pool, [[4, 2] * 4, [8, 8] * 4])
    assert_values(o, [24] * 4)


@each_chunked
@pytest.mark.parametrize("length", [1 / 16, 4096])
def test_a_repeated_key_recalls_its_latest_value(kernel, dtype, length):
    """The chunk's triangle is all ones, whose powers reach 1e17."""
    k, v = tokens([[length, 0]] * 66, dtype), tokens([[t] for t in range(66)], dtype)
    o, _, h = kernel(k, k, v, tokens([0] * 66), tokens([1] * 66), 1.0, use_qk_l2norm_in_kernel=True)
    torch.testing.assert_close(o, v, rtol=2e-3, atol=2e-3)
    assert_values(h, [0, 0, 63, 0])


@each_chunked
@pytest.mark.parametrize("query,scale", [(2.0**-12, 2.0**-10), (1.0, 2.0**-22)])
def test_short_queries_and_small_scales_read_large_values(kernel, dtype, query, scale):
    q, k, v = tokens([[query, 0]], dtype), tokens([[0.75, 0]], dtype), tokens([[2.0**15]], dtype)
    o, _, _ = kernel(q, k, v, tokens([0]), tokens([0.75]), scale)
    assert_values(o * 2**7, [0.75 * 0.75])


@each_chunked
def test_a_zero_key_stores_nothing_however_large_its_value(kernel, dtype):
    call = two_tokens(dtype) | {"k": tokens([[0, 0]] * 2, dtype), "v": tokens([[1000]] * 2, dtype)}
    kernel(**call, use_qk_l2norm_in_kernel=True)
    assert_values(call["initial_state"], [2, 4])


@each_chunked
def test_a_gate_of_minus_infinity_forgets_everything(kernel, dtype):
    """S = [3, 0], then u = 12 - 3 and S = [12, 9]."""
    o, _, _ = kernel(**two_tokens(dtype) | {"g": tokens([-math.inf, 0])})
    assert_values(o, [1.5, -7.5])


@pytest.mark.parametrize("gates", [(-0.1, 0.0), (-30.0, -30.0)])
def test_prefill_and_one_decode_step_equal_the_recurrence_and_touch_one_slot(gates):
    call = case("chunk_gated_delta_rule", "l2norm", tokens=70, slots=[2, -1], gates=gates)
    inputs, pool = [call[name] for name in ("q", "k", "v", "g", "beta")], call["initial_state"].nan_to_num(5.0)
    before, options = pool.clone(), {"use_qk_l2norm_in_kernel": True, "output_final_state": True}
    start = torch.stack([pool[2], torch.zeros_like(pool[2])])
    recurrent = "attention.fused_recurrent_gated_delta_rule"
    want, want_state = get_kernel(recurrent, "reference")(*inputs, initial_state=start, **options)

    prefill = get_kernel("attention.chunk_gated_delta_rule", "triton")
    o, _, _ = prefill(*(x[:, :69] for x in inputs), None, pool, call["initial_state_indices"], None, False, True)
    last, state = get_kernel(recurrent, "triton")(*(x[:1, 69:] for x in inputs), initial_state=pool[2:3], **options)
    assert relative_error(o, want[:, :69]) < 1e-2
    assert relative_error(last, want[:1, 69:]) < 1e-2
    assert relative_error(state, want_state[:1]) < 1e-2
    assert torch.equal(pool[[0, 1, 3]], before[[0, 1, 3]])


def test_a_sequence_gives_the_same_bits_alone_and_in_a_batch():
    """The batch is large enough for wider programs."""
    size = 3 if DEVICE == "cpu" else 300
    call = case("chunk_gated_delta_rule", "model_dims", batch=size, tokens=65, state_dtype=None, indexed=False)
    alone = call | {name: call[name][1:2] for name in ("q", "k", "v", "g", "beta")}
    kernel = get_kernel("attention.chunk_gated_delta_rule", "triton")
    (o, _, h), (own_o, _, own_h) = kernel(**call), kernel(**alone)
    assert torch.equal(o[1:2], own_o)
    assert torch.equal(h[1:2], own_h)
