"""PagedBatch: its tables, and each kind of step run through the paged ops."""

import pytest
import torch

from kernelcat.layers import PagedBatch
from tests.indices.reports import reporting
from tests.layers.paged_server import MOVE, Server
from tests.support import DEVICE, tensor


@pytest.fixture
def batch():
    return PagedBatch(torch.arange(48, device=DEVICE).view(3, 16), 4, max_requests=4, max_tokens=12)


def listed(step, *names):
    return [getattr(step, name).tolist() for name in names]


def prefilled(server, lengths, room):
    histories = [server.tokens(length) for length in lengths]
    for row in range(len(lengths)):
        server.reserve(row, room)
    server(torch.cat(histories), server.batch.extend(range(len(lengths)), [0] * len(lengths), lengths))
    return histories


@pytest.mark.parametrize("given", [list, lambda values: torch.tensor(values, device=DEVICE)])
def test_a_padded_extend_step(batch, given):
    step = batch.extend(given([2, 1, 0]), given([3, 9, 0]), given([2, 0, 3]), pad_requests=4, pad_tokens=7)
    assert listed(step, "cu_seqlens_q", "seq_lens") == [[0, 2, 2, 5, 5], [5, 9, 3, 0]]
    assert listed(step, "positions", "requests") == [[3, 4, 0, 1, 2, 0, 0], [0, 0, 2, 2, 2, 0, 0]]
    assert step.slots.tolist() == [35, 36, 0, 1, 2, -1, -1]
    assert step.block_tables[:2, :2].tolist() == [[8, 9], [4, 5]]
    assert (step.max_seqlen_q, step.page_size, step.tree_mask) == (7, 4, None)
    assert batch.extend(given([2, 0]), given([3, 0]), given([2, 3])).max_seqlen_q == 3


def test_a_verify_step_and_its_moves(batch):
    step = batch.verify([2, -1], [3, 99], 4, [-1, 0, 0, 2])
    assert listed(step, "seq_lens", "positions") == [[7, 0], [3, 4, 4, 5, 0, 0, 0, 0]]
    assert listed(step, "position_offsets", "slots") == [[0, 1, 1, 2, 0, 0, 0, 0], [35, 36, 37, 38, -1, -1, -1, -1]]
    assert step.tree_mask[:4, 0].tolist() == [0b1, 0b11, 0b101, 0b1101]
    sources, destinations = step.accept_moves(torch.tensor([[0, 2, 3, -1]], device=DEVICE))
    assert (sources.tolist(), destinations.tolist()) == ([35, 37, 38, -1], [35, 36, 37, -1])
    assert batch.verify([2], [3], 4).positions.tolist() == [3, 4, 5, 6]


def test_every_step_lies_in_the_same_buffers(batch):
    def addresses(step):
        return [value.data_ptr() for value in vars(step).values() if isinstance(value, torch.Tensor)]

    first = batch.decode([0, 1], [5, 6], pad_requests=3)
    with torch.inference_mode():
        assert addresses(batch.extend([2], [1], [7])) == addresses(batch.draft([1], [2], 0, 2, 2)) == addresses(first)
    batch.decode([2], [8], pad_requests=3)
    assert listed(first, "seq_lens", "slots") == [[9, 0, 0], [40, -1, -1]]


def test_a_step_may_be_empty(batch):
    for step in (batch.extend([], [], []), batch.decode([], []), batch.verify([], [], 2, [-1, 0])):
        assert listed(step, "cu_seqlens_q", "seq_lens", "slots") == [[0], [], []]


