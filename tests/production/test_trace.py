"""The trace counts calls by the spec that served them, and says why others did not."""

import threading

import pytest

from kernelcat import trace, use_backend
from tests.registry.toy import HOPPER_ONLY, NAME, X
from tests.registry.toy import triton as launcher
from tests.support import python

pytestmark = pytest.mark.filterwarnings("ignore::kernelcat.FallbackWarning")


def test_calls_are_counted_by_spec_and_reason(world):
    world.add(name="fast", capabilities=HOPPER_ONLY)
    world.add("cuda", name="wide", features=["window"])
    kernel = world.kernel()
    kernel(X)
    with trace() as calls:
        for rows in (1, 2, 3):
            kernel(X[:rows])
        kernel.select(X), kernel.explain(X), kernel.can_use(X)
        kernel(X, window=2)
        world.capturing = True
        with pytest.raises(RuntimeError):
            kernel(X, window=2)
    world.capturing = False
    kernel(X)
    rows = [(row.spec.label, row.calls, row.declined) for row in calls.served]
    assert rows == [("triton/fast", 3, {}), ("cuda/wide", 1, {"triton/fast": ("does not honour window",)})]
    assert (
        str(calls) == f"{NAME}\n  triton/fast: 3 calls\n  cuda/wide: 1 call\n    - triton/fast does not honour window"
    )


def test_every_fallback_is_counted_though_only_the_first_warns(world):
    world.add(name="fast")
    with trace() as outer:
        with trace() as inner:
            world.kernel()(X, window=1), world.kernel()(X, window=2)
        with use_backend("reference"):
            world.kernel()(X)
    assert [(row.spec.label, row.calls) for row in inner.served] == [("reference", 2)]
    assert [(row.calls, list(row.declined)) for row in outer.served] == [(2, ["triton/fast"]), (1, [])]


def test_calls_of_other_threads_are_counted(world):
    world.add()
    threads = [threading.Thread(target=lambda: [world.kernel()(X) for _ in range(200)]) for _ in range(4)]
    with trace() as calls:
        for action in ("start", "join"):
            for thread in threads:
                getattr(thread, action)()
    assert [row.calls for row in calls.served] == [800]


def test_with_everything_off_nothing_stands_between_the_handle_and_the_launcher(world):
    world.add()
    with trace():
        assert world.kernel()._choose((X,), {}).runner is not launcher
    assert world.kernel()._choose((X,), {}).runner is launcher


def test_the_environment_asks_for_reports_at_exit():
    program = """
import torch, kernelcat
for _ in range(2): kernelcat.get_kernel("attention.rms_normalize_triton")(torch.ones(2, 8), 1e-6)
"""
    run = python("-c", program, KERNELCAT_TRACE="1", KERNELCAT_SHADOW="0.5", CUDA_VISIBLE_DEVICES="")
    assert "attention.rms_normalize_triton\n  reference: 2 calls\n" in run.stderr
    assert "    - triton/portable needs sm" in run.stderr
    assert "kernelcat shadow mode:\n0 compared" in run.stderr
