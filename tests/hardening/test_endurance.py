"""A long-running server: several threads and streams at once, and ever new shapes."""

import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from kernelcat import get_kernel
from kernelcat.ops.common.cases import cases_of
from kernelcat.verification.compare import bits
from kernelcat.verification.verify import results_of
from tests.hardening.calls import mapped
from tests.support import case, in_a_new_process

pytestmark = pytest.mark.gpu

# Most of these need scratch, or several launches that hand results on.
WORK = {
    "decode_attention_fwd": {"lengths": [9000, 1, 700]},
    "extend_attention_fwd": {"requests": [(9000, 4), (50, 3)]},
    "context_attention_fwd": {"lengths": [900, 130]},
    "paged_attention": {"requests": [(9000, 1), (700, 300), (50, 3)]},
    "attention": {},
    "write_paged_kv": {},
    "move_paged_kv": {},
    "merge_state_triton": {},
    "chunk_gated_delta_rule": {},
    "triton_sparse_mla_fwd": {},
}
THREADS = 6


@pytest.mark.parametrize("name", WORK)
def test_threads_on_their_own_streams_get_the_bits_of_a_lone_call(name):
    kernel, call = get_kernel(f"attention.{name}", "triton"), case(name, **WORK[name])
    op, start = kernel.op, threading.Barrier(THREADS)

    def own_results(thread):
        """Each thread has other values, so that one's scratch cannot pass for another's."""
        own = mapped(op, call, lambda _, t: t * 0.8**thread if t.dtype == torch.bfloat16 else t.clone())
        results = results_of(op, cases_of(op), own, kernel(**own)).values()
        return torch.cat([bits(result) for result in results if torch.is_tensor(result)])

    def serve(thread):
        start.wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            return torch.stack([own_results(thread) for _ in range(40)]).cpu()

    torch.cuda.synchronize()
    with ThreadPoolExecutor(THREADS) as pool:
        for thread, seen in enumerate(list(pool.map(serve, range(THREADS)))):
            assert (seen == own_results(thread).cpu()).all()


def memory():
    gc.collect()
    torch.cuda.synchronize()
    return psutil.Process().memory_info().rss, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


def serve_and_measure():
    """A step is a few ops at a new batch size, table width and list length. Some steps repeat, as layers do."""
    most, draw = 500, random.Random(0).randint
    tables = {
        "paged_attention": case("paged_attention", requests=[(40, 1)] * most, spare_rows=0, uses=()),
        "decode_attention_fwd": case("decode_attention_fwd", lengths=[40] * most),
        "write_paged_kv": case("write_paged_kv", tokens=most),
        "merge_state_triton": case("merge_state_triton", tokens=most),
    }
    pad = torch.nn.functional.pad
    pages = pad(tables["paged_attention"]["block_tables"], (0, 999))
    slots = pad(tables["decode_attention_fwd"]["kv_indices"], (0, 99999))
    kernels = {name: get_kernel(f"attention.{name}", "triton") for name in tables}

    def serve(calls):
        while calls > 0:
            batch, repeats = draw(1, most), 20 if draw(0, 19) == 0 else 1
            sizes = {most: batch, most + 1: batch + 1}
            for name, call in tables.items():
                cut = {key: t[: sizes.get(len(t))] for key, t in call.items() if torch.is_tensor(t) and t.dim()}
                if name == "paged_attention":
                    cut["block_tables"] = pages[:batch, : draw(4, 1000)]
                elif name == "decode_attention_fwd":
                    cut["kv_indices"] = slots[: 40 * batch + draw(0, 99999)]
                for _ in range(repeats):
                    kernels[name](**call | cut)
            calls -= repeats * len(tables)

    serve(40_000)  # fills the bounded caches
    host, allocated, reserved = memory()
    serve(100_000)
    growth = [after - before for after, before in zip(memory(), (host, allocated, reserved), strict=True)]
    print("growth in bytes of host, allocated and reserved memory:", growth)
    assert growth[0] < 4 << 20
    assert growth[1] <= 0
    assert growth[2] <= 20 << 20  # one more block of PyTorch's allocator, should a size turn up for the first time


@pytest.mark.long
def test_a_hundred_thousand_calls_of_varying_shape_do_not_grow_memory():
    in_a_new_process(serve_and_measure)
