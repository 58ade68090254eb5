"""The references against PyTorch's own attention."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from kernelcat import NoKernelError, get_kernel
from kernelcat.ops.slots import formula
from tests.support import case

F64 = {"device": "cpu", "dtype": torch.float64}


def sdpa(q, k, v, mask=None):
    q, k, v = (tensor.transpose(0, 1) for tensor in (q, k, v))
    return scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(0, 1)


def run(op, call):
    get_kernel(f"attention.{op}", "reference")(**call)
    return call


def cached(call, b):
    slots = call["kv_indices"][call["kv_indptr"][b] : call["kv_indptr"][b + 1]]
    return call["k_buffer"][slots], call["v_buffer"][slots]


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("block", [formula.BLOCK, 2000])
@pytest.mark.parametrize("name", ["ragged", "not_causal", "window", "dims_192_128", "group_of_7"])
def test_extend(name, block, monkeypatch):
    monkeypatch.setattr(formula, "BLOCK", block)
    call = run("extend_attention_fwd", case("extend_attention_fwd", name, **F64))
    for b in range(len(call["qo_indptr"]) - 1):
        own, (k, v) = slice(*call["qo_indptr"][b : b + 2]), cached(call, b)
        q = call["q_extend"][own]
        mask = torch.ones(len(q), len(k) + len(q), dtype=torch.bool)
        if call["is_causal"]:
            mask = mask.tril(len(k))
        if "sliding_window_size" in call:
            mask = mask.triu(len(k) - call["sliding_window_size"])
        want = sdpa(q, torch.cat([k, call["k_extend"][own]]), torch.cat([v, call["v_extend"][own]]), mask)
        assert_same(call["o_extend"][own], want)


@pytest.mark.parametrize("name", ["group_of_24", "mla"])
def test_decode(name):
    call = run("decode_attention_fwd", case("decode_attention_fwd", name, lengths=(9, 40, 9), **F64))
    for b in range(3):
        assert_same(call["o"][b, None], sdpa(call["q"][b, None], *cached(call, b)))


@pytest.mark.parametrize("name", ["causal", "not_causal", "narrow_values"])
def test_context(name):
    call = run("context_attention_fwd", case("context_attention_fwd", name, gap=2, **F64))
    for start, length in zip(call["b_start_loc"], call["b_seq_len"], strict=False):
        q, k, v, o = (call[name][start : start + length] for name in "qkvo")
        mask = torch.ones(length, length, dtype=torch.bool)
        assert_same(o, sdpa(q, k, v, mask.tril() if call.get("is_causal", True) else mask))
        assert call["o"][start + length].isnan().all()


def test_prefix_and_new_keys_merge_into_the_whole():
    whole = run("extend_attention_fwd", case("extend_attention_fwd", "lse", **F64))
    sides = []
    for skip in ("skip_prefix", "skip_extend"):
        call = case("extend_attention_fwd", skip, **F64)
        call["lse_extend"] = call["lse_extend"].double()
        run("extend_attention_fwd", call)
        sides += [call["o_extend"], call["lse_extend"]]
    out, lse = get_kernel("attention.merge_state_triton")(*sides)
    assert_same(out, whole["o_extend"])
    torch.testing.assert_close(lse.float(), whole["lse_extend"])


def test_memory_grows_linearly(monkeypatch):
    monkeypatch.setattr(formula, "BLOCK", 1 << 16)

    def largest_allocation(length):
        call = case("context_attention_fwd", device="cpu", lengths=(length,), heads=1, kv_heads=1)
        with torch.profiler.profile(profile_memory=True) as profile:
            run("context_attention_fwd", call)
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert largest_allocation(2048) <= 2 * largest_allocation(1024)


def test_a_score_mod_without_a_twin_is_declined(monkeypatch):
    call = case("decode_attention_fwd", "score_mod", device="cpu")
    monkeypatch.delattr(call["score_mod"], "torch_twin")
    with pytest.raises(NoKernelError, match="torch_twin"):
        get_kernel("attention.decode_attention_fwd")(**call)
