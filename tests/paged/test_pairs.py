"""The covering cases, which the generated suite runs on every spec, really test every two options together."""

import itertools

import pytest
import torch

from kernelcat import get_kernel
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.ops.paged.cases import options, pairs
from kernelcat.verification.verify import differences, expected_results
from tests.support import case

OPTIONS = {"paged_attention": options.PAGED_PAIRED, "attention": options.PAIRED}
each_op = pytest.mark.parametrize("name", OPTIONS)


def covering_calls(name, **overrides):
    op = CATALOG.op(f"attention.{name}")
    return op, [case(name, n, "cpu", **overrides) for n in cases_of(op).tests if n.startswith("pairs_")]


def options_of(op, call):
    """Read from the call itself, not from how it was made."""
    a = op.bind((), call)
    k, v = (call[op.roles["kv"].replace("k", letter, 1)] for letter in "kv")
    found = {feature.name for feature in op.features if feature.used(a)}
    formats = {torch.int8: "int8", torch.uint8: "nvfp4", torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
    scale_count = a.k_scale.numel() if isinstance(a.k_scale, torch.Tensor) else 0
    others = {
        f"{formats.get(k.dtype)}_cache": k.dtype in formats,
        "fp8_queries": a.q.dtype == torch.float8_e4m3fn,
        "sm_scale": a.sm_scale is not None,
        "out": a.out is not None,
        "shared_values": k.data_ptr() == v.data_ptr(),
        "number_scales": isinstance(a.k_scale, float),
        "tensor_scales": scale_count == 1,
        "head_scales": scale_count > 1 and a.k_scale.dim() == 1,
        "shift": "shift" in found and a.shift_is_neox,
        "interleaved_shift": "shift" in found and not a.shift_is_neox,
    }
    return found - {"shift", "kv_scales"} | {option for option, present in others.items() if present}


@each_op
def test_every_two_options_meet_in_a_case_unless_they_cannot(name):
    op, calls = covering_calls(name)
    assert op.feature_names - {"kv_scales"} <= OPTIONS[name].keys()
    met = {pair for call in calls for pair in itertools.combinations(sorted(options_of(op, call)), 2)}
    apart = [*options.ALTERNATIVES, *options.MEANINGLESS]
    excused = {pair for group in apart for pair in itertools.combinations(sorted(group), 2)}
    assert set(itertools.combinations(sorted(OPTIONS[name]), 2)) - met == excused


@each_op
def test_no_option_of_a_case_is_drowned_out_by_the_others(name):
    op, calls = covering_calls(name, **{"whole": True} if name == "paged_attention" else {})
    for number, call in enumerate(calls):
        # The comparison of a quantised output consults the call, so what is switched off is compared unquantised.
        call |= {"out": None, "out_dtype": None, "out_block_scales": None, "out_scales_swizzled": False}
        want = expected_results(op, cases_of(op), call)
        used = {feature.name: feature.off for feature in op.features if feature.used(op.bind((), call))}
        for option, off in used.items():
            without = expected_results(op, cases_of(op), call | off)
            advice = f"in pairs_{number:02}, {option} changes nothing among {list(used)}: change or reorder PAIRED"
            assert differences(op, cases_of(op), call, without, want), advice


def test_the_cases_take_each_page_size_in_each_layout():
    _, calls = covering_calls("paged_attention")
    seen = {(call["kv_layout"], call["k_cache"].shape[call["kv_layout"].index("N") + 1]) for call in calls}
    assert seen == set(itertools.product(("NHD", "HND"), (1, 5, 16, 128)))


@each_op
@pytest.mark.parametrize("pair", options.MEANINGLESS, ids="-".join)
def test_a_pair_without_meaning_raises_before_anything_is_written(name, pair):
    call = case(name, **pairs.parameters(OPTIONS[name], (*pair, "out")))
    with pytest.raises(ValueError, match="qv: expected None" if "qv" in pair else "fp8 matmuls"):
        get_kernel(f"attention.{name}")(**call)
    assert call["out"].isnan().all()
