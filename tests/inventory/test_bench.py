"""`kernelcat bench`, with stand-in timers on any machine and real ones on a GPU."""

import json
import time

import pytest
import torch

from kernelcat import Op, register_op
from kernelcat.inventory import timing
from kernelcat.inventory.cli import options
from kernelcat.registry.device import Device
from tests.inventory import toy


@pytest.fixture
def stand_in_gpu(toy_catalog, monkeypatch):
    """A card that moves 2 TB/s, where a captured call takes 2 us and an eager one 20 us."""
    monkeypatch.setattr(options, "device_named", lambda word: Device.named("90"))
    monkeypatch.setattr(timing, "limits", lambda: timing.Limits(2e12, 100e12))
    monkeypatch.setattr(timing, "graph_time", lambda fn: fn() or 2e-6)
    monkeypatch.setattr(timing, "event_time", lambda fn: fn() or 20e-6)


def test_without_a_gpu_it_says_so_in_one_line(kernelcat, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, out, err = kernelcat("bench")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "needs a GPU" in err


def test_the_table(kernelcat, stand_in_gpu):
    toy.add(name="a", graph_safe=True)
    toy.add(name="b")
    toy.add(name="c", requires=["kernelcat-absent"])
    toy.add("runs_out_of_memory", name="d")
    run = kernelcat("bench --case large")
    assert run.status == 0
    assert run.out.splitlines() == [
        "sm90 sustains 2.00 TB/s and 100 TFLOP/s.",
        "",
        "  case   kernel     time  TB/s  TFLOP/s  of limit",
        "toy.scale",
        "  large  cuda/a    2.0us  1.00      0.2       50%",
        "  large  cuda/b*  20.0us  0.10      0.0        5%",
        "  large  cuda/c   skipped: needs kernelcat-absent, which is not installed",
        "  large  cuda/d   skipped: does not fit in this card's memory",
        "",
        "* Cannot be captured in a CUDA graph, so its time includes the host's.",
    ]


def test_the_share_is_of_whichever_limit_binds(kernelcat, stand_in_gpu, monkeypatch):
    toy.add(graph_safe=True)
    monkeypatch.setattr(timing, "limits", lambda: timing.Limits(100e12, 1e12))
    small, large = json.loads(kernelcat("bench --json").out)
    assert (small["case"], large["case"], large["seconds"], large["captured"]) == ("small", "large", 2e-6, True)
    figures = [large[key] for key in ("bytes_per_second", "flops_per_second", "share_of_limit")]
    assert figures == pytest.approx([1e12, 0.25e12, 0.25])


def test_references_are_timed_on_request_only(kernelcat, stand_in_gpu):
    register_op(Op("toy.bare", toy.scale))
    run = kernelcat("bench")
    assert run.status == 1
    assert "toy.bare - declares no benchmark cases toy.scale - has only a reference" in run.prose
    assert "small reference* 20.0us" in kernelcat("bench --backend reference").prose


def test_a_crash_is_reported_and_the_rest_still_runs(kernelcat, stand_in_gpu):
    toy.add("crashes"), toy.add()
    run = kernelcat("bench")
    assert run.status == 1
    assert "large cuda/crashes FAILED: RuntimeError: out of resources large cuda/scale* 20.0us" in run.prose


@pytest.mark.gpu
def test_on_a_gpu(kernelcat):
    run = kernelcat("bench merge_state_triton --backend triton --case deepseek_v3_tp8 --json")
    (record,) = json.loads(run.out)
    assert (run.status, record["captured"]) == (0, True)
    assert record["share_of_limit"] > 0


@pytest.mark.gpu
def test_graph_time_leaves_out_the_host_and_the_other_timers_do_not():
    x = torch.zeros(8, device="cuda")

    def slow_to_launch():
        time.sleep(0.002)
        x.add_(1)

    assert timing.host_time(slow_to_launch, calls=10) >= 0.002
    assert 0 < timing.graph_time(slow_to_launch) < 0.001 < timing.event_time(slow_to_launch)
