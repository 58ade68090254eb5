"""The flag, the entry point and the refusals."""

import sys
import types

import pytest
import torch

from kernelcat_entry_points import vllm as entry_point

SELECTIONS = {
    "nvfp4": {"kv_cache_dtype": "nvfp4"},
    "int8_per_token_head": {"kv_cache_dtype": "int8_per_token_head"},
    "bfloat16 cache under a float16 model": {"kv_cache_dtype": "bfloat16"},
    "heads of 1024": {"head_size": 1024},
    "heads of 512 in float32": {"head_size": 512, "dtype": torch.float32},
    "prefill context": {"use_pcp": True},
    "R-SWA": {"use_rswa": True},
    "sparse": {"use_mla": True, "use_sparse": True, "head_size": 576},
    "fp8_e5m2": {"use_mla": True, "kv_cache_dtype": "fp8_e5m2", "head_size": 576},
    "windows in MLA": {"use_mla": True, "has_sliding_window": True, "head_size": 576},
}
LAYERS = {"square root": {"use_alibi_sqrt": True}, "dual_chunk": {"dual_chunk_attention_config": {}}}
SPARSE = {
    "fp8_ds_mla": {"kv_cache_dtype": "fp8_ds_mla"},
    "nvfp4_ds_mla": {"kv_cache_dtype": "nvfp4_ds_mla"},
    "decode context": {"use_dcp": True},
    "VLLM_BATCH_INVARIANT": {"use_batch_invariant": True},
    "HiSparse": {"use_hisparse": True},
}


def test_the_flag_serves_both_kinds_of_layer_and_reaches_a_spawned_worker(in_vllm):
    names, pickled, _ = in_vllm.call("tests.engines.vllm.start_up:chosen", "kernelcat")
    assert names == ["KernelcatBackend", "KernelcatMLABackend", "KernelcatBackend"]
    # A spawned process unpickles its config before vLLM loads any plug-in.
    assert "name=KERNELCAT" in in_vllm.python("-c", f"import pickle; print('name=' + pickle.loads({pickled!r}).name)")


def test_an_engine_that_did_not_ask_imports_only_the_entry_point(in_vllm):
    invariant = {"VLLM_BATCH_INVARIANT": "1"}
    names, _, traces = in_vllm.call("tests.engines.vllm.start_up:chosen", "TRITON_ATTN", environment=invariant)
    assert names == ["TritonAttentionBackend"]
    assert sorted(traces) == ["kernelcat_entry_points", "kernelcat_entry_points.vllm"]
    assert "KERNELCAT" not in in_vllm.output


@pytest.fixture(scope="module")
def refusals(in_vllm):
    return in_vllm.call("tests.engines.vllm.start_up:refusals", SELECTIONS, LAYERS, SPARSE)


@pytest.mark.parametrize("setting", [*SELECTIONS, *LAYERS, *SPARSE])
def test_a_refusal_is_one_line_that_names_the_setting_and_what_to_use(refusals, setting):
    before, _, instead = refusals[setting].partition(": use ")
    assert "kernelcat does not serve" in before and setting in before
    assert "--" in instead and "\n" not in refusals[setting]


def test_a_cache_is_refused_also_in_a_layer_that_bypasses_vllms_selector(in_vllm):
    served, refused = ["auto", "fp8"], ["nvfp4", "int8_per_token_head", "fp8_per_token_head", "bfloat16"]
    found = in_vllm.call("tests.engines.vllm.start_up:refusals_without_the_selector", served + refused)
    assert [name for name, refusal in found.items() if refusal is None] == served
    assert all(found[name].startswith("kernelcat does not serve") and name in found[name] for name in refused)


def test_recurrent_layers_are_ours_only_if_the_target_chose_us_and_no_flag_asks_for_vllms_kernels(in_vllm):
    cases = {
        "chosen": ("KERNELCAT", None),
        "only for a draft": ("KERNELCAT", "eagle_head"),
        "not chosen": ("TRITON_ATTN", None),
        "a flag": ("KERNELCAT", None, "--gdn-prefill-backend", "triton"),
    }
    found = in_vllm.call("tests.engines.vllm.start_up:taken_over", cases)
    assert found == {"chosen": ["delta", "mamba"], "only for a draft": [], "not chosen": [], "a flag": ["mamba"]}
    assert "on vLLM's kernels, because of --gdn-prefill-backend" in in_vllm.output


def test_another_version_is_refused_only_when_we_are_asked_for(in_vllm):
    theirs, ours = in_vllm.call("tests.engines.vllm.start_up:on_another_version", "0.37.0")
    assert theirs is None and "vLLM 0.37.0: install vllm==0.36.0" in ours


@pytest.mark.parametrize("flags", [["--attention-backend", "KERNELCAT"], ["--attention_backend=kernelcat"]])
def test_a_version_that_takes_no_new_backends_starts_unless_we_are_asked_for(monkeypatch, flags):
    monkeypatch.setitem(sys.modules, "vllm", types.ModuleType("vllm"))
    monkeypatch.setattr(sys, "argv", ["vllm", "serve", "kernelcat"])
    entry_point.register()
    monkeypatch.setattr(sys, "argv", ["vllm", "serve", "model", *flags])
    with pytest.raises(SystemExit, match=r"install vllm==0\.36\.0"):
        entry_point.register()
