"""The device divides turns and prompts evenly, whatever their lengths, and every request still gets its answer."""

import heapq
import random

import pytest
import torch

from kernelcat.kernels.triton.attention.core import unit_kernels, units
from kernelcat.kernels.triton.attention.core.config import Tile, UnitConstants, Variant
from kernelcat.kernels.triton.attention.core.faults import guard
from kernelcat.kernels.triton.attention.core.layout import Keys
from kernelcat.kernels.triton.attention.plan import units as launching
from kernelcat.kernels.triton.attention.plan.setup import Dims, Setup
from kernelcat.kernels.triton.attention.slots.extend import _ALARM
from kernelcat.kernels.triton.attention.slots.problem import SLOTS, SlotProblem
from kernelcat.kernels.triton.common.tensors import heads, pack_count, varying
from kernelcat.kernels.triton.runtime.launch import cdiv, launch
from tests.attention.test_schedules import faults
from tests.support import DEVICE, ints

SMS, ROWS, GROUP, KV_HEADS = 132, 128, 4, 8
CAPACITY = 3 * SMS * ROWS


def table_of(requests):
    """The entries that an H100 gets for Llama-3-8B's heads, and requests of `(cached, new)` tokens."""

    cached, new = (torch.tensor([0, *column]).cumsum(0).tolist() for column in zip(*requests, strict=True))
    device, unread = torch.device(DEVICE), heads(torch.empty(1, 1, 16, device=DEVICE))
    keys = Keys(unread, unread, pack_count(1), ints([0]))
    problem = SlotProblem(
        guard(_ALARM.on(unread.base.device), new[-1]),
        unread,
        q_offsets=ints(new),
        kv_offsets=ints(cached),
        listed_code=varying(cached[-1]),
        cached=keys,
        cached_scale=1.0,
        new_kv=keys,
        new_scale=1.0,
    )
    setup = Setup.of(device, Dims(GROUP * KV_HEADS, KV_HEADS, 16, 16, 2, 2), SLOTS, Variant(causal=True))
    options = setup.launch_options(Tile(ROWS, 128, unit_kernels.SCHEDULE_WARPS, 0), UnitConstants(8, 8))
    buffer = torch.empty(units.scratch_words(CAPACITY, setup.shape.v_tile, len(requests)), device=DEVICE)
    launch(
        unit_kernels.schedule_units, (1,), buffer.device, problem, len(requests), 1, buffer, CAPACITY, SMS, **options
    )
    table = buffer.view(torch.int32).view(-1, 8)[-2 * len(requests) : -len(requests)]
    return [units.Entry(*entry) for entry in table.tolist()]


def turns(count, median):
    draw = random.Random(count)
    return [(int(median * draw.lognormvariate(0, 1.2)), draw.randint(20, 150)) for _ in range(count)]


@pytest.mark.parametrize(
    "requests",
    [
        [(300, 40)] * 6 + [(100_000, 60)] + [(500, 90)] * 3,
        [(2000, 50), (30_000, 30), (9000, 100)],
        turns(20, 3000),
        [*turns(90, 300), (0, 0), (120_000, 33), *turns(7, 9000)],
    ],
    ids=["one_huge_prefix", "three", "twenty", "a_hundred"],
)
def test_no_sm_gets_much_more_than_its_share(requests):
    table, busy, slots = table_of(requests), [0] * SMS, []
    assert sorted(entry.request for entry in table) == list(range(len(requests)))
    for entry in table:
        cached, new = requests[entry.request]
        count = cdiv(new * GROUP, ROWS) * KV_HEADS * entry.splits_code
        for _ in range(count):
            heapq.heapreplace(busy, busy[0] + cdiv(cdiv(cached + new, 128), entry.splits_code) + 1)
        if entry.splits_code > 1:
            slots += range(entry.first_slot, entry.first_slot + count * min(new * GROUP, ROWS))
    assert max(busy) <= 1.2 * sum(busy) / SMS
    assert len(set(slots)) == len(slots) and max(slots) < CAPACITY


def test_an_even_batch_that_fills_the_card_is_not_split():
    assert {entry.splits_code for entry in table_of([(4000, 128)] * 8)} == {1}


@pytest.fixture
def combined(monkeypatch):
    """How many blocks each launch of `combine_units` has had to combine."""
    seen = []

    def counting(kernel, grid, device, *args, **options):
        if kernel is unit_kernels.combine_units:
            batch, buffer, capacity = args[-3:]
            last = units.scratch_words(capacity, options["C"].v_tile.value, 0) + 8 * (batch - 1)
            seen.append(units.Entry(*buffer.view(torch.int32)[last : last + 8].tolist()).block_end)
        return launch(kernel, grid, device, *args, **options)

    monkeypatch.setattr(launching, "launch", counting)
    return seen


@pytest.mark.parametrize("op", ["extend_attention_fwd", "paged_attention"])
@pytest.mark.parametrize(
    "requests", [[(20, 66), (0, 0), (2900, 67), (0, 35)], [(0, 0)] * 70 + [(2700, 70), (9, 9)]], ids=["few", "many"]
)
def test_a_turn_on_a_long_prefix_is_split_and_combined(op, requests, combined):
    assert faults(op, requests, heads=2, kv_heads=1) == []
    assert combined and all(combined)
