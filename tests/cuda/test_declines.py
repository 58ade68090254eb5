"""What FlashInfer would drop or get wrong is declined, with a reason."""

import itertools

import pytest
import torch

from kernelcat import list_kernels
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.op import Call
from kernelcat.registry.selector import call_reasons
from tests.support import case

EXTEND, DECODE = "extend_attention_fwd", "decode_attention_fwd"


def reasons(name, spec_name="flashinfer", change=lambda call: call, **parameters):
    op = CATALOG.op(f"attention.{name}")
    [spec] = [spec for spec in list_kernels(op.name, "cuda") if spec.name == spec_name]
    call = change(case(name, device="meta", **parameters))
    return "; ".join(call_reasons(spec, Call.of(op, op.bind((), call))))


@pytest.mark.parametrize(
    ("op", "parameters", "reason"),
    [
        (EXTEND, {"mask": True}, "custom_mask"),
        (EXTEND, {"xai_temperature_len": 8}, "xai_temperature"),
        (EXTEND, {"sliding_window_size": 4, "k_scale": 0.5}, "with a window"),
        (EXTEND, {"sliding_window_size": 4, "skip_extend": True}, "with a window"),
        (EXTEND, {"spare_rows": 2**23}, "2^31 elements in q_extend"),
        (DECODE, {"head_dim": 96}, "head dims among"),
        (DECODE, {"out_dtype": torch.float32}, "not float32"),
        (DECODE, {"dtype": torch.float16, "kv_dtype": torch.bfloat16}, "in fp8 or the dtype of q"),
        (DECODE, {"kv_dtype": torch.float8_e4m3fn}, "for an fp8 cache"),
        ("verify_splitkv_fwd", {"sinks": True}, "does not turn down"),
        ("merge_state_triton", {"out_dtype": torch.float16}, "one dtype"),
        ("merge_state_triton", {"tokens": 2**23}, "2^31 elements"),
    ],
)
def test_declines(op, parameters, reason):
    assert reasons(op) == ""
    assert reason in reasons(op, **parameters)


def test_the_mla_kernel_needs_values_that_are_a_slice_of_the_keys():
    dims = {"kv_heads": 1, "head_dim": 576, "v_dim": 512}
    assert reasons(DECODE, "flashinfer_mla", **dims, shared=True) == ""
    assert reasons(DECODE, "flashinfer_mla", **dims, shared=True, has_mla=False) == "needs has_mla and one KV head"
    assert reasons(DECODE, "flashinfer_mla", **dims, has_mla=True) == "needs values that are a view of the keys"
    assert reasons(DECODE, "flashinfer_mla", **dims, shared=True, logit_cap=30.0) == "does not honour logit_cap"


@pytest.mark.parametrize(
    ("name", "spec_name", "side"),
    [
        *itertools.product([EXTEND], ["flashinfer", "flashinfer_sm75"], ["{}_buffer", "{}_extend"]),
        *itertools.product([DECODE], ["flashinfer", "flashinfer_sm75", "flashinfer_mla"], ["{}_buffer"]),
        *itertools.product(["context_attention_fwd"], ["flashinfer", "flashinfer_sm75"], ["{}"]),
        *itertools.product(["verify_splitkv_fwd"], ["flashinfer"], ["{}_buffer", "{}_extend"]),
        *itertools.product(["paged_attention"], ["flashinfer", "flashinfer_decode"], ["{}_cache"]),
        ("unified_attention_3d_mtp_func", "flashinfer", "{}"),
        ("kda_qwen38_qsa_sm121", "flashinfer", "{}"),
        ("merge_suffix_attention_in_place", "flashinfer", "{}_cache"),
    ],
)
def test_heads_further_apart_than_32_bits_can_count_are_declined(name, spec_name, side):
    def spread(call):
        pair = {key: call[key] for key in map(side.format, "kv")}
        return call | {key: t.as_strided(t.shape, (*t.stride()[:-2], 2**32, 1)) for key, t in pair.items()}

    assert "strides of keys and values" not in reasons(name, spec_name)
    assert "strides of keys and values" in reasons(name, spec_name, spread)