@pytest.mark.parametrize(
    ("blamed", "call"),
    [
        ("requests", lambda b: b.decode([0] * 5, [0] * 5)),
        ("pad_requests", lambda b: b.decode([0, 1], [0, 0], pad_requests=1)),
        ("requests", lambda b: b.draft([0, 1], [0, 0], 0, 2, 3)),
        ("tokens", lambda b: b.verify([0, 1], [0, 0], 7)),
        ("pad_tokens", lambda b: b.extend([0], [0], [5], pad_tokens=4)),
        ("max_seqlen_q", lambda b: b.extend([0], [0], [5], max_seqlen_q=4)),
        ("counts", lambda b: b.extend([0, 1], [0, 0], [5, -1])),
        ("prefix_lens", lambda b: b.decode([0, 1], [3])),
        ("prefix_lens", lambda b: b.decode([0], [2.5])),
        ("prefix_lens", lambda b: b.decode([0], [-1])),
        ("rows", lambda b: b.decode([3], [0])),
        ("req_to_token", lambda b: b.decode([0], [16])),
        ("req_to_token", lambda b: b.draft([0], [11], 0, 2, 2)),
        ("step", lambda b: b.draft([0], [1], 2, 2)),
        ("parents", lambda b: b.verify([0], [1], 3, [-1, 0])),
        ("parents", lambda b: b.verify([0], [1], 3, [-1, 2, 0])),
        ("accepted", lambda b: b.verify([0], [1], 3).accept_moves(torch.zeros(2, 1, dtype=torch.int32))),
        (
            "branches",
            lambda b: PagedBatch(torch.arange(16)[None], 4, 2, 2, cache_capacity=8).fork_moves([0], [5], 2, 2),
        ),
        ("page_size", lambda b: PagedBatch(torch.zeros(1, 8, dtype=torch.int32), 0, 1, 1)),
        ("cache_capacity", lambda b: PagedBatch(torch.zeros(1, 8, dtype=torch.int32), 4, 1, 1, cache_capacity=9)),
    ],
)
def test_a_bad_step_raises_and_leaves_the_last_one_alone(batch, blamed, call):
    step = batch.verify([0], [1], 3)
    with pytest.raises(ValueError, match=rf"\b{blamed}: expected"):
        call(batch)
    assert listed(step, "seq_lens", "slots") == [[4], [1, 2, 3]]


@pytest.mark.parametrize(
    "call",
    [
        lambda b: b.decode([1, 0, 1], [5, 5, 5]),
        lambda b: b.extend([1, 1], [4, 0], [2, 5]),
        lambda b: b.verify([1, 1], [3, 5], 3),
        lambda b: b.draft([1, 1], [2, 2], 0, 2, 2),
        lambda b: PagedBatch(torch.arange(16, device=DEVICE).view(2, 8), 4, 2, 2, cache_capacity=8).decode(
            [1, 1], [0, 8]
        ),
    ],
)
def test_a_row_whose_entries_are_stored_twice_is_refused(batch, call):
    with pytest.raises(ValueError, match=r"^rows: expected .* two in the row 1"):
        call(batch)


def test_checking_finds_a_slot_that_two_rows_share(monkeypatch):
    monkeypatch.setenv("KERNELCAT_CHECK", "1")
    batch = PagedBatch(tensor([[0, 1, 2, 3], [0, 1, 4, 5], [0, 1, 2, 3]]), 2, 2, 2)
    with pytest.raises(ValueError, match="one slot for the rows 2 and 0"):
        batch.decode(tensor([2, 0]), tensor([3, 3]))
    assert batch.decode(tensor([1, 0]), tensor([3, 3])).slots.tolist() == [5, 3]


def test_a_page_that_was_evicted_is_not_forked():
    batch = PagedBatch(tensor([[-1, -1, -1, -1, 4, 5, 6, 7]]), 4, 2, 2)
    assert batch.fork_moves([0], [3], 1, 2)[0].tolist() == [-1, -1, -1]


