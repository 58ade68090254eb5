"""A warm-up compares its kernels with the reference, and strikes those that fail."""

import contextlib
import json
from unittest import mock

import pytest
import torch

from kernelcat import (
    BadIndexError,
    KernelSpec,
    NoKernelError,
    StruckWarning,
    UncheckedWarning,
    batch_invariant,
    check_indices,
    get_kernel,
    register_kernel,
    warm_up,
    warming_up,
)
from kernelcat.inventory.cli.commands import doctor
from kernelcat.inventory.doctor import Finding
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.serving import call_rehearsal, proof
from kernelcat.serving import warm_up as warming
from kernelcat.serving.compare_call import keywords
from kernelcat.serving.storage_views import mapped
from kernelcat.serving.values import Values, layout_of
from kernelcat.verification.verify import differences, results_of, still_works
from tests.inventory import planted
from tests.inventory.planted import CALLS, plant
from tests.support import DEVICE, case

E4M3 = torch.float8_e4m3fn
PAGED = "attention.paged_attention"
pytestmark = pytest.mark.filterwarnings("error::kernelcat.StruckWarning", "error::kernelcat.UncheckedWarning")


class _UndoError(Exception):
    pass


@pytest.fixture(autouse=True)
def planted_specs_are_removed(monkeypatch):
    monkeypatch.setattr(warming, "_finished", [])
    monkeypatch.setattr(call_rehearsal, "_rehearsed", set())
    monkeypatch.setattr(CATALOG.selector, "_warned", set())
    CALLS.clear()
    with contextlib.suppress(_UndoError), CATALOG.all_or_nothing():
        yield
        raise _UndoError
    assert not CATALOG.selector.struck


def warm(**options):
    return warm_up(4, 2, 32, **{"ops": ["paged_attention"], "device": "cpu"} | options)


