"""Repeated calls skip the launcher. They must still follow new tensors, aliasing, alignment and streams."""

import pytest
import torch

from kernelcat import get_kernel
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.verification.verify import differences, expected_results, results_of
from tests.support import case

pytestmark = pytest.mark.gpu


def warmed(op, name, monkeypatch):
    """The op's handle once it replays the case, which is shown by taking the launchers' way to the GPU away."""
    from kernelcat.kernels.triton.runtime import launch

    kernel, call = get_kernel(f"attention.{op}", "triton"), case(op, name)
    for _ in range(20):
        kernel(**call)
    with monkeypatch.context() as patch:
        patch.setattr(launch, "_lower", None)
        kernel(**call)
    return kernel


def assert_right(op, kernel, make_call):
    declared = CATALOG.op(f"attention.{op}")
    cases, call = cases_of(declared), make_call()
    got = results_of(declared, cases, call, kernel(**call))
    assert differences(declared, cases, call, got, expected_results(declared, cases, make_call())) == []


def shifted(tensor):
    """The same values and strides at an address that is not a multiple of 16."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize(
    ("op", "name", "argument"),
    [
        ("decode_attention_fwd", "one_long", "q"),
        ("decode_attention_fwd", "mla", "q"),
        ("extend_attention_fwd", "drafts", "k_buffer"),
        ("context_attention_fwd", "long", "k"),
        ("paged_attention", "ragged", "k_cache"),
        ("merge_state_triton", "allocated", "suffix_output"),
    ],
)
def test_a_replay_follows_new_tensors_and_yields_to_unaligned_ones(op, name, argument, monkeypatch):
    kernel = warmed(op, name, monkeypatch)

    def changed(change):
        call = case(op, name)
        return call | {argument: change(call[argument])}

    assert_right(op, kernel, lambda: changed(torch.neg))
    assert_right(op, kernel, lambda: changed(shifted))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_right(op, kernel, lambda: changed(torch.abs))


def test_values_that_stop_being_a_view_of_the_keys(monkeypatch):
    kernel = warmed("decode_attention_fwd", "mla", monkeypatch)

    def separate():
        call = case("decode_attention_fwd", "mla")
        return call | {"v_buffer": call["k_buffer"].neg()[..., :512]}

    assert_right("decode_attention_fwd", kernel, separate)


def test_each_replay_returns_tensors_of_its_own(monkeypatch):
    kernel, call = warmed("merge_state_triton", "allocated", monkeypatch), case("merge_state_triton", "allocated")
    results = [*kernel(**call), *kernel(**call)]
    assert len({tensor.data_ptr() for tensor in results}) == 4


def test_unaligned_prefill_gives_the_same_answer():
    def unaligned():
        call = case("context_attention_fwd", "long")
        return call | {"k": shifted(call["k"])}

    assert_right("context_attention_fwd", get_kernel("attention.context_attention_fwd", "triton"), unaligned)


def test_new_sizes_reach_a_kernel_that_was_compiled_for_them():
    """The sizes differ in all that Triton specialises on, and in a constant that is passed by position."""
    merge = get_kernel("attention.merge_state_triton", "triton")
    for tokens, heads, dim in ((3, 3, 48), (5, 3, 48), (16, 3, 48), (1, 3, 48), (3, 5, 48), (3, 1, 48), (3, 3, 41)):
        a, b = torch.randn(2, tokens, heads, dim, device="cuda")
        lse = torch.zeros(tokens, heads, device="cuda")
        torch.testing.assert_close(merge(a, lse, b, lse)[0], (a + b) / 2)
