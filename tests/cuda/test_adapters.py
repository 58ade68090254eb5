"""Calls that take the adapters' slower paths, which the ops' own cases do not reach."""

import pytest
import torch

from kernelcat import list_kernels
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.verification.verify import differences, expected_results, results_of
from tests.support import case, pinned

pytestmark = pytest.mark.gpu

EXTEND, DECODE, CONTEXT = "extend_attention_fwd", "decode_attention_fwd", "context_attention_fwd"
MLA = {"heads": 16, "kv_heads": 1, "head_dim": 576, "v_dim": 512, "shared": True}


def check(name, change=lambda call: call, **parameters):
    op = CATALOG.op(f"attention.{name}")
    spec_name = "flashinfer_mla" if parameters.get("shared") else "flashinfer"
    [spec] = [spec for spec in list_kernels(op.name, "cuda") if spec.name == spec_name]
    cases, call = cases_of(op), change(case(name, **parameters))
    got = results_of(op, cases, call, pinned(spec)(**call))
    assert differences(op, cases, call, got, expected_results(op, cases, change(case(name, **parameters)))) == []


def misaligned(call):
    """The same shapes and strides, so the same choice of kernel, one element off a 16-byte boundary."""

    def shifted(t):
        return t.new_empty(t.numel() + 1)[1:].view(t.shape).copy_(t) if isinstance(t, torch.Tensor) else t

    call = {name: shifted(value) for name, value in call.items()}
    return call | {"v_buffer": call["k_buffer"][..., :512]} if call.get("has_mla") else call


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        (EXTEND, {}),
        (EXTEND, {"kv_dtype": torch.float8_e4m3fn, "head_dim": 128}),
        (EXTEND, {"sliding_window_size": 9}),
        (DECODE, {}),
        (DECODE, MLA),
        (CONTEXT, {}),
        ("merge_state_triton", {"out_dtype": torch.bfloat16}),
        ("merge_states", {"out_dtype": torch.bfloat16}),
        ("apply_rope", {"inplace": True}),
        ("mla_quantize_and_rope_for_fp8", {}),
        ("launch_reshape_and_cache_flash", {}),
    ],
)
def test_misaligned_tensors(name, parameters):
    check(name, misaligned, **parameters)


def test_offsets_need_not_start_at_zero():
    check(EXTEND, lambda call: call | {name: call[name][1:] for name in ("qo_indptr", "kv_indptr")}, lse=True)


@pytest.mark.parametrize("parameters", [{"skip_extend": True}, {"skip_extend": True, "skip_prefix": True}])
def test_a_query_without_keys_gets_the_sink_as_its_lse(parameters):
    check(EXTEND, sinks=True, lse=True, **parameters)


@pytest.mark.parametrize("is_causal", [True, False])
def test_a_window_over_keys_long_enough_to_be_split(is_causal):
    check(EXTEND, requests=((900, 700),), kv_heads=1, sliding_window_size=300, is_causal=is_causal, lse=True)


@pytest.mark.parametrize("lengths", [(0, 70, 0, 3, 0), (0, 0), (5, 1, 300, 2, 9)])
def test_mla_with_empty_requests_or_more_than_one_plan_holds(lengths, monkeypatch):
    monkeypatch.setattr("kernelcat.kernels.cuda.mla._TILES_PER_PLAN", 2)
    check(DECODE, **MLA, lengths=lengths)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_lse_is_within_one_rounding_of_the_weights(dtype):
    calls = [case(DECODE, lengths=[2, 3, 5] * 40, dtype=dtype, splits=1) for _ in range(2)]
    for call, backend in zip(calls, ("cuda", "reference"), strict=True):
        pinned(list_kernels(f"attention.{DECODE}", backend)[0])(**call)
    torch.testing.assert_close(calls[0]["attn_lse"], calls[1]["attn_lse"], rtol=0, atol=torch.finfo(dtype).eps / 2)


def test_mla_with_a_negative_scale():
    check(DECODE, **MLA, sm_scale=-0.05)


@pytest.mark.parametrize("descales", [(0.6, 1.7), (-0.6, 1.0), None])
def test_drafts_on_fp8_pages_where_some_requests_have_more_queries_than_keys(descales):
    requests = ((700, 4), (0, 4), (9, 0), (1, 3), (130, 200))
    check("unified_attention_3d_mtp_func", head_dim=128, requests=requests, descales=descales)


def test_packed_decode_with_permuted_queries():
    check("kda_qwen38_qsa_sm121", head_dim=64, lengths=(5, 400, 0), q_rows=(2, 0, 1))


def test_verify_with_scales_on_the_device():
    check("verify_splitkv_fwd", device_scales=(-0.6, 1.7))