@pytest.mark.parametrize(
    ("fault", "reason", "options"),
    [
        (planted.a_twentieth_off, "differs from the reference: output has a relative error", {}),
        (planted.wrong_in_long_decodes, "differs", {}),
        (planted.wrong_in_large_batches, "differs", {}),
        (planted.wrong_in_the_last_row_of_a_prompt, "differs", {}),
        (planted.without_its_window, "differs", {"window_left": 4095}),
        (planted.without_its_sinks, "differs", {"sinks": torch.full((4,), -torch.inf)}),
        (planted.unwritten, "differs from the reference: output has NaN", {}),
        (planted.crying_wolf, "reports a bad index in a call that has none", {}),
        (planted.not_compiling, "fails to compile, load or run: .*no such instruction", {"device": DEVICE}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_faulty_kernel_is_struck_and_the_next_is_checked_and_serves(fault, reason, options):
    plant("paged_attention", fault, priority=200)
    right = plant("paged_attention", planted.right)
    with pytest.warns(StruckWarning, match=f"triton/{fault.__name__} is struck .* because it {reason}") as caught:
        assert warm(**options) == {PAGED: right}
    assert [warning.filename for warning in caught if warning.category is StruckWarning] == [__file__]
    assert {call.max_seqlen_q for call in CALLS["right"]} >= {1, 2, 150}
    check_indices(wait=True)


def test_no_way_of_calling_leads_to_a_struck_spec_and_explain_says_why():
    wrong, call = (
        plant("paged_attention", planted.a_twentieth_off),
        case("paged_attention", device="cpu") | {"out": None},
    )
    handle, pinned = get_kernel(PAGED), get_kernel(PAGED, "triton", name=wrong.name)
    compiled = torch.compile(lambda: handle(**call), backend="eager", fullgraph=True)
    want = get_kernel(PAGED, "reference")(**call)
    assert not any(torch.equal(run(), want) for run in (compiled, lambda: handle(**call), lambda: pinned(**call)))
    with pytest.warns(StruckWarning, match="A launcher from `bind` or a CUDA graph"):
        assert warm()[PAGED].label == "reference"
    assert all(torch.equal(result, want) for result in (compiled(), handle(**call), handle.bind(**call)(**call)))
    assert "was struck in this process, because it differs from the reference" in handle.explain(**call)
    with pytest.raises(NoKernelError, match="was struck"):
        pinned(**call)


def test_the_batch_invariant_mode_refuses_when_its_last_kernel_is_struck():
    plant("paged_attention", planted.right, priority=200)
    plant("paged_attention", planted.a_twentieth_off, batch_invariant=True)
    with batch_invariant(), pytest.warns(StruckWarning), pytest.raises(NoKernelError, match="was struck"):
        warm()
    assert not CALLS["right"]


def test_an_earlier_kind_of_layer_gets_its_next_kernel_checked_too():
    first = plant("paged_attention", planted.without_its_window, priority=200, batch_invariant=True)
    plant("paged_attention", planted.right, priority=150)
    plant("paged_attention", planted.also_right, batch_invariant=True)
    with batch_invariant():
        assert warm(logit_cap=7.0)[PAGED] == first
    with pytest.warns(StruckWarning):
        warm(window_left=30)
    assert {(call.window_left, call.logit_cap) for call in CALLS["right"]} == {(30, 0.0)}
    assert {(call.window_left, call.logit_cap) for call in CALLS["also_right"]} == {(-1, 7.0)}


def test_a_kernel_that_cannot_be_imported_is_named():
    register_kernel(KernelSpec(PAGED, "triton", "tests.inventory.absent:kernel", name="absent"))
    with pytest.warns(StruckWarning, match="triton/absent does not serve, because it cannot be imported"):
        assert warm()[PAGED].label == "reference"


def test_what_is_no_fault_of_a_kernel_does_not_strike_it(monkeypatch):
    right = plant("paged_attention", planted.right)
    planted.crying_wolf(None, None)
    with pytest.raises(BadIndexError):
        warm()
    with monkeypatch.context() as patch, pytest.warns(UncheckedWarning, match="triton/right serves.*card is full"):
        patch.setattr(proof, "faults_of", lambda *_: planted.out_of_memory(None, None))
        assert warm() == {PAGED: right}
    for priority, fault in enumerate((planted.out_of_memory, planted.without_a_workspace), 200):
        hungry = plant("paged_attention", fault, priority=priority)
        with pytest.warns(UncheckedWarning, match="did not fit in memory"):
            assert warm() == {PAGED: hungry}
    assert not CATALOG.selector.struck


def test_the_batches_that_fit_in_memory_are_still_compared():
    plant("paged_attention", planted.without_room_for_large_batches)
    with pytest.warns(UncheckedWarning, match="did not fit"), pytest.warns(StruckWarning, match="differs"):
        warm()


@pytest.mark.parametrize("form", ["dims", "config", "call"])
def test_a_card_without_room_for_the_first_batch_goes_on_to_the_others(form, monkeypatch):
    if form == "config":
        pytest.importorskip("transformers")
    right, normal, refused = plant("paged_attention", planted.right), Values.normal, []

    def scarce(make, *shape, **options):
        if len(shape) > 2 and not refused:
            refused.append(shape)
            raise torch.OutOfMemoryError("the card is full")
        return normal(make, *shape, **options)

    call = case("paged_attention", device="cpu")
    monkeypatch.setattr(Values, "normal", scarce)
    with pytest.warns(UncheckedWarning, match="did not fit in memory.*the card is full"):
        if form == "call":
            with warming_up():
                get_kernel(PAGED)(**call)
        else:
            served = warm() if form == "dims" else warm_up({"model_type": "llama", **_SIZES}, device="cpu")
            assert served[PAGED] == right
    assert len(CALLS["right"]) > 5


def test_a_full_card_is_not_taken_for_a_broken_one():
    with mock.patch("torch.zeros", side_effect=torch.OutOfMemoryError):
        assert still_works("cpu")


def test_an_interrupt_strikes_nothing_and_hides_no_earlier_strike():
    wrong = plant("paged_attention", planted.a_twentieth_off)
    plant("write_paged_kv", planted.interrupted)
    with pytest.warns(StruckWarning, match="a_twentieth_off"), pytest.raises(KeyboardInterrupt):
        warm(ops=["paged_attention", "write_paged_kv"])
    assert list(CATALOG.selector.struck) == [wrong] and not torch.are_deterministic_algorithms_enabled()


_ROPE = {"cos_sin": torch.zeros(9000, 32), "q_norm": torch.zeros(32), "k_norm": torch.zeros(32)}
_PAGED_OPS = ["fill_paged_metadata", "move_paged_kv", "paged_attention", "write_paged_kv"]
_OPTIONS = {
    "plain": {"ops": None, "window_left": 31, "return_lse": True, "sinks": torch.zeros(8)[::2], "dtype": torch.float16},
    "fp8": {"kv_dtype": E4M3, "k_scale": 30.0, "v_scale": torch.zeros(2), "sm_scale": 1.0, "q_scale": 0.01, **_ROPE},
    "int8": {"kv_dtype": torch.int8, "k_scale": 0.01, "v_scale": 0.02, "alibi_slopes": torch.ones(3, 4), **_ROPE},
    "nvfp4": {"kv_dtype": torch.uint8, "kv_layout": "HND", "page_size": 5, "branches": 2, **_ROPE},
    "tree": {"tree_mask": torch.ones(7, 2).int(), "position_offsets": torch.ones(7).long(), "page_size": 1},
    "cyclic": {"window_left": 8, "sink_tokens": 2, "cache_capacity": 16, "cache_indirection": torch.ones(3, 4).int()}
    | {"shift_cos_sin": torch.zeros(1, 16)},
    "latent": {"v_dim": 16, "shared_kv": True, "k": torch.ones(3, 2, 32).bfloat16(), "out": torch.ones(3, 4, 16)},
    "masks": {"custom_mask": torch.ones(5, 1, 3, 9).bool(), "relative_bias": torch.ones(1, 4, 3, 9)}
    | {"key_bounds": torch.zeros(1, 2).int(), "layout": "HND", "ops": ["paged_attention", "attention"]},
    "ranges": {"q_ranges": torch.ones(5, 2).int(), "kv_ranges": torch.ones(5, 2).int(), "ops": ["attention"]}
    | {"out_block_scales": torch.ones(128, 8).to(E4M3), "out_scales_swizzled": True},
    "slot_mask": {"custom_mask": torch.ones(5).bool(), "ops": ["extend_attention_fwd"]},
}


@pytest.mark.parametrize("name", _OPTIONS)
def test_a_right_kernel_passes_and_leaves_no_trace(name):
    """It works in fp32, so it rounds otherwise than the oracle. The options' own values would make poor inputs."""
    options = {"ops": _PAGED_OPS} | _OPTIONS[name]
    ops = options["ops"] or [name.partition(".")[2] for name in warm(ops=None)]
    specs = {spec.op: spec for spec in (plant(op, planted.right) for op in ops)}
    tensors = {name: value.clone() for name, value in options.items() if torch.is_tensor(value)}
    state = torch.get_rng_state()
    assert warm(**options) == specs
    assert torch.equal(torch.get_rng_state(), state) and not torch.are_deterministic_algorithms_enabled()
    assert all(torch.equal(options[name].float(), value.float()) for name, value in tensors.items())
    assert len(CALLS["right"]) >= 4 * len(ops)


def test_an_engines_default_dtype_and_inference_mode_strike_nothing():
    specs = {spec.op: spec for spec in (plant(op, planted.right) for op in _PAGED_OPS)}
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode():
            assert warm(ops=_PAGED_OPS, **_OPTIONS["int8"]) == specs
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("name", "fault"),
    [("int8", planted.one_code_off), ("nvfp4", planted.one_code_off), ("int8", planted.one_code_far_off)],
)
def test_the_allowance_for_near_ties_hides_no_wrong_code(name, fault):
    plant("write_paged_kv", fault)
    options = {key: value for key, value in _OPTIONS[name].items() if key not in ("alibi_slopes", "branches")}
    with pytest.warns(StruckWarning, match="k_cache has .* entries wrong"):
        warm(ops=["write_paged_kv"], **options)


def test_an_engines_caches_are_left_alone_while_their_form_is_checked():
    caches = torch.randn(2, 3, 9, 16, 2, 32).bfloat16()
    before, right = caches.clone(), plant("move_paged_kv", planted.right)
    assert warm(ops=["move_paged_kv"], caches=tuple(caches)) == {right.op: right}
    assert torch.equal(caches, before) and {call.k_cache.shape[:2] for call in CALLS["right"]} == {(3, 4), (3, 9)}
    assert not any(job.rehearsal.model.caches for job in warming._finished)


_SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
_LATENT = _SIZES | {"q_lora_rank": 24, "kv_lora_rank": 32, "qk_nope_head_dim": 8, "qk_rope_head_dim": 16}
_INDEXED = _LATENT | {"index_n_heads": 4, "index_head_dim": 32, "index_topk": 24, "v_head_dim": 16}
_CONFIGS = {
    "mla": {"model_type": "deepseek_v3", **_LATENT},
    "sparse": {"model_type": "glm_moe_dsa", **_INDEXED, "num_hidden_layers": 3, "index_topk_pattern": "FFS"},
    "delta": {"model_type": "qwen3_next", **_SIZES, "head_dim": 16, "num_hidden_layers": 2}
    | {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16, "linear_value_head_dim": 8}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "mamba": {"model_type": "nemotron_h", "hidden_size": 32, "layers_block_type": ["linear_attention", "mlp"]}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 16, "n_groups": 2},
}


@pytest.mark.parametrize(
    ("model", "op", "fault", "options"),
    [
        ("mla", "attention", planted.unwritten_pair, {"kv_dtype": E4M3, "k_scale": torch.zeros(1)}),
        ("sparse", "select_keys", planted.shifted, {"index_key_dtype": E4M3, "trees": True}),
        ("delta", "gated_delta_rule", planted.forgetting_its_state, {"saves_states": True}),
        ("mamba", "mamba2", planted.a_twentieth_off, {"trees": True, "page_size": 1}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_has_every_op_of_its_layers_checked(model, op, fault, options, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps(_CONFIGS[model]))
    ops = warm_up(tmp_path, device="cpu", **options)
    rights = {name: plant(name.partition(".")[2], planted.right) for name in ops}
    plant(op, fault, priority=200)
    state = torch.get_rng_state()
    with pytest.warns(StruckWarning, match=f"{op}: triton/{fault.__name__} is struck") as caught:
        assert warm_up(config=_CONFIGS[model], device="cpu", **options) == rights
    assert len(caught) == 1 and torch.equal(torch.get_rng_state(), state)


def test_a_multimodal_model_is_warmed_up_for_the_positions_of_images():
    pytest.importorskip("transformers")
    right = plant("write_paged_kv", planted.right)
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
    assert warm_up({"model_type": "qwen3_vl_text", **_SIZES, "head_dim": 16, **rope}, device="cpu")[right.op] is right
    forms = {(call.positions.dim(), call.positions.dtype, call.mrope_section) for call in CALLS["right"]}
    dtypes = torch.int32, torch.int64
    assert forms == {(dim, dtype, section) for dim, section in ((1, None), (2, (4, 2, 2))) for dtype in dtypes}


def test_a_rank_is_warmed_up_for_its_share_of_the_heads_without_any_other_rank():
    pytest.importorskip("transformers")
    from tests.layers.test_mamba2 import RankOfTwo

    plant("paged_attention", planted.right)
    config = {"model_type": "minimax_m2", **_SIZES, "head_dim": 16}  # its norms span the heads of all ranks
    warm_up(config, parallel=RankOfTwo(1), device="cpu")
    assert {(call.q.shape[1], call.k_cache.shape[2]) for call in CALLS["right"]} == {(1, 1)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": _CONFIGS["mla"], "heads": 4}, "heads: expected none, since the config describes the layers"),
        ({"config": _CONFIGS["mla"], "parallel": 2}, "parallel: expected TensorParallel or DataParallel, got int"),
        ({"config": {"model_type": "olmo2"}}, "unknown model_type 'olmo2'"),
        ({"heads": 4, "kv_heads": 2}, "expected a model's config, or heads, kv_heads and head_dim"),
    ],
)
def test_a_mistake_with_a_config_is_refused(arguments, message):
    pytest.importorskip("transformers")
    with pytest.raises((ValueError, TypeError), match=message):
        warm_up(device="cpu", **arguments)


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("paged_attention", "strided"),
        ("paged_attention", "tree_mask"),
        ("write_paged_kv", "nvfp4"),
        ("write_paged_kv", "mrope"),
        ("causal_conv1d", "strided"),
        ("gated_delta_rule", "tree_mask"),
        ("mamba2", "dt_limits"),
        ("mamba2", "strided"),
        ("select_keys", "with_tail"),
        ("select_blocks", "prompt"),
        ("write_index_keys", None),
        ("write_fp8_rows", None),
        ("sparse_attention", "strided"),
        ("sparse_attention", "counts"),
        ("apply_rope", "strided"),
        ("apply_rope", "no_keys"),
        ("fill_block_tables", "strided"),
        ("fill_block_tables", "both_maps"),
        ("pack_tree_mask", "wide_trees"),
    ],
)
def test_warming_up_checks_a_calls_form_once_on_tensors_of_its_own(op, name):
    cases, kernel = cases_of(CATALOG.op(f"attention.{op}")), get_kernel(op)
    call, twin = (cases.make(name, "cpu")[0] for _ in range(2))
    plant(op, planted.right)
    with warming_up():
        got = results_of(kernel.op, cases, call, kernel(**call))
        *rehearsed, last = CALLS["right"]
        kernel(**cases.make(name, "cpu")[0])
    assert rehearsed and len(CALLS["right"]) == len(rehearsed) + 2
    want = results_of(kernel.op, cases, twin, kernel.op.reference(**twin))
    assert differences(kernel.op, cases, call, got, want, leeway=0) == []
    for key in {"q", "x", "qkv", "kv", "k_cache", "states"} & {key for key in call if torch.is_tensor(call[key])}:
        assert getattr(last, key) is call[key]
        for other in (getattr(arguments, key) for arguments in rehearsed):
            assert other.stride() == call[key].stride() and other.data_ptr() != call[key].data_ptr()


@pytest.mark.parametrize(
    ("op", "name", "fault"),
    [
        ("fill_block_tables", "decode", planted.without_its_branches),
        ("fill_block_tables", "slot_map", planted.without_its_slot_map),
        ("pack_tree_mask", "prefix_lens", planted.without_its_prefixes),
        ("apply_rope", "neox", planted.with_its_keys_turned_twice),
    ],
)
def test_warming_up_strikes_a_wrong_helper_whatever_the_calls_values(op, name, fault):
    call = cases_of(CATALOG.op(f"attention.{op}")).make(name, "cpu")[0]
    plant(op, fault)
    with warming_up(), pytest.warns(StruckWarning, match="differs from the reference"):
        get_kernel(op)(**{key: torch.zeros_like(x) if torch.is_tensor(x) else x for key, x in call.items()})


@pytest.mark.parametrize("op", ["apply_rope", "fill_block_tables", "pack_tree_mask"])
def test_our_helpers_pass_the_check_in_the_form_of_each_of_their_cases(op):
    """Without a GPU, the warm-up would only meet their references."""
    op = CATALOG.op(f"attention.{op}")
    [spec] = (spec for spec in CATALOG.specs(op.name) if spec.backend == "triton")
    cases, stage = cases_of(op), mock.Mock(make=Values(DEVICE), if_it_fits=contextlib.nullcontext)
    stage.check.side_effect = lambda op, call: proof.prove(op, spec, call, stage.make)
    for name in cases.tests:
        call = keywords(op, op.bind((), cases.make(name, DEVICE)[0]))
        call_rehearsal.CallRehearsal(op, mapped(call, layout_of, ()), shared_kv=False)(stage)
    assert stage.check.call_count >= len(cases.tests)


def test_the_call_that_exposes_a_wrong_kernel_gets_the_next_one():
    call, twin = (case("gated_delta_rule", device="cpu") for _ in range(2))
    plant("gated_delta_rule", planted.forgetting_its_state)
    with warming_up(), pytest.warns(StruckWarning, match="states has"):
        get_kernel("gated_delta_rule")(**call)
    get_kernel("gated_delta_rule", "reference")(**twin)
    torch.testing.assert_close(call["states"], twin["states"], rtol=0, atol=0, equal_nan=True)


def test_the_commands_name_a_struck_spec(kernelcat, monkeypatch, tmp_path):
    pytest.importorskip("transformers")
    plant("mamba2", planted.a_twentieth_off)
    (tmp_path / "config.json").write_text(json.dumps(_CONFIGS["mamba"]))
    monkeypatch.setattr(doctor, "examine", lambda *_: Finding("works", []))
    with pytest.warns(StruckWarning), mock.patch("torch.cuda.is_available", lambda: False):
        runs = [kernelcat(f"warm-up --model {tmp_path}")]
    runs += [kernelcat(line) for line in ("doctor", f"explain --model {tmp_path}", "explain mamba2")]
    assert all("struck" in run.prose and "differs from the reference" in run.prose for run in runs)
    assert runs[1].status == 1 and kernelcat("warm-up --heads 4").status == 2
