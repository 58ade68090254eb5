"""Masks that become windows and key bounds: they equal transformers' dense ones, and never build one."""

import itertools
from collections import Counter
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from transformers import masking_utils as hf

from kernelcat import get_kernel
from kernelcat.layers.huggingface import forward
from kernelcat.layers.huggingface.forward import attention_forward
from kernelcat.layers.huggingface.masks import make_mask
from tests.huggingface.models import PADDINGS, TOKENS, assert_close, assert_like_eager, generated, image_prompt, tiny
from tests.huggingface.test_masks import assert_applies, padding_rows
from tests.support import DEVICE

CAUSAL, ALL = hf.causal_mask_function, hf.bidirectional_mask_function


def uneven_window(left, right):
    def sees(b, h, q, k):
        behind = q - k
        return ((behind >= 0) & (behind < left)) | ((behind < 0) & (-behind < right))

    return sees


def two_chunks(size):
    def sees(b, h, q, k):
        behind = torch.div(q, size, rounding_mode="trunc") - torch.div(k, size, rounding_mode="trunc")
        return (behind >= 0) & (behind <= 1)

    return sees


def functions(size, labels):
    """The forms that transformers' models use. `labels [batch, tokens]` are -1 for text, and number the images."""
    images, window = hf.blockwise_overlay(labels), hf.sliding_window_causal_mask_function(size)
    prefixes, is_text = (labels >= 0).sum(1), labels < 0
    return {
        "two-sided window": hf.sliding_window_bidirectional_mask_function(size),
        "uneven window": hf.and_masks(ALL, uneven_window(size, 3)),
        "window or distance": hf.or_masks(window, lambda b, h, q, k: abs(q - k) < size),
        "images": hf.or_masks(CAUSAL, images),
        "images within a window": hf.and_masks(hf.or_masks(CAUSAL, images), hf.sliding_window_overlay(size)),
        "images beyond a window": hf.or_masks(window, images),
        "prefix": hf.or_masks(CAUSAL, lambda b, h, q, k: k < prefixes[b]),
        "prefix and a window": hf.or_masks(window, hf.and_masks(CAUSAL, lambda b, h, q, k: k - 1 < size)),
        "endless prefix": hf.or_masks(window, hf.and_masks(CAUSAL, lambda b, h, q, k: k < float("inf"))),
        "everything": hf.or_masks(CAUSAL, lambda *_: torch.tensor(True)),
        "chains in any order": hf.and_masks(ALL, hf.packed_sequence_mask_function(labels)),
        "chunks": hf.chunked_causal_mask_function(size, prefixes),
        "two chunks": hf.and_masks(ALL, two_chunks(size)),
        "only text": hf.and_masks(CAUSAL, lambda b, h, q, k: is_text[b, k]),
        "itself": hf.and_masks(ALL, lambda b, h, q, k: q == k),
        "later keys": hf.and_masks(ALL, lambda b, h, q, k: k - size > q),
    }


NAMES = list(functions(1, torch.zeros(1, 1)))


def tracing(traced):
    return mock.patch("kernelcat.layers.huggingface.bounds.is_tracing", lambda _: traced)


def no_dense_mask():
    return mock.patch("kernelcat.layers.huggingface.masks.sdpa_mask", side_effect=AssertionError("a dense mask"))


def label_rows(data, tokens):
    rows = data.draw(st.lists(st.lists(st.integers(-1, 1), min_size=tokens, max_size=tokens), min_size=2, max_size=2))
    labels = torch.tensor(rows, device=DEVICE)
    return labels.sort().values if data.draw(st.booleans()) else labels


@pytest.mark.long(workers=2)  # more would wait for the same kernels
@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.data(), st.integers(0, 6), st.integers(1, 7), st.sampled_from([0, 0, 3]), st.integers(1, 4), st.booleans())
def test_bounds_equal_the_dense_mask(name, data, past, queries, room, size, traced):
    rows = data.draw(st.none() | st.lists(padding_rows(past + queries), min_size=2, max_size=2))
    dropped = data.draw(st.just(0) | st.integers(0, past))
    step = {
        "attention_mask": None if rows is None else torch.tensor(rows, device=DEVICE),
        "q_offset": torch.tensor(past, device=DEVICE) if data.draw(st.booleans()) else past,
        "kv_offset": dropped,
    }
    function = functions(size, label_rows(data, past + queries + room))[name]
    with tracing(traced), no_dense_mask():
        assert_applies(function, 2, queries, past - dropped + queries + room, use_vmap=True, **step)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("everything", "two chunks")])
