"""A warm-up's own process finds the Gluon kernels in the disk cache. `python -m` this with an empty Triton cache.

It runs in a daemon, as an engine's worker is, which `multiprocessing` allows no children.
"""

import multiprocessing
from unittest import mock

import torch
import triton

from kernelcat.kernels.triton.runtime import aot
from kernelcat.serving import compile_together
from tests.absent_card import H100
from tests.compile_time import save_compile_time
from tests.support import case, spec_of


def check():
    save_compile_time()
    was_cached = {}
    triton.knobs.compilation.listener = lambda src, cache_hit, **_: was_cached.setdefault(src.fn, cache_hit)
    calls = [
        (spec_of("paged_attention", "hopper_mla"), case("paged_attention", "mla", "cpu")),
        (spec_of("merge_state_triton"), case("merge_state_triton", device="cpu")),
    ]
    with aot.standing_in(H100), mock.patch.object(compile_together, "_FEWEST_FOR_A_PROCESS", 1):
        compile_together.compile_together(calls, torch.device("cpu"), 2, False)
        assert not compile_together._wanted(calls)
    assert {(kernel.is_gluon(), hit) for kernel, hit in was_cached.items()} == {(True, True), (False, False)}


if __name__ == "__main__":
    worker = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    worker.start()
    worker.join()
    raise SystemExit(worker.exitcode)
