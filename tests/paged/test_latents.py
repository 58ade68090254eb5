"""MLA, whose values are a part of its keys. Most calls are those of the op's cases, so they compile nothing new."""

import math

import pytest
import torch

from tests.support import DEVICE, case, each_spec, faults_of, pinned, spec_of

each_hopper_kernel = pytest.mark.parametrize("name", ["hopper_mla", "hopper_mla_unsplit"])


def write_keys(call, request, positions, columns, value):
    cache, page = call["k_cache"], call["k_cache"].shape[1]
    code = torch.tensor(value).to(cache.dtype).view(torch.uint8 if cache.itemsize == 1 else torch.int16)
    pages = call["block_tables"][request, positions // page].long()
    cache.view(code.dtype)[pages, positions % page, :, columns] = code.item()


@each_spec("paged_attention")
@pytest.mark.parametrize(("name", "drafts"), [("mla_tree", 4), ("mla_tree", 40), ("mla_e4m3", 4), ("mla_e4m3", 12)])
def test_a_nan_in_a_draft_reaches_just_the_queries_that_see_it(kernel, name, drafts):
    """The drafts span two tiles of keys, and each sees itself and the first."""
    call = case("paged_attention", name, requests=[(126 + drafts, drafts)])
    tokens = torch.arange(drafts, device=DEVICE)
    call["position_offsets"][:] = tokens.clamp_max(1)
    call["tree_mask"][:] = (1 << tokens | 1).view(torch.int32).view(drafts, 2)
    write_keys(call, 0, 126 + tokens[1:3], slice(250, 256), math.nan)
    out = kernel(**call)
    assert out.isnan().flatten(1).float().mean(1).tolist() == [0, 1, 1] + [0] * (drafts - 3)
    assert not faults_of("paged_attention", call, out, call)


@each_spec("paged_attention")
@pytest.mark.parametrize("drafts", [2, 5])
def test_faint_keys_of_an_e4m3_latent_keep_their_weight(kernel, drafts):
    """One key in 16 is 13 nats ahead and has the value 0, so the result comes from weights that e4m3 rounds to 0."""
    keys = 4096 if DEVICE == "cuda" else 128
    call = case("paged_attention", "mla_fp8_queries", requests=[(keys, drafts)], sm_scale=1.25)
    positions = torch.arange(keys, device=DEVICE)
    write_keys(call, 0, positions, slice(512), 256.0)
    write_keys(call, 0, positions, slice(512, None), 0.0)
    write_keys(call, 0, positions[::16], slice(512), 0.0)
    write_keys(call, 0, positions[::16], slice(512, 513), 13.0)
    call["q"] = (torch.arange(576, device=DEVICE) == 512).float().expand(call["q"].shape).to(call["q"].dtype)
    want = torch.tensor(256 * 15 / (15 + math.exp(13)), device=DEVICE)
    assert torch.allclose(kernel(**call)[drafts - 1].float(), want, rtol=1e-2, atol=0)


@each_hopper_kernel
@pytest.mark.parametrize("drafts", [3, 9])
@pytest.mark.parametrize("factor", [2.0**-60, 2.0**60])
def test_split_keys_keep_values_that_fp16_cannot_hold(name, drafts, factor):
    """Partial results are kept in fp16. The scores stay as they are, so a power of two passes through exactly."""
    kernel, call = pinned(spec_of("paged_attention", name)), case("paged_attention", "mla", requests=[(900, drafts)])
    plain = kernel(**call)
    call["k_cache"] *= factor
    call["q"] /= factor
    assert torch.equal(kernel(**call), plain * factor)


@each_hopper_kernel
def test_split_keys_keep_the_precision_of_small_values_under_a_large_scale(name):
    call = case("paged_attention", "mla", requests=[(900, 3)], dtype=torch.float16, v_scale=2.0**14)
    call["k_cache"] *= 2.0**-14
    assert not faults_of("paged_attention", call, pinned(spec_of("paged_attention", name))(**call), call)


@each_hopper_kernel
def test_an_infinite_value_leaves_its_neighbours_right_or_nan(name):
    kernel = pinned(spec_of("paged_attention", name))
    call = case("paged_attention", "mla", requests=[(900, 1)], logit_cap=1.0)
    call["q"][..., 3] = 1
    write_keys(call, 0, torch.tensor([400], device=DEVICE), slice(3, 4), 1e30)
    want = pinned(spec_of("paged_attention", "unsplit"))(**call)[0, :, 4:].float()
    write_keys(call, 0, torch.tensor([400], device=DEVICE), slice(3, 4), math.inf)
    got = kernel(**call)[0, :, 4:].float()
    torch.testing.assert_close(got.where(~got.isnan(), want), want, atol=2e-3, rtol=2e-2)


@each_hopper_kernel
def test_several_latent_heads_are_merged_into_their_own_rows(name):
    shape = {"heads": 6, "kv_heads": 2, "head_dim": 320, "v_dim": 256, "requests": [(900, 25), (40, 1), (2000, 2)]}
    call = case("paged_attention", "mla", **shape, dtype=torch.float16, kv_dtype=torch.float8_e4m3fn)
    assert not faults_of("paged_attention", call, pinned(spec_of("paged_attention", name))(**call), call)