@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(st.data(), st.integers(1, 4), st.booleans())
def test_packed_sequences_with_each_form(name, data, size, traced):
    steps = data.draw(st.lists(st.sampled_from([1, 1, 1, -2, 0, 3]), min_size=18, max_size=18))
    positions = torch.tensor(steps, device=DEVICE).view(2, 9).cumsum(1) % 9
    sequences = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(1)
    function = functions(size, label_rows(data, 9))[name]
    if hasattr(hf, "remap_positions_for_packed_sequence"):
        function = hf.remap_positions_for_packed_sequence(function, positions)
    with tracing(traced), no_dense_mask():
        assert_applies(hf.and_masks(function, hf.packed_sequence_mask_function(sequences)), 2, 9, 9, use_vmap=True)


@pytest.mark.parametrize("traced", [False, True])
def test_images_that_are_added_after_the_packing(traced):
    """That is the order of transformers 5.17."""
    sequences, labels = torch.tensor([[[0, 0, 0, 1, 1, 1, 1]], [[-1, 0, 0, 0, -1, 1, 1]]], device=DEVICE)
    packed = hf.and_masks(CAUSAL, hf.packed_sequence_mask_function(sequences))
    with tracing(traced), no_dense_mask():
        assert_applies(hf.or_masks(packed, hf.blockwise_overlay(labels)), 1, 7, 7)


@pytest.mark.parametrize(
    "function",
    [
        lambda b, h, q, k: abs(q - k) > 1,
        lambda b, h, q, k: (q - k) % 2 == 0,
        lambda b, h, q, k: 2 * k <= q,
        lambda b, h, q, k: k <= q - 0.5,
        lambda b, h, q, k: k + k <= q,
        lambda b, h, q, k: (k == q) | (k == q - 2) | (k == q - 4),
        lambda b, h, q, k: torch.eye(6, dtype=torch.bool, device=DEVICE).flip(0)[q, k],
    ],
)
def test_a_function_with_no_such_form_is_dense(function):
    assert make_mask(1, 6, 6, mask_function=function, device=DEVICE).calls[0]["custom_mask"].shape == (1, 1, 6, 6)
    assert_applies(function, 1, 6, 6)


