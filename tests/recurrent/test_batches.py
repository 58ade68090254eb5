"""Every recurrent op on batches that its cases lack: drawn ones, wide ones, spoiled ones and replayed ones."""

import os
import random

import pytest
import torch

from kernelcat import BadIndexError, check_indices
from kernelcat.verification.verify import poisoned_allocations
from tests.compile_time import DELTA_RULE_COMPILES_AHEAD
from tests.indices.guards import FilledAllocations, confined_to_arguments, unwritten
from tests.linear.test_serving import launcher, plan  # noqa: F401
from tests.support import DEVICE, capture, case, faults_of, ints

# Each op's arguments for `case`. They keep the interpreter quick, and share their kernels on a GPU.
OPS = {"causal_conv1d": {}, "gated_delta_rule": {"kda": True}, "mamba2": {"heads": 1}}

each_op = pytest.mark.parametrize("op", OPS)


def call_of(op, device=DEVICE, **batch):
    return case(op, "decode", device, **OPS[op] | {"fresh": (), "padding": (), "spare_rows": 0} | batch)


def assert_matches(op, make):
    call = make()
    with poisoned_allocations():
        returned = launcher(op)(**call)
    assert faults_of(op, call, returned, make()) == []


def drawn(op, seed):
    """Even seeds give plain steps. Odd ones verify under masks of any bits, beside prompts that keep one state."""
    draw = random.Random(seed)
    new = [draw.choice([0, 1, 1, 2, 3, 8, 9, 32, 33, 64, 65, 129, 400]) for _ in range(draw.randint(1, 5))]
    batch = {"new": new, "spare_rows": draw.randrange(1, 4), "saves": [draw.randint(0, n) for n in new]}
    batch |= {name: [b for b in range(len(new)) if draw.random() < 0.25] for name in ("fresh", "padding")}
    if seed % 2 == 0:
        return call_of(op, **batch)
    places = [(token, n) for n in new for token in range(n)]
    dropped = [row for row, (token, n) in enumerate(places) if (token < n - 1 if n > 33 else draw.random() < 0.3)]
    call = call_of(op, **batch, drafts=True, dropped=dropped)
    words = [-1 if n > 33 else draw.getrandbits(32) & draw.getrandbits(32) for _, n in places]
    call["tree_mask"] = ints(words + [0] * batch["spare_rows"], torch.int64).int()[:, None]
    return call


@each_op
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8 * int(os.environ.get("FUZZ", "1"))))
def test_random_batches(op, seed):
    assert_matches(op, lambda: drawn(op, seed))


@each_op
@pytest.mark.slow
def test_a_tree_of_more_tokens_than_one_word_has_bits(op):
    parents = [token - 1 if token % 3 else max(token - 5, -1) for token in range(40)]
    assert_matches(op, lambda: call_of(op, new=(40,), drafts=True, parents=parents, saves=(35,)))


@each_op
@pytest.mark.slow
def test_prompts_behind_more_requests_than_are_numbered_at_a_time(op):
    assert_matches(op, lambda: call_of(op, new=(70, *(0,) * 130, 1, 40, 300)))


@each_op
def test_a_verification_may_save_into_the_slot_that_it_starts_from(op):
    def make():
        call = call_of(op, new=(10,), drafts=True, dropped=range(9), saves=(1,))
        return call | {"save_slots": call["state_slots"]}

    assert_matches(op, make)


@each_op
@pytest.mark.parametrize("offsets", [(0, 40, 41, 42, 1, 2, 44), (5, -3, 99, 44, 99, 2, 7)], ids=["overlap", "wild"])
def test_several_bad_offsets_leave_no_row_unwritten(op, offsets):
    call = call_of(op, new=(39, 1, 1, 1, 1, 1)) | {"cu_seqlens_q": ints(offsets), "max_seqlen_q": 44}
    with confined_to_arguments(), FilledAllocations():
        out = launcher(op)(**call)
    # A request's length is then too short for its offsets as well, and the error names whichever was reported last.
    with pytest.raises(BadIndexError, match=r"cu_seqlens_q|seq_lens"):
        check_indices(wait=True)
    assert out.isnan().any()
    assert not (out == unwritten(out)).any()


@each_op
def test_the_first_call_compiles_all_that_other_batches_and_lengths_need(op, plan, monkeypatch):  # noqa: F811
    monkeypatch.setattr(*DELTA_RULE_COMPILES_AHEAD)
    _, first = plan(op, call_of(op, "meta", new=(1, 1, 1)))
    for new in [(1,), (16,), (1,) * 16, (9, 1), (8192,), (100,) * 17, (1,) * 300 + (2000,)]:
        assert plan(op, call_of(op, "meta", new=new))[1] == first


@each_op
@pytest.mark.gpu
def test_a_graph_follows_another_batch(op):
    def padded(*new):
        return call_of(op, new=new, spare_rows=600 - sum(new), fresh=(1,)) | {"max_seqlen_q": 600}

    call = padded(1, 1, 1, 0)
    graph, out = capture(launcher(op), **call)
    for new in [(1, 70, 500, 9), (600, 0, 0, 0)]:
        for name, value in padded(*new).items():
            if isinstance(value, torch.Tensor):
                call[name].copy_(value)
        graph.replay()
        assert faults_of(op, call, out, padded(*new)) == []
