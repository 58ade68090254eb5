"""`warm_up` and its command."""

import pytest
import torch

from kernelcat import warm_up
from kernelcat.inventory.cli.shapes import dtype_named
from kernelcat.serving.warm_up import DryRun
from tests.support import DEVICE, python

E4M3 = torch.float8_e4m3fn


@pytest.mark.long
@pytest.mark.parametrize("models", ["gpt_oss"] if DEVICE == "cpu" else ["llama", "gpt_oss", "fp8", "mla"])
def test_nothing_compiles_afterwards(models):
    done = python("-m", "tests.inventory.warmed", *models.split())
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.long
@pytest.mark.parametrize("scenario", ["serving", "drafting"])
def test_the_steps_of_a_paged_batch_compile_nothing_afterwards(scenario):
    done = python("-m", "tests.inventory.warmed_steps", scenario)
    assert done.returncode == 0, done.stderr[-3000:]


def test_the_compared_batches_launch_every_kernel_that_a_servers_do():
    done = python("-m", "tests.inventory.reached")
    assert done.returncode == 0, done.stderr[-3000:]


def test_an_engines_own_caches_and_table_are_left_as_they_are():
    caches, table = torch.randn(2, 3, 5, 16, 2, 32, device=DEVICE).half(), torch.full((2, 64), -7, device=DEVICE)
    before = caches.clone()
    ops = ["move_paged_kv", "fill_paged_metadata"]
    warm_up(4, 2, 32, ops=ops, caches=tuple(caches), req_to_token=table, whole_pages=False, index_dtype=torch.int64)
    assert torch.equal(caches, before) and (table == -7).all()


@pytest.fixture
def calls(monkeypatch):
    """The last call that a warm-up makes of each op."""
    made, plain = {}, DryRun.check

    def noting(stage, op, call):
        made[op.short_name] = call
        plain(stage, op, call)

    monkeypatch.setattr(DryRun, "check", noting)
    return made


def test_an_option_reaches_every_op_that_has_it_under_that_ops_name(calls):
    options = {"window_left": 31, "logit_cap": 5.0, "return_lse": True, "causal": False, "k_scale": 0.5}
    specs = warm_up(4, 2, 32, kv_dtype=E4M3, cos_sin=torch.zeros(9, 32), device="cpu", **options)
    assert [spec.op for spec in specs.values()] == [f"attention.{name}" for name in calls] == list(specs)
    assert options.items() <= calls["paged_attention"].items()
    extend = calls["extend_attention_fwd"]
    assert (extend["sliding_window_size"], extend["is_causal"], extend["k_buffer"].dtype) == (31, False, E4M3)
    assert extend["lse_extend"].shape == extend["q_extend"].shape[:2]
    assert (calls["decode_attention_fwd"]["logit_cap"], calls["context_attention_fwd"]["is_causal"]) == (5.0, False)
    assert calls["write_paged_kv"]["positions"].dtype == torch.int64
    assert "k_scale" not in calls["attention"]


@pytest.mark.parametrize(
    "options",
    [
        {"tree_mask": torch.ones(7, 2, dtype=torch.int32), "position_offsets": torch.ones(7, dtype=torch.int64)},
        {"custom_mask": torch.ones(5, 1, 3, 9, dtype=torch.bool), "relative_bias": torch.ones(1, 4, 3, 9)},
        {"kv_dtype": torch.uint8, "kv_layout": "HND", "layout": "HND", "page_size": 5},
        {"window_left": 8, "sink_tokens": 2, "cache_capacity": 16, "cache_indirection": torch.ones(3, 4).int()},
        {"v_dim": 16, "shared_kv": True, "k": torch.ones(3, 2, 32).bfloat16(), "out": torch.ones(3, 4, 16)},
        {
            "q_ranges": torch.ones(5, 2).int(),
            "out_block_scales": torch.ones(3, 4, 2).to(E4M3),
            "out_dtype": torch.uint8,
        },
    ],
    ids=lambda options: next(iter(options)),
)
def test_tensors_from_any_batch_give_well_formed_calls(calls, options):
    ops = ["fill_paged_metadata", "move_paged_kv", "paged_attention", "write_paged_kv", "attention"]
    warm_up(4, 2, 32, ops=ops, device="cpu", **options)
    dtypes = {name: value.dtype for call in calls.values() for name, value in call.items() if torch.is_tensor(value)}
    assert all(dtypes[name] == value.dtype for name, value in options.items() if torch.is_tensor(value))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"window": 4}, "window is an argument of none of"),
        ({"alibi_slopes": torch.ones(4), "ops": ["decode_attention_fwd"]}, "alibi_slopes is an argument of none"),
        ({"max_seqlen_q": 4}, "max_seqlen_q follows from"),
        ({"ops": ["apply_rope"]}, "ops: expected some of paged_attention"),
        ({"ops": "attention"}, "got the string"),
        ({"page_size": 0}, "page_size: expected a positive integer"),
        ({"dtype": "bf16"}, "dtype: expected a torch.dtype"),
        ({"sinks": torch.ones(3)}, "paged_attention: sinks"),
        ({"branches": 0}, "branches: expected a positive integer"),
        ({"caches": torch.ones(2, 1, 16, 2, 32)}, "caches: expected a tuple of k_cache, v_cache"),
        ({"caches": [torch.ones(1, 16, 2, 32, device="meta")]}, "caches: expected tensors on cpu"),
        ({"caches": [torch.ones(1, 16, 2, 32)], "ops": ["attention"]}, "move_paged_kv is not among the ops"),
        ({"caches": [torch.ones(16, 2, 32)]}, "move_paged_kv: k_cache"),
    ],
)
def test_a_mistake_is_refused(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        warm_up(4, 2, 32, device="cpu", **change)


@pytest.mark.parametrize(("word", "dtype"), [("int8", torch.int8), ("nvfp4", torch.uint8)])
def test_the_default_ops_are_those_that_take_the_cache(calls, word, dtype):
    warm_up(4, 2, 32, kv_dtype=dtype_named(word), device="cpu")
    assert [calls[op]["k_cache"].dtype for op in ("paged_attention", "write_paged_kv", "move_paged_kv")] == [dtype] * 3
    assert "attention" in calls and "decode_attention_fwd" not in calls


def test_the_command_passes_its_options_on(kernelcat, calls):
    line = "warm-up --heads 4 --kv-heads 2 --head-dim 64 --dtype fp16 --op decode_attention_fwd"
    run = kernelcat(f"{line} --sinks bf16 --option logit_cap=2.0,slot_dtype='int32'")
    call = calls["decode_attention_fwd"]
    assert [call[name].dtype for name in ("q", "sinks", "kv_indices")] == [torch.half, torch.bfloat16, torch.int32]
    assert call["logit_cap"] == 2.0
    assert run.status == (2 if DEVICE == "cpu" else 0)
    assert "needs a GPU" in run.err if DEVICE == "cpu" else "decode_attention_fwd: triton/portable" in run.out
    assert kernelcat(f"{line} --option bogus=1").status == 2
