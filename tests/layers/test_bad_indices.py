"""A bad index in a layer's call is an error, and leaves the other requests' rows right."""

import math

import pytest
import torch

from kernelcat import BadIndexError, check_indices
from kernelcat.layers import PagedStep, Rope
from tests.indices.reports import raising, reporting
from tests.layers.serving import PAGE, prompts, rope, standard
from tests.support import capture, ints


def two_requests(layer, **changes):
    """The arguments of a step in which two requests of three tokens have a page each."""
    lists = {"block_tables": [[1], [0]], "cu_seqlens_q": [0, 3, 6], "seq_lens": [3, 3], "positions": [0, 1, 2] * 2}
    lists |= {"slots": [4, 5, 6, 0, 1, 2], "requests": [0, 0, 0, 1, 1, 1], **changes}
    step = PagedStep(**{name: ints(x) for name, x in lists.items()}, page_size=PAGE, max_seqlen_q=3)
    return prompts([6])[0], step, layer.new_cache(2, PAGE)


def assert_spoilt(got, clean, rows):
    clean[rows] = math.nan
    torch.testing.assert_close(got, clean, equal_nan=True)


def test_a_step_that_is_longer_than_the_rope_table_is_an_error():
    layer, _ = standard(rope=Rope(rope().table[:16]))
    with raising("write_paged_kv: positions: "):
        layer(prompts([24])[0])
    assert layer(prompts([16])[0]).isfinite().all()


@pytest.mark.parametrize("slot", [2, -2, 2**32])
def test_a_lora_slot_that_does_not_exist_is_reported(slot):
    layer, _ = standard()
    layer.reserve_adapters(2, 4)
    call, adapters = two_requests(layer), ints([1, slot], torch.int64)
    # Compiled, the layer cannot look at the slots even on the CPU.
    run = torch.compile(layer, fullgraph=True, backend="eager") if adapters.is_cpu else layer
    with torch.no_grad(), reporting("Attention: adapters"):
        got = run(*call, adapters=adapters)
    assert_spoilt(got, layer(*call, adapters=[1, -1]), slice(3, 6))


@pytest.mark.gpu
def test_a_replayed_layer_reports_its_lora_slot():
    layer, _ = standard()
    layer.reserve_adapters(2, 4)
    call, adapters = two_requests(layer), ints([1, -1])
    graph, got = capture(lambda: layer(*call, adapters=adapters))
    adapters[1] = 2
    graph.replay()
    with pytest.raises(BadIndexError, match=r"^Attention: adapters: "):
        check_indices(wait=True)
    assert_spoilt(got, layer(*call, adapters=[1, -1]), slice(3, 6))


@pytest.mark.parametrize(
    ("causal", "name", "values", "rows"),
    [
        (True, "requests", [0, 0, 0, 1, 2, -1], slice(4, 6)),
        (True, "positions", [0, 1, 2, 0, 4, -1], slice(4, 6)),
        (False, "seq_lens", [3, 5], slice(3, 6)),
        (True, "block_tables", [[1], [2]], slice(3, 6)),
        (True, "block_tables", [[1], [-1]], slice(3, 6)),
    ],
)
def test_a_list_of_keys_stays_within_its_requests_pages(causal, name, values, rows):
    layer, _ = standard(hook=lambda call: call.run_on(ints([[0, 1, 4]] * 6)), causal=causal)
    with reporting(f"PagedStep: {name}"):
        got = layer(*two_requests(layer, **{name: values}))
    assert_spoilt(got, layer(*two_requests(layer)), rows)


def test_bad_offsets_are_blamed_and_not_the_positions_that_follow_from_them():
    layer, _ = standard(hook=lambda call: call.run_on(ints([[0]] * 6)))
    with reporting("PagedStep: cu_seqlens_q"):
        assert layer(prompts([6])[0], cu_seqlens=ints([1, 3, 6]), max_seqlen=6).isnan().all()


@pytest.mark.parametrize("offsets", [[1, 3, 6], [0, 7, 6], [0, -1, 6], [0, 3, 7]])
@pytest.mark.parametrize("hook", [None, lambda call: call.run_on(ints([[0]] * 6))], ids=["plain", "listed"])
def test_bad_offsets_without_a_cache_are_an_error(offsets, hook):
    layer, _ = standard(hook=hook)
    layer.reserve_adapters(1, 4)
    with raising(r"cu_seqlens_[qk]: "):
        layer(prompts([6])[0], cu_seqlens=ints(offsets), max_seqlen=6, adapters=[0, -1])
