"""Loading FlashInfer's modules, with a stand-in for FlashInfer."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from kernelcat.kernels.cuda import extend, modules
from tests.support import case


@pytest.fixture
def getters(monkeypatch):
    getters = SimpleNamespace(get_batch_prefill_module=Mock(), get_cascade_module=Mock())
    monkeypatch.setattr(modules, "_failures", {})
    monkeypatch.setitem(sys.modules, "flashinfer.prefill", getters)
    monkeypatch.setitem(sys.modules, "flashinfer.cascade", getters)
    return getters


def test_a_failed_build_is_tried_once_and_reported_by_its_telling_line(getters):
    getters.get_cascade_module.side_effect = RuntimeError(
        "Ninja failed:\n[1/2] nvcc -c a.cu\nsh: nvcc: not found\nstop"
    )
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"^FlashInfer's merge module: RuntimeError: sh: nvcc: not found$"):
            modules.load_merge()
    assert getters.get_cascade_module.call_count == 1


@pytest.mark.parametrize(
    ("name", "needed", "merges"),
    [
        ("ragged", [(torch.bfloat16, False, False)], 1),
        ("logit_cap", [(torch.bfloat16, False, True)], 1),
        ("window", [(torch.bfloat16, True, False)], 0),
        ("skip_prefix", [(torch.bfloat16, False, False)], 0),
        ("e4m3_cache", [(torch.bfloat16, False, False), (torch.float8_e4m3fn, False, False)], 1),
    ],
)
def test_extend_loads_just_the_modules_of_its_call_without_reading_values(getters, name, needed, merges):
    for _ in range(2):
        extend.prepare(**case("extend_attention_fwd", name, "meta"))
    loaded = [call.args for call in getters.get_batch_prefill_module.call_args_list]
    assert [(kv_dtype, window, cap) for _, _, kv_dtype, *_, window, cap, _, _ in loaded] == needed
    assert getters.get_cascade_module.call_count == merges
