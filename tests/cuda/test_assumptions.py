"""Where FlashInfer's kernels assume more than an op's contract, the adapters make up for it. Stand-ins play them."""

import sys
from types import SimpleNamespace

import pytest
import torch

from kernelcat import list_kernels
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.ops.merge.formula import merge_partials
from tests.paged import test_flashinfer as paged
from tests.support import DEVICE, case


def launcher(op, name="flashinfer"):
    [spec] = [spec for spec in list_kernels(f"attention.{op}", "cuda") if spec.name == name]
    return CATALOG.launcher(spec)


def merge_dropping_nan(outputs, lses):
    """In base 2. A part whose LSE is NaN counts as empty."""
    ln2 = torch.tensor(2.0).log()
    merged, lse = merge_partials(outputs.float(), lses.masked_fill(lses.isnan(), -torch.inf) * ln2)
    return merged.to(outputs.dtype), lse / ln2


@pytest.mark.parametrize("op", ["merge_state_triton", "merge_states"])
def test_a_merge_does_not_hide_nan_in_an_lse(op, monkeypatch):
    flashinfer = SimpleNamespace(
        merge_state=lambda *sides: merge_dropping_nan(torch.stack(sides[::2]), torch.stack(sides[1::2])),
        merge_states=lambda outputs, lses: merge_dropping_nan(outputs.movedim(1, 0), lses.movedim(1, 0)),
    )
    monkeypatch.setitem(sys.modules, "flashinfer", flashinfer)
    outputs = torch.tensor([1.0, 3.0], dtype=torch.float16, device=DEVICE)[:, None, None, None].repeat(1, 3, 1, 64)
    lses = torch.tensor([[0, 0, -torch.inf], [0, torch.nan, -torch.inf]], device=DEVICE)[..., None]
    arguments = (outputs, lses) if op == "merge_states" else (outputs[0], lses[0], outputs[1], lses[1])
    merged, _ = launcher(op)(*arguments)
    want = merged.new_tensor([2, torch.nan, 0])[:, None, None].expand(3, 1, 64)
    torch.testing.assert_close(merged, want, equal_nan=True)


@pytest.mark.parametrize(
    "values", [lambda k: k[..., 64:], lambda k: k[..., :512].clone(), lambda k: k.clone()[..., :512]]
)
def test_the_mla_launcher_refuses_values_that_it_would_not_read(values):
    call = case("decode_attention_fwd", heads=16, kv_heads=1, head_dim=576, v_dim=512, shared=True)
    call["o"].fill_(7)
    with pytest.raises(ValueError, match=r"v_buffer: expected k_buffer\[\.\.\., :512\]"):
        launcher("decode_attention_fwd", "flashinfer_mla")(**call | {"v_buffer": values(call["k_buffer"])})
    assert (call["o"] == 7).all()


@pytest.mark.parametrize("paddings", [(0, 64), (8, 8)], ids=["unequal", "not_whole_heads"])
def test_a_bound_xqa_launcher_serves_other_strides(paddings, monkeypatch):
    def xqa(k_cache, v_cache, **arguments):
        strides = [*(stride // 64 * 64 for stride in k_cache.stride()[:3]), 1]
        k, v = (cache.as_strided(cache.shape, strides) for cache in (k_cache, v_cache))
        paged._xqa(k_cache=k, v_cache=v, **arguments)

    paged.stand_in_for_flashinfer(monkeypatch, xqa, None, None)
    run, call = launcher("paged_attention", "xqa"), paged.three_decodes()
    padded = {
        name: torch.nn.functional.pad(call[name], (0, padding))[..., :64]
        for name, padding in zip(("k_cache", "v_cache"), paddings, strict=True)
    }
    assert torch.equal(run(**call | padded), run(**call))
