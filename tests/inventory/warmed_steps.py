"""After a warm-up, an engine's steps on a `PagedBatch` ask for no other kernel. `python -m` this with a scenario.

Without a GPU the reference serves the steps, and the kernels that each call would ask for on an sm90 card are compared.
"""

import contextlib
import itertools
import sys
from unittest import mock

import torch
import triton

from kernelcat import warm_up
from kernelcat.inventory.compile.cross_compile import gpu_like
from kernelcat.kernels.triton.runtime import aot
from kernelcat.layers import Attention, Rope
from kernelcat.registry.device import Device
from kernelcat.registry.handle import Kernel
from kernelcat.serving.warm_up import DryRun
from tests.inventory.warmed import dry_run
from tests.layers.paged_server import DIM, HEADS, KV_HEADS, MOVE, Server
from tests.support import DEVICE, ints

PAGE, WIDTH = 16, 336


@contextlib.contextmanager
def new_kernels():
    """Yields a list, which gets the name of each kernel that the process needs for the first time."""
    names, keys = [], set()
    if DEVICE == "cuda":
        triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: names.append(fn.name)
        yield names
        return

    def note(op, call):
        found = dry_run(op.name, call)
        names.extend(name for _, name in found - keys)
        keys.update(found)

    def rehearsed(stage, op, call, plain=DryRun.check):
        note(op, call)
        plain(stage, op, call)

    def called(kernel, *args, plain=Kernel.__call__, **kwargs):
        note(kernel.op, dict(kernel.op.signature.bind_partial(*args).arguments, **kwargs))
        return plain(kernel, *args, **kwargs)

    with (
        aot.standing_in(gpu_like(Device.named("90"))),
        mock.patch.multiple(DryRun, check=rehearsed, run=rehearsed),
        mock.patch.object(Kernel, "__call__", called),
    ):
        yield names


def serving(server):
    """Prefill, decode and mixed steps through the ops, and through a layer."""
    layer = Attention(HEADS * DIM, HEADS, KV_HEADS, rope=Rope(server.cos_sin), device=DEVICE, dtype=server.dtype)
    cache, histories = layer.new_cache(len(server.caches[0]), PAGE), [server.tokens(0)] * 3
    ops = ["fill_paged_metadata", "write_paged_kv", "paged_attention"]
    yield {"ops": ops, "cos_sin": server.cos_sin}
    for counts, padding in [
        ([1], {}),
        ([200, 17, 16], {}),
        ([1, 1, 1], {"pad_requests": 16}),
        ([4, 0, 33], {"pad_requests": 5, "pad_tokens": 64}),
        ([1, 1], {}),
    ]:
        rows, lengths = range(len(counts)), list(map(len, histories[: len(counts)]))
        batch, new = server.batch, [server.tokens(count) for count in counts]
        decoding = set(counts) == {1}
        step = batch.decode(rows, lengths, **padding) if decoding else batch.extend(rows, lengths, counts, **padding)
        out = server(torch.cat([*new, server.tokens(len(step.slots) - sum(counts))]), step)
        for row, got in enumerate(out[: sum(counts)].split(counts)):
            histories[row] = torch.cat([histories[row], new[row]])
            server.check(got, histories[row])
        yield f"the ops on {counts}"
        layer(out.flatten(1), step, cache)
        yield f"the layer on {counts}"


def drafting(server):
    """Every kind of step and of move, on one layer's caches and on all layers' at once. No attention is compiled."""
    batch, layers = server.batch, server.caches.new_zeros(2, 3, *server.caches.shape[1:])
    tree = {"tree_mask": ints([0])[None], "branches": 2}
    yield {"ops": ["fill_paged_metadata", "move_paged_kv"], **tree}
    yield {"ops": ["move_paged_kv"], "caches": tuple(layers), "whole_pages": False}
    for count, given in itertools.product((1, 3), (list, ints)):
        rows, lengths = given(range(count)), given([21] * count)
        batch.extend(rows, lengths, given([5] * count))
        batch.decode(list(range(count)), lengths, pad_requests=16)
        batch.verify(rows, lengths, 16)
        batch.draft(rows, lengths, 1, 3, 2)
        accepted = batch.verify(rows, lengths, 4, given([-1, 0, 0, 2])).accept_moves([[0, 2, 3]] * count)
        yield f"the steps of {count} requests"
        for caches in (server.caches, layers):
            MOVE(*caches, *accepted)
            MOVE(*caches, *batch.fork_moves(rows, lengths, 3, 2))
        MOVE(*server.caches, ints(range(count)), ints(range(1, count + 1)), whole_pages=True)
        yield f"the moves of {count} requests"


def check(scenario):
    """A scenario yields the arguments of its warm-ups, and then after each piece of work, what that was."""
    server = Server(PAGE, 3, WIDTH, max_tokens=256, dtype=torch.float16)
    for row in range(3):
        server.reserve(row, WIDTH)
    with new_kernels() as names:
        for event in scenario(server):
            if isinstance(event, dict):
                warm_up(HEADS, KV_HEADS, DIM, dtype=server.dtype, page_size=PAGE, **event)
                assert names, "the warm-up's own kernels went unnoticed"
                names.clear()
            assert not names, (event, names)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        check({"serving": serving, "drafting": drafting}[name])