class Watch(TorchFunctionMode):
    """Notes the largest storage that any function returns, and counts the functions that would wait for a GPU."""

    def __init__(self):
        self.largest, self.waits = 0, Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.__name__ in ("tolist", "item", "nonzero", "cpu", "unique", "__bool__", "__int__", "__index__"):
            self.waits[function.__name__] += 1
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_memory_is_linear_and_there_is_at_most_one_wait(name, traced, padded):
    tokens = 4096
    places = torch.arange(tokens, device=DEVICE)[None]
    function = functions(100, torch.where(places % 512 < 256, places // 512, -1))[name]
    live = places >= 10 if padded else None
    with tracing(traced), Watch() as watch:
        make_mask(1, tokens, tokens, mask_function=function, attention_mask=live, use_vmap=True, device=DEVICE)
    assert tokens <= watch.largest <= 32 * tokens
    assert watch.waits.total() <= (0 if traced else 1)


def test_a_two_sided_window_without_padding_is_two_options_and_no_wait():
    with Watch() as watch:
        mask = make_mask(2, 9, 9, mask_function=hf.sliding_window_bidirectional_mask_function(3), device=DEVICE)
    assert mask.calls == [{"causal": False, "window_left": 3, "window_right": 3}]
    assert not watch.waits


@pytest.mark.parametrize("sinks", ["s_aux", "sinks"])
@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_a_sink_counts_once_over_images_that_lie_apart(sinks, backend, monkeypatch):
    monkeypatch.setattr(forward, "_attention", get_kernel("attention.attention", backend))
    labels = torch.tensor([[0, 0, -1, -1, -1, 0, 0, -1]], device=DEVICE)
    mask = {"mask_function": functions(2, labels)["images beyond a window"], "device": DEVICE}
    (q, k, v), heads = torch.randn(3, 1, 2, 8, 16, device=DEVICE), torch.randn(2, device=DEVICE)
    column = heads[None, :, None, None].expand(1, 2, 8, 1)
    weights = torch.cat([q @ k.mT / 4 + hf.eager_mask(1, 8, 8, **mask), column], -1).softmax(-1)
    ours = make_mask(1, 8, 8, **mask)
    assert len(ours.calls) == 3
    out, _ = attention_forward(torch.nn.Module(), q, k, v, ours, **{sinks: heads if sinks == "s_aux" else column})
    assert_close(out.transpose(1, 2), weights[..., :-1] @ v)


@pytest.mark.parametrize("keyword", ["offsets", "position_bias"])
@pytest.mark.parametrize("padding", ["left", "right"])
@pytest.mark.parametrize("name", ["causal", "two-sided window", "images", "chains in any order"])
def test_a_layers_offsets_or_bias_apply_beside_the_mask(name, padding, keyword, calls):
    labels = torch.tensor([[-1, 0, 0, 0, -1, -1, 1, 1, 1, 1, -1, -1, -1]] * 3, device=DEVICE)
    mask = {"mask_function": functions(2, labels).get(name, CAUSAL), "attention_mask": PADDINGS[padding].bool()}
    mask |= {"use_vmap": name != "causal", "device": DEVICE}
    (q, k, v), bias = torch.randn(3, 3, 2, 13, 16, device=DEVICE), torch.randn(1, 2, 13, 13, device=DEVICE)
    seen, keywords = hf.sdpa_mask(3, 13, 13, allow_is_causal_skip=False, **mask), {"position_bias": bias}
    if keyword == "offsets":
        offsets = torch.tensor([0, 8, 13, 26, 28, 39], device=DEVICE)
        sequences = torch.repeat_interleave(offsets.diff()).view(3, 1, 13)
        seen, bias = seen & (sequences[..., None] == sequences[:, :, None]), 0
        keywords = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    out, _ = attention_forward(torch.nn.Module(), q, k, v, make_mask(3, 13, 13, **mask), **keywords)
    want, asks = (q @ k.mT / 4 + bias).masked_fill(~seen, -torch.inf).softmax(-1) @ v, seen[:, 0].any(-1)
    assert_close(out[asks], want.transpose(1, 2)[asks])
    if keyword == "offsets" and name != "chains in any order":
        assert_no_tables(calls)


def assert_no_tables(calls):
    assert calls
    assert not [name for _, call in calls for name in ("custom_mask", "relative_bias", "key_order") if name in call]


@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize("family", ["modernbert", "embedding_gemma"])
def test_encoders_with_two_sided_windows(family, padding, calls):
    mask = PADDINGS[padding or "none"]
    with no_dense_mask():
        assert_like_eager(family, lambda model: model(TOKENS, attention_mask=padding and mask)[0][mask.bool()])
    assert_no_tables(calls)
    assert any(call.get("window_right", 0) == call.get("window_left") == 2 for _, call in calls)


# transformers cannot run PaliGemma 2 on a static cache, with any attention.
@pytest.mark.parametrize(
    ("family", "cache"), [*itertools.product(["gemma3", "paligemma"], ["dynamic", "static"]), ("paligemma2", "dynamic")]
)
def test_image_spans_and_prefixes(family, cache, calls):
    tokens, images = image_prompt(family)
    with no_dense_mask():
        assert_like_eager(
            family, lambda m: generated(m, PADDINGS["left"], 2, tokens, cache_implementation=cache, **images)
        )
    assert_no_tables(calls)
    assert any("key_bounds" in call for _, call in calls)

    # The control: a causal mask gives other logits.
    model, causal = tiny(family), images | {"token_type_ids": torch.full_like(tokens, int(family != "gemma3"))}
    assert not torch.allclose(model(tokens, **images).logits, model(tokens, **causal).logits, atol=1e-2)


def test_a_prefix_with_padding_on_the_right_that_has_its_label(calls):
    tokens, images = image_prompt("paligemma")
    mask = PADDINGS["right"]
    images["token_type_ids"] = (torch.arange(13, device=DEVICE) >= 6) * mask
    with no_dense_mask():
        assert_like_eager("paligemma", lambda model: model(tokens, attention_mask=mask, **images).logits)
    assert_no_tables(calls)


def test_images_in_packed_sequences(calls):
    tokens, images = image_prompt("gemma3")
    positions = torch.tensor([[*range(6), *range(7)]] * 3, device=DEVICE)
    with no_dense_mask():
        assert_like_eager(
            "gemma3", lambda model: model(tokens, position_ids=positions, use_cache=False, **images).logits
        )
    assert_no_tables(calls)


@pytest.mark.parametrize("family", ["modernbert", "gemma3"])
def test_on_the_triton_kernels(family, monkeypatch):
    monkeypatch.setattr(forward, "_attention", get_kernel("attention.attention", "triton"))
    tokens, images = image_prompt(family) if family == "gemma3" else (TOKENS, {})
    mask = PADDINGS["left"]
    assert_like_eager(family, lambda model: model(tokens, attention_mask=mask, **images)[0][mask.bool()])
