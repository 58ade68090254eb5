"""Measuring a cell, with the reference in place of our kernels, made-up peers, and a timer that needs no GPU."""

import pytest
import torch

from benchmarks import card
from benchmarks.grid import calls, measure, timer
from benchmarks.grid.cells import Cell, Paged, Sparse, Vision, in_fp8, mla
from benchmarks.grid.cli import main
from benchmarks.grid.peers import Peer, peers_for
from benchmarks.peers.base import NotApplicable
from benchmarks.results import INVARIANT, OURS, Run
from benchmarks.workers import Last
from kernelcat import get_kernel

CELL = Cell("model", "step", Paged(4, 2, 16), [(3, 1), (40, 5), (0, 2)])
LAYERS = 2


def reference(call):
    return get_kernel(calls.PAGED, "reference")(**call)


def peer(name, attend):
    return Peer(name, "", "torch", lambda cell, call: attend)


def raising(error):
    def attend(call):
        raise error

    return attend


@pytest.fixture
def measured(monkeypatch):
    """The nth graph takes n seconds for each layer."""
    monkeypatch.setattr(measure, "DEVICE", "cpu")
    monkeypatch.setattr(measure, "BACKEND", "reference")
    monkeypatch.setattr(measure, "layers_to_time", lambda cell: LAYERS)
    monkeypatch.setattr(card, "context_is_alive", lambda: True)
    monkeypatch.setattr(timer, "captured", lambda work: work())
    monkeypatch.setattr(timer, "seconds_in_turns", lambda graphs: [LAYERS * (n + 1) for n in range(len(graphs))])

    def run(*peers, cell=CELL, invariant=False):
        monkeypatch.setattr(measure, "installed_peers", lambda stand_in: list(peers))
        return measure.measure(cell, True, invariant)

    return run


def test_a_peer_that_fails_differs_or_declines_costs_only_its_own_entry(measured):
    ours, broken, wrong, right = measured(
        peer("declines", raising(NotApplicable())),
        peer("broken", raising(ImportError("no library"))),
        peer("wrong", lambda call: 2 * reference(call)),
        peer("right", reference),
    )
    assert (ours.peer, ours.seconds, ours.note) == (OURS, 1, "")
    assert ours.flops == 2 * (4 + sum(range(41, 46)) + 1 + 2) * 4 * 32
    assert (broken.seconds, broken.note) == (None, "ImportError: no library")
    assert (wrong.seconds, wrong.note) == (2, "the output differs by 1.0e+00")
    assert (right.seconds, right.note, right.error) == (3, "", 0)


def test_without_a_peer_the_reference_finds_a_wrong_output(measured, monkeypatch):
    assert [(m.error, m.note) for m in measured()] == [(0, "")]
    monkeypatch.setattr(measure, "_ours", lambda cell, call: lambda own: reference(own | {"causal": False}))
    assert measured()[0].note.startswith("against the reference, the output differs")


def test_the_invariant_mode_is_really_entered(measured):
    """The reference is not batch-invariant, so the mode refuses it."""
    _, invariant = measured(invariant=True)
    assert (invariant.peer, invariant.seconds) == (INVARIANT, None)
    assert invariant.note.startswith("NoKernelError")


def test_a_spoiled_context_ends_the_worker(measured, monkeypatch):
    monkeypatch.setattr(card, "context_is_alive", lambda: False)
    outcome = measured(peer("faulty", raising(RuntimeError("illegal address"))), peer("later", reference))
    assert isinstance(outcome, Last)
    assert [(m.peer, m.seconds) for m in outcome.result] == [(OURS, None), ("faulty", None)]


def test_a_stand_in_poses_meets_only_fa2_and_says_so_in_its_file_and_table(measured, monkeypatch, tmp_path, capsys):
    posed = []
    monkeypatch.setattr(measure, "stand_in_for", lambda device: posed.append(device.card))
    monkeypatch.setattr(measure, "installed_peers", lambda only: [peer(p.name, reference) for p in peers_for(only)])
    monkeypatch.setattr(card, "empty_run", lambda peers: Run("H200", {"triton": "3.6.0"}, 1e12, 1e12))
    run, missing = measure.describe_machine("a100")
    assert measure.compile_once(([], False), "a100") is None
    run.measurements += measure.measure(CELL, True, False, "a100")
    assert (posed, missing, [m.peer for m in run.measurements]) == (["sm80"] * 3, [], [OURS, "FlashInfer"])

    run.save(tmp_path / "run.json")
    assert main(["--show", str(tmp_path / "run.json")]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("H200 as a stand-in for sm80, ")
    assert "| H200 as a stand-in for sm80 |" in printed and "our code for sm80 ran on an H200" in printed


@pytest.mark.parametrize("layer", [Paged(2, 1, 16, 7, sinks=True), in_fp8(mla(2)), Sparse(2), Vision(2, 24)], ids=str)
def test_each_kind_of_layer_makes_valid_calls(layer, measured, monkeypatch):
    monkeypatch.setattr(calls, "CONTEXT", 128)
    monkeypatch.setattr(calls, "TOP_K", 8)
    [ours] = measured(cell=Cell("model", "step", layer, CELL.requests))
    assert (ours.seconds, ours.note) == (1, "")


def test_requests_and_layers_share_no_pages():
    first, second = calls.calls_of(CELL, 2, "cpu")
    pages = [row[:count] for row, count in zip(first["block_tables"].tolist(), (1, 3, 1), strict=True)]
    assert sorted(page for row in pages for page in row) == list(range(5))
    assert not torch.equal(first["k_cache"], second["k_cache"])


def test_drafts_form_binary_trees():
    [call] = calls.calls_of(Cell("model", "step", CELL.layer, [(5, 2), (9, 6)], tree=True), 1, "cpu")
    assert call["tree_mask"].flatten().tolist() == [0b1, 0b11, 0b1, 0b11, 0b101, 0b1011, 0b10011, 0b100101]
    assert call["position_offsets"].tolist() == [0, 1, 0, 1, 1, 2, 2, 2]
    request, rows = calls.longest_request(call)
    assert rows == slice(2, 8)
    assert torch.equal(reference(request), reference(call)[rows])