@pytest.mark.parametrize(("blamed", "row", "prefix"), [("rows", 7, 2), ("prefix_lens", 0, -2), ("prefix_lens", 0, 13)])
def test_a_bad_request_that_the_host_cannot_see_is_not_forked(batch, monkeypatch, blamed, row, prefix):
    monkeypatch.setattr(batch, "_requests", lambda rows, prefix_lens, *_: (rows, prefix_lens))
    with reporting(f"PagedBatch.fork_moves: {blamed}"):
        sources, destinations = batch.fork_moves(tensor([row, 1]), tensor([prefix, 2]), 1, 2)
    assert (sources.tolist(), destinations.tolist()) == ([-1, -1, -1, 16, 17, -1], [-1, -1, -1, 20, 21, -1])


@pytest.mark.parametrize("index", [2, 2**63 - 1])
def test_a_token_that_the_request_lacks_is_not_accepted(batch, index):
    step = batch.verify([0, 1], [0, 0], 2)
    with reporting("PagedStep.accept_moves: accepted"):
        sources, destinations = step.accept_moves(tensor([[0, index], [1, -1]]))
    assert (sources.tolist(), destinations.tolist()) == ([0, -1, 17, -1], [0, -1, 16, -1])


def test_padding_and_a_later_chunk_may_repeat_a_row():
    server = Server(4, 1, 12)
    server.reserve(0, 12)
    tokens = server.tokens(9)
    step = server.batch.extend([0, 0, -1, 0, -1], [0, 2, 0, 5, 0], [5, 0, 0, 4, 0])
    server.check(server(tokens, step), tokens)
    assert server.batch.decode([-1, 0, -1], [9, 9, 9]).slots[::2].tolist() == [-1, -1]


@pytest.mark.parametrize("page", [1, 4])
def test_each_draft_branch_sees_the_prefix_and_itself(page):
    server, rows, lengths = Server(page, 2, 40), [0, 1], [7, 8]
    prefixes, drafts = prefilled(server, lengths, 40), server.tokens(2, 3, 3)  # request, branch, step
    MOVE(*server.caches, *server.batch.fork_moves(rows, lengths, 3, 3))
    for step in range(3):
        out = server(drafts[:, :, step].flatten(0, 1), server.batch.draft(rows, lengths, step, 3, 3))
        for row, got in enumerate(out):
            server.check(got[None], torch.cat([prefixes[row // 3], drafts[row // 3, row % 3, : step + 1]]))


def test_a_rejected_draft_overwrites_no_key_that_a_cyclic_cache_still_needs():
    server = Server(4, 1, 8, window_left=5, longest=40, cache_capacity=8)
    server.reserve(0, 8)
    tokens = server.tokens(11)
    for position in range(10):
        server(tokens[position, None], server.batch.decode([0], [position]))
    with pytest.raises(ValueError, match="cache_capacity"):
        server(server.tokens(1), server.batch.draft([0], [10], 0, 4))
    drafts = server.tokens(3)
    for step in range(3):
        out = server(drafts[step, None], server.batch.draft([0], [10], step, 3))
        server.check(out, torch.cat([tokens[:10], drafts[: step + 1]]))
    server.check(server(tokens[10:], server.batch.decode([0], [10])), tokens)


@pytest.mark.parametrize("cyclic", [{}, {"cache_capacity": 14, "sink_tokens": 2, "window_left": 3, "longest": 40}])
def test_decoding_goes_on_from_the_accepted_path_of_a_tree(cyclic):
    server, paths = Server(5, 2, cyclic.get("cache_capacity", 40), **cyclic), [[0, 2, 3, 5], [0, 1, 4]]
    histories = prefilled(server, [9, 6], cyclic.get("cache_capacity", 40))
    for _ in range(3):
        step, trees = (
            server.batch.verify([0, 1], list(map(len, histories)), 6, [-1, 0, 0, 2, 1, 3]),
            server.tokens(2, 6),
        )
        out = server(trees.flatten(0, 1), step).unflatten(0, (2, 6))
        MOVE(*server.caches, *step.accept_moves(torch.tensor([paths[0], [*paths[1], -1]], device=DEVICE)))
        for row, path in enumerate(paths):
            histories[row] = torch.cat([histories[row], trees[row, path]])
            server.check(out[row, path], histories[row])
