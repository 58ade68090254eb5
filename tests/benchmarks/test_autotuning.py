import uuid

import pytest
import torch
import triton
import triton.language as tl

from benchmarks.autotuning import compiling_only, timing_briefly


@triton.jit(do_not_specialize=["key"])
def fill(out, key, SIZE: tl.constexpr):
    tl.store(out + tl.arange(0, SIZE), 1.0)


@pytest.mark.gpu
def test_only_a_timed_search_is_stored():
    key, out = uuid.uuid4().int >> 65 | 1 << 40, torch.zeros(64, device="cuda")

    def times():
        """What a new autotuner finds, as in a new process."""
        configs = [triton.Config({"SIZE": size}) for size in (32, 64)]
        tuner = triton.autotune(configs, ["key"], cache_results=True)(fill)
        tuner[(1,)](out, key)
        return [timing[0] for timing in tuner.configs_timings.values()]

    with compiling_only():
        assert times() == [0, 0]
    assert out[:32].all()
    with timing_briefly():
        measured = times()
    assert min(measured) > 0
    with compiling_only():
        assert times() == measured
