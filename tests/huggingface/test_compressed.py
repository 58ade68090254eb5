"""DeepSeek-V4. The tiny model has a sliding layer, one that selects 2 entries, and one that sees all complete ones."""

import itertools

import pytest
import torch
import transformers
from transformers import masking_utils as hf

from kernelcat import batch_invariant, get_kernel
from kernelcat.layers.huggingface import forward, selections
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.device import Device
from tests.huggingface.models import (
    COMPRESSED,
    PADDINGS,
    TEXT,
    TOKENS,
    assert_close,
    assert_like_eager,
    generated,
    tiny,
)
from tests.support import DEVICE, needs_transformers_5_27

V4 = "deepseek_v4"


@pytest.fixture
def no_dense_mask(monkeypatch):
    monkeypatch.delattr("kernelcat.layers.huggingface.masks.sdpa_mask")


def keys_read(call):
    """By each query, with the batch's rows end to end."""
    used = torch.arange(call["indices"].shape[1], device=DEVICE) < call["counts"][:, None]
    return (used & (call["indices"] >= 0)).sum(1).tolist()


def with_window(model, mask):
    """The logits under a 4-D mask, which later releases take only among the masks of each kind."""
    if hasattr(hf, "create_compression_mask"):
        mask = {"sliding_attention": mask, "compression": hf.create_compression_mask(model.config, TOKENS, None)}
    return model(TOKENS, mask).logits


def test_a_query_reads_only_its_window_and_its_entries(calls, sparse_calls, no_dense_mask):
    assert_like_eager(V4, lambda model: model(TOKENS).logits)
    ((_, sliding),), ((_, selected), (_, complete)) = calls, sparse_calls
    assert sliding["causal"] and sliding["window_left"] == 4
    assert selected["indices"].shape == (3 * 13, 5 + 2)
    assert keys_read(selected) == [min(n, 5) + min(n // 2, 2) for n in range(1, 14)] * 3
    assert keys_read(complete) == [min(n, 5) + n // 4 for n in range(1, 14)] * 3


@pytest.mark.parametrize("padding", ["left", "right", "holes"])
def test_a_padded_batch(padding, calls, sparse_calls, no_dense_mask):
    """Thanks to the sinks, even the tokens that see no key agree."""
    assert_like_eager(V4, lambda model: model(TOKENS, PADDINGS[padding]).logits)
    assert len(sparse_calls) == 2 and {qkv[1].shape[1] for qkv, _ in calls} == {13}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache, sparse_calls, no_dense_mask):
    if cache == "static":
        needs_transformers_5_27("has no static cache for compressed keys")
    assert_like_eager(V4, lambda model: generated(model, PADDINGS["left"], cache_implementation=cache))
    assert len(sparse_calls) == 2 * 4
    assert [keys_read(call)[0] for _, call in sparse_calls[-2:]] == [5 + 2, 5 + 16 // 4]


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("padding", [None, "holes"])
def test_a_prompt_in_parts_that_begins_before_the_first_entry(padding, static, no_dense_mask):
    def run(model):
        config, mask, logits = model.config, PADDINGS[padding or "none"], []
        cache = transformers.StaticCache(config, 32) if static else transformers.DynamicCache(config=config)
        for start, end in itertools.pairwise([0, 1, 3, 4, 11, 12, 13]):
            logits.append(model(TOKENS[:, start:end], mask[:, :end] if padding else None, None, cache).logits)
        return torch.cat(logits, 1)

    if static:
        needs_transformers_5_27("has no static cache for compressed keys")
    assert_like_eager(V4, run)


def test_positions_that_start_again_cut_the_window(sparse_calls, no_dense_mask):
    positions = torch.arange(13, device=DEVICE) % torch.tensor([[8], [13], [3]], device=DEVICE)
    assert_like_eager(V4, lambda model: model(TOKENS, position_ids=positions, use_cache=False).logits)
    assert len(sparse_calls) == 2


def test_offsets_of_packed_sequences_are_refused():
    offsets = torch.tensor([0, 8, 13], dtype=torch.int32)
    with pytest.raises(NotImplementedError, match="compresses their keys together"):
        tiny(V4)(TOKENS[:1], cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)


def test_a_mask_of_the_users_own(sparse_calls):
    torch.manual_seed(0)
    seen = torch.rand(3, 1, 13, 13).to(DEVICE) < 0.7
    additive = torch.where(seen, 0, torch.finfo(torch.float32).min)
    assert_close(with_window(tiny(V4), seen), with_window(tiny(V4, "eager"), additive))
    graded = additive + torch.randn_like(additive)
    assert_like_eager(V4, lambda model: with_window(model, graded))
    assert sparse_calls == []


def test_the_models_mask_after_a_change():
    def run(model):
        mask = hf.create_sliding_window_causal_mask(model.config, model.get_input_embeddings()(TOKENS), None, None)
        mask[..., 0] = 1.5
        return with_window(model, mask)

    assert_like_eager(V4, run)


def test_a_window_on_both_sides():
    assert_like_eager(V4, lambda model: model(TOKENS, PADDINGS["left"], is_causal=False).logits)


def test_the_batch_invariant_mode_keeps_the_dense_mask(sparse_calls):
    with batch_invariant():
        assert_like_eager(V4, lambda model: model(TOKENS[:1]).logits)
    assert sparse_calls == []


def test_on_the_triton_kernels(monkeypatch):
    monkeypatch.setattr(selections, "_sparse_attention", get_kernel("attention.sparse_attention", "triton"))
    assert_like_eager(V4, lambda model: generated(model, PADDINGS["left"][1:, 4:], 2, TOKENS[1:, 4:]))


@pytest.mark.parametrize("heads", [64, 128])
def test_kernels_accept_the_real_sizes(heads, monkeypatch):
    def decide(name):
        def attend(q, *args, **call):
            for sm in ("80", "90"):
                winners.add(
                    (name, sm, CATALOG.decide(CATALOG.op(name), (q, *args), call, device=Device.named(sm)).winner.label)
                )
            return torch.zeros_like(q)

        return attend

    winners, sparse, banded = set(), "attention.sparse_attention", "attention.attention"
    monkeypatch.setattr(selections, "_sparse_attention", decide(sparse))
    monkeypatch.setattr(forward, "_attention", decide(banded))
    real = {"head_dim": 512, "num_attention_heads": heads, "sliding_window": 128, "index_topk": 8 * heads}
    config = transformers.DeepseekV4Config(**TEXT | COMPRESSED | real)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="kernelcat", dtype="bfloat16")
    generated(model.eval().to(DEVICE), PADDINGS["left"], 2)
    kernels = [("80", "triton/portable"), ("90", "triton/hopper")]
    assert winners == {(name, *kernel) for name in (sparse, banded) for kernel in kernels}
