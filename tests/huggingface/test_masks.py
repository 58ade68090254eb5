"""The mask function and the attention function alone, against transformers' own dense masks."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from transformers import StaticCache
from transformers import masking_utils as hf

from kernelcat import batch_invariant, get_kernel
from kernelcat.layers.huggingface.forward import attention_forward
from kernelcat.layers.huggingface.masks import make_mask
from kernelcat.layers.huggingface.patterns import Pattern, recognise
from tests.huggingface.models import PADDINGS, TOKENS, assert_close, generated, tiny
from tests.support import DEVICE

IDS = torch.tensor([[0, 0, 1, 1, 1, -1]], device=DEVICE)
UNKNOWN = {
    "strictly causal": lambda b, h, q, k: k < q,
    "reversed": lambda b, h, q, k: q <= k,
    "shifted": lambda b, h, q, k: k <= q - 1,
    "late queries": lambda b, h, q, k: q >= 2,
    "every other key": hf.and_masks(hf.causal_mask_function, lambda b, h, q, k: k % 2 == 0),
    "by a torch function": lambda b, h, q, k: torch.le(k, q + 1),
    "two windows": hf.and_masks(hf.sliding_window_causal_mask_function(2), hf.sliding_window_overlay(4)),
    "a window alone": hf.sliding_window_overlay(2),
    "a two-sided window": hf.sliding_window_bidirectional_mask_function(1),
    "image blocks": hf.or_masks(hf.causal_mask_function, hf.blockwise_overlay(IDS)),
    "causal in a table": lambda b, h, q, k: IDS[b, k] <= IDS[b, q],
}


def assert_applies(mask_function, batch, queries, keys, **arguments):
    """Every query gets what the dense mask gives it, padding included."""
    arguments |= {"mask_function": mask_function, "device": DEVICE}
    seen = hf.sdpa_mask(batch, queries, keys, allow_is_causal_skip=False, **arguments)
    q, k, v = (torch.randn(batch, 2, tokens, 16, device=DEVICE) for tokens in (queries, keys, keys))
    weights = (q @ k.mT / 4).masked_fill(~seen, -torch.inf).softmax(-1).nan_to_num()
    out, _ = attention_forward(torch.nn.Module(), q, k, v, make_mask(batch, queries, keys, **arguments))
    assert_close(out.transpose(1, 2), weights @ v)


@st.composite
def padding_rows(draw, tokens):
    start, end = sorted(draw(st.tuples(*[st.sampled_from([0, tokens, tokens]) | st.integers(0, tokens)] * 2)))
    hole = draw(st.none() | st.none() | st.integers(0, tokens))
    return [start <= place < end and place != hole for place in range(tokens)]


@pytest.mark.long
@settings(max_examples=250, deadline=None, derandomize=True, database=None)
@given(st.data(), st.integers(0, 9), st.integers(1, 7), st.sampled_from([0, 0, 3]), st.integers(1, 5))
def test_ranges_equal_the_dense_mask(data, past, queries, room, size):
    rows = data.draw(st.none() | st.lists(padding_rows(past + queries), min_size=2, max_size=2))
    padding = None if rows is None else torch.tensor(rows, device=DEVICE)
    origins = torch.zeros(2, dtype=torch.long, device=DEVICE) if rows is None else (padding.cumsum(1) == 0).sum(1)
    functions = [hf.causal_mask_function, hf.bidirectional_mask_function, hf.sliding_window_causal_mask_function(size)]
    function = data.draw(st.sampled_from([*functions, hf.chunked_causal_mask_function(size, origins)]))
    dropped = data.draw(st.just(0) | st.integers(0, past))
    q_offset = torch.tensor(past, device=DEVICE) if data.draw(st.booleans()) else past
    keys = past - dropped + queries + room
    assert_applies(function, 2, queries, keys, q_offset=q_offset, kv_offset=dropped, attention_mask=padding)


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_function_is_evaluated_and_not_guessed_at(name):
    assert recognise(UNKNOWN[name]) is None
    assert_applies(UNKNOWN[name], 1, 6, 6)


def test_a_function_is_known_by_its_meaning():
    assert recognise(hf.and_masks(lambda b, h, q, k: k <= q, hf.sliding_window_overlay(7))) == Pattern(True, 7)


def test_queries_beyond_the_keys():
    assert_applies(hf.causal_mask_function, 1, 4, 5, q_offset=3)


def test_a_model_that_computes_with_its_mask_finds_the_eager_one():
    sizes, arguments = (3, 13, 13), {"attention_mask": PADDINGS["left"].bool(), "device": DEVICE}
    eager = hf.eager_mask(*sizes, **arguments)
    uses = [lambda m: eager + m, lambda m: m * 2, lambda m: m[:, 0], lambda m: m == 0, lambda m: torch.cat([m, m], 1)]
    for use in [*uses, lambda m: m.to(torch.float64), lambda m: m.transpose(2, 3), lambda m: torch.tensor(m.size())]:
        assert torch.equal(use(make_mask(*sizes, **arguments)), use(eager))

    mask, (q, k, v) = make_mask(*sizes, **arguments), torch.randn(3, 3, 2, 13, 16, device=DEVICE)
    mask[..., :-1] = -torch.inf
    assert_close(attention_forward(torch.nn.Module(), q, k, v, mask)[0][:, -1], v[:, :, -1])


def test_a_mask_moves_to_another_device_as_ranges():
    moved = make_mask(3, 13, 13, attention_mask=PADDINGS["left"].bool(), device=DEVICE).to("meta", non_blocking=True)
    assert moved.calls[0]["kv_ranges"].is_meta
    assert moved.as_tensor().is_meta


@pytest.mark.long
@pytest.mark.parametrize("family", ["gemma2", "llama4_text"])
def test_the_common_cases_need_no_dense_mask(family, calls):
    model = tiny(family)
    for padding in PADDINGS.values():
        generated(model, padding, 2)
        model(TOKENS, padding, None, StaticCache(model.config, 32))
    model(TOKENS, position_ids=torch.arange(13, device=DEVICE)[None] % 8, use_cache=False)
    tables = [call[name] for _, call in calls for name in ("custom_mask", "relative_bias") if name in call]
    assert all(table.untyped_storage().nbytes() <= 3 * 32 for table in tables)

    calls.clear()
    generated(model, PADDINGS["left"], 2)
    assert len(calls) == 4
    assert not any("custom_mask" in call for _, call in calls)


@pytest.mark.parametrize("padding", PADDINGS)
def test_a_layer_only_takes_views(padding, monkeypatch):
    class Record(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            used.add(function.__name__)
            return function(*args, **kwargs or {})

    used, (q, k, v) = set(), torch.randn(3, 3, 2, 13, 16, device=DEVICE)
    mask = make_mask(3, 13, 13, attention_mask=PADDINGS[padding].bool(), device=DEVICE)
    monkeypatch.setattr("kernelcat.layers.huggingface.forward._attention", lambda q, k, v, **call: q)
    with Record():
        attention_forward(torch.nn.Module(), q, k, v, mask)
    assert {"transpose"} <= used <= {"transpose", "stride", "__get__", "add_"}


@pytest.mark.parametrize("padding", ["left", "right"])
def test_a_sink_for_each_query(padding):
    (q, k, v), sinks = torch.randn(3, 3, 2, 13, 16, device=DEVICE), torch.randn(3, 2, 13, 1, device=DEVICE)
    mask = {"attention_mask": PADDINGS[padding].bool(), "device": DEVICE}
    weights = torch.cat([q @ k.mT / 4 + hf.eager_mask(3, 13, 13, **mask), sinks], -1).softmax(-1)
    out, _ = attention_forward(torch.nn.Module(), q, k, v, make_mask(3, 13, 13, **mask), sinks=sinks)
    assert_close(out.transpose(1, 2), weights[..., :-1] @ v)


@pytest.mark.parametrize(
    ("module", "keywords", "visible"),
    [
        ({}, {}, 6),
        ({"is_causal": True}, {}, 3),
        ({"is_causal": True}, {"is_causal": False}, 6),
        ({"is_causal": True, "config": SimpleNamespace(is_decoder=False)}, {}, 6),
        ({"is_causal": True, "config": SimpleNamespace(is_causal=False)}, {}, 6),
        ({}, {"is_causal": True, "sliding_window": 2}, 2),
    ],
)
def test_without_a_mask_the_flags_decide(module, keywords, visible):
    q, v = torch.zeros(1, 1, 6, 16, device=DEVICE), torch.eye(6, 16, device=DEVICE)[None, None]
    out, _ = attention_forward(SimpleNamespace(**module), q, q, v, None, **keywords)
    assert out[0, 2].count_nonzero() == visible


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_an_additive_mask_leaves_no_nan_in_rows_that_see_nothing(dtype, monkeypatch):
    monkeypatch.setattr("kernelcat.layers.huggingface.forward._attention", get_kernel("attention.attention", "triton"))
    live, (q, k, v) = PADDINGS["left"].bool(), torch.randn(3, 3, 1, 13, 16, device=DEVICE).to(dtype)
    additive = hf.eager_mask(3, 13, 13, attention_mask=live, dtype=dtype, device=DEVICE)
    out, _ = attention_forward(torch.nn.Module(), q, k, v, additive)
    exact = (q.float() @ k.float().mT / 4 + additive).softmax(-1) @ v.float()
    assert out.isfinite().all()
    torch.testing.assert_close(out[live].float(), exact.transpose(1, 2)[live], atol=0.03, rtol=0)


def test_a_neighbours_padding_changes_no_bits_in_the_batch_invariant_mode():
    """A hole takes a custom mask, which the Hopper kernel declines."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, 1, n, 64, generator=generator).to(DEVICE, torch.bfloat16) for n in (3, 150, 150))
    padding, outputs = torch.ones(2, 150, dtype=torch.bool, device=DEVICE), []
    for has_hole in (False, True):
        padding[1, 70] = not has_hole
        mask = make_mask(2, 3, 150, q_offset=147, attention_mask=padding, device=DEVICE)
        assert ("custom_mask" in mask.calls[0]) == has_hole
        with batch_invariant():
            outputs.append(attention_forward(torch.nn.Module(), q, k, v, mask)[0])
    assert torch.equal(outputs[0][0], outputs[1][0]) and not torch.equal(outputs[0][1], outputs[1][1])


def test_a_compiled_layer_follows_the_batch_invariant_mode():
    """In that mode one kernel must serve every mask, since a neighbour's padding can change the mask's form."""
    specs, module, (q, k, v) = [], torch.nn.Module(), torch.randn(3, 1, 1, 8, 64, device=DEVICE).bfloat16()

    def backend(graph, _):
        specs.extend(node.kwargs["spec"] for node in graph.graph.nodes if "spec" in node.kwargs)
        return graph

    attend = torch.compile(attention_forward, backend=backend, fullgraph=True)
    attend(module, q, k, v)
    with batch_invariant():
        attend(module, q, k, v)
    attend(module, q, k, v)
    assert specs == [None, "unsplit"]
