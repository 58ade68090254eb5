"""The slots of recurrent states in a step, and what `accept` makes of them."""

import pytest
import torch

from kernelcat import check_indices
from kernelcat.layers import Attention, PagedBatch, StateCache
from kernelcat.layers.paged_batch import _spoil_shared
from kernelcat.layers.recurrent.base import state_arguments
from tests.support import DEVICE, ints


@pytest.fixture
def batch():
    return PagedBatch(torch.arange(64, device=DEVICE).view(4, 16), 4, max_requests=4, max_tokens=16)


@pytest.mark.parametrize("given", [list, ints], ids=["lists", "tensors"])
def test_slots_are_the_rows_unless_given_and_padding_has_none(batch, given):
    rows, prefix = given([3, -5, 0]), given([1, 0, 2])
    assert batch.decode(rows, prefix, pad_requests=4).state_slots.tolist() == [3, -1, 0, -1]
    step = batch.extend(rows, prefix, [2, 0, 3], state_slots=[7, 8, 9], save_at=[1, 1, 3], save_slots=given([5, 6, -1]))
    assert [step.state_slots.tolist(), step.save_slots.tolist()] == [[7, -1, 9], [5, -1, -1]]
    assert batch.verify(rows, prefix, 2, pad_requests=4).draft_slots.tolist() == [4, 5, -1, -1, 8, 9, -1, -1]


def test_a_slot_beyond_int32_does_not_wrap_into_the_cache(batch):
    assert batch.decode([0], [1], state_slots=[2**32 + 1]).state_slots.tolist() == [2**31 - 1]


def test_the_last_accepted_tokens_state_moves_to_the_requests_slot(batch):
    step = batch.verify(
        [2, 0, 1], [3, 5, 1], 3, [-1, 0, 0], state_slots=[7, 8, 9], draft_slots=torch.arange(9).view(3, 3)
    )
    sources, destinations = step.accept([[0, 2], [0, -1], [-1, -1]]).state_moves
    assert (sources.tolist(), destinations.tolist()) == ([2, 3, -1], [7, 8, 9])


@pytest.mark.parametrize("path", [[0, 2], [0, -1, 2]])
def test_a_chain_cannot_be_accepted_with_a_gap(batch, path):
    with pytest.raises(ValueError, match="accepted"):
        batch.verify([0], [3], 3).accept([path])
        check_indices(wait=True)


@pytest.mark.parametrize("path", [[2, 3], [0, 1, 2], [0, 3], [0, -1, 3], [0, 0], [0, 1, 3]], ids=str)
def test_only_a_path_from_a_root_of_the_tree_can_be_accepted(batch, path):
    with pytest.raises(ValueError, match="accepted"):
        batch.verify([0], [3], 4, [-1, 0, 0, 2]).accept([path])
        check_indices(wait=True)


def test_whatever_a_padding_request_accepts_moves_nothing(batch):
    step = batch.verify([1], [3], 4, [-1, 0, 0, 2], pad_requests=2)
    sources, destinations = step.accept([[0, 2, 3], [0, 0, 0]]).kv_moves
    assert (sources.tolist(), destinations.tolist()) == ([19, 21, 22, -1, -1, -1], [19, 20, 21, -1, -1, -1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda batch: batch.extend([1, 1], [0, 4], [4, 2]), "advance one state"),
        (lambda batch: batch.decode([0, 1], [3, 3], state_slots=[5, 5]), "advance one state"),
        (lambda batch: batch.verify([0], [3], 2, state_slots=[5]), "expected draft_slots"),
        (lambda batch: batch.draft([0], [3], 0, 2), "expected draft_slots"),
    ],
)
def test_steps_that_would_corrupt_a_state_are_refused_by_recurrent_layers(batch, make, message):
    step = make(batch)
    with pytest.raises(ValueError, match=message):
        state_arguments(step)


def test_commit_says_what_it_takes(batch):
    layer, step = Attention(32, 2, device=DEVICE), batch.verify([0], [3], 2, [-1, -1])
    with pytest.raises(TypeError, match=r"what step\.accept returns"):
        layer.commit(step.accept_moves([[1]]), layer.new_cache(16, 4))


@pytest.mark.parametrize("given", [list, ints], ids=["lists", "tensors"])
def test_a_saved_state_is_copied(given):
    pools = torch.arange(6.0, device=DEVICE).view(2, 3, 1, 1)
    StateCache(*pools).copy(given([2]), given([0]))
    assert pools.flatten().tolist() == [2, 1, 2, 5, 4, 5]


def test_only_requests_with_tokens_contend_for_a_slot(batch):
    assert batch.extend([1, 1], [0, 4], [4, 0]).state_slots.tolist() == [1, 1]
    slots, live = ints([1, 2, 1, 2, -1, -1]), ints([1, 1, 1, 0, 0, 0]).bool()
    assert _spoil_shared(slots, live).tolist() == [2**31 - 1, 2, 2**31 - 1, 2, -1, -1]
