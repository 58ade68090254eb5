"""`kernelcat explain`."""

import re

import pytest

from kernelcat import CapabilityRequirement, FormatSignature
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from tests.inventory import toy


@pytest.fixture
def two_kernels(toy_catalog):
    signature = FormatSignature(["float32", "bfloat16"], roles={"kv": ["float32"]})
    toy.add(backend="triton", capabilities={CapabilityRequirement.cuda((8, 0))}, format_signature=signature)
    toy.add(features=["bias"], graph_safe=True, format_signature=FormatSignature(roles={"q": ["float32"]}))


def test_the_report(kernelcat, two_kernels):
    assert kernelcat("explain scale --sm 75 --feature bias --shape head_dim=64").out.splitlines() == [
        "Device:    sm75",
        "Case:      bias",
        "Tensors:   x:fp32[5,64] cache:fp32[2,64] out:fp32[5,64]",
        "Features:  bias",
        "",
        "  kernel        verdict      reasons",
        "toy.scale",
        "  triton/scale  declines     - needs sm80+, but the device is sm75",
        "                             - does not honour bias",
        "  cuda/scale    selected",
        "  reference     ranks lower",
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", "triton/scale selected"),
        ("--dtype bf16", "x:bf16[3,8]"),
        ("--dtype torch.float16", "reference selected"),
        ("--kv-dtype e4m3", "takes kv in float32, not float8_e4m3fn cuda/scale selected"),
        ("--case bias", "does not honour bias cuda/scale selected"),
        ("--case large --feature bias", "x:fp32[1000,250] cache:fp32[2,250] out:fp32[1000,250] Features: bias"),
        ("--shape tokens=2000000000 --shape head_dim=128", "x:fp32[2000000000,128]"),
        ("--capture", "cannot be captured in a CUDA graph cuda/scale selected"),
        ("--backend cuda", "toy.scale cuda/scale selected"),
    ],
)
def test_each_option_reaches_the_selector(kernelcat, two_kernels, options, expected):
    run = kernelcat(f"explain toy.scale --sm 86 {options}")
    assert run.status == 0
    assert expected in run.prose


def test_a_call_that_nothing_can_run_fails(kernelcat, two_kernels):
    run = kernelcat("explain scale --sm 75 --backend triton")
    assert run.status == 1
    assert run.prose.endswith("needs sm80+, but the device is sm75 No kernel can run this call.")


def test_on_this_machine_a_broken_installation_shows(kernelcat, toy_catalog):
    toy.add("absent")
    assert "cannot be imported: AttributeError" in kernelcat("explain scale").prose


@pytest.mark.parametrize("op", CATALOG.ops(), ids=lambda op: op.name)
def test_every_op_can_be_explained_with_each_feature_and_at_full_size(kernelcat, op):
    benchmarks = list(cases_of(op).benchmarks)[:1]
    for options in ["", *(f"--feature {f.name}" for f in op.features), *(f"--case {name}" for name in benchmarks)]:
        run = kernelcat(f"explain {op.name} --sm 86 {options}")
        assert (run.status, run.err) == (0, ""), options
        assert run.out.count(" selected") == 1
        assert max(map(len, run.out.splitlines())) <= 80


def test_a_builder_that_hands_on_its_keywords_still_names_the_known_ones(kernelcat):
    run = kernelcat("explain extend_attention_fwd --shape head_size=64")
    assert run.status == 2
    assert "unknown parameter 'head_size'" in run.err
    assert "head_dim" in run.err


@pytest.mark.parametrize("words", ["paged_attention --shape causal=false", "attention causal=False"])
def test_causality_can_be_turned_off(kernelcat, words):
    off, on = (kernelcat(f"explain {text} --sm h100") for text in (words, words[:-5] + "true"))
    assert (off.status, on.status) == (0, 0)
    assert "not_causal" in off.out and "not_causal" not in on.out


def test_causal_also_stands_for_is_causal(kernelcat):
    assert kernelcat("explain extend_attention_fwd causal=false --sm h100").status == 0
    assert kernelcat("explain merge_states causal=false --sm h100").status == 2


@pytest.mark.parametrize(
    ("words", "is_mla"),
    [
        ("paged_attention heads=128 head_dim=576", True),
        ("paged_attention --shape heads=128,kv_heads=1,head_dim=576,v_dim=512", True),
        ("decode_attention_fwd heads=128 head_dim=576 v_dim=512", True),
        ("paged_attention heads=128 kv_heads=1 head_dim=576 v_dim=512 shared=false", False),
        ("paged_attention heads=128 kv_heads=2 head_dim=576 v_dim=512", False),
        ("paged_attention head_dim=192 v_dim=128", False),
    ],
)
def test_mla_is_recognised_by_its_dims(kernelcat, words, is_mla):
    run = kernelcat(f"explain {words} --sm h100")
    assert run.status == 0, run.err
    assert ("as MLA" in run.prose) == is_mla
    assert ("needs values with the strides of the keys" in run.prose) != is_mla
    assert not is_mla or re.search(r"triton/hopper(_mla)? selected", run.prose)
