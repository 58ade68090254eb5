"""A step that is captured or compiled once serves while requests grow, finish and join."""

import random

import pytest
import torch

from tests.layers.paged_server import MOVE, WRITE, Server
from tests.support import DEVICE, capture

ROWS, TOKENS = 6, 96


def captured(run):
    """`run`, replayed from one CUDA graph. The CPU has none, and there it stays as it is."""
    if DEVICE == "cpu":
        return run
    graph, out = capture(run)

    def replay():
        graph.replay()
        return out

    return replay


def traffic(server, steps, longest, mixed):
    """Yields each step's pool rows, and their histories and counts with the new tokens added.

    Unless `mixed`, a request's prompt is cached outside the step, which then only decodes.
    """
    draw, running, joined, finished = random.Random(0), {}, 0, 0
    for _ in range(steps):
        for row in range(ROWS):
            if row in running and (draw.random() < 0.1 or len(running[row]) > longest - TOKENS):
                server.release(row)
                del running[row]
                finished += 1
            elif row not in running and draw.random() < 0.3:
                running[row] = server.tokens(prompt := draw.choice([0, 1, 40, draw.randrange(longest - TOKENS)]))
                server.reserve(row, prompt)
                server(running[row], server.batch.extend([row], [0], [prompt]))
                joined += 1
        rows = draw.sample(list(running), len(running))
        counts = [draw.choice([0, 1, 1, 4, TOKENS // ROWS]) if mixed else 1 for _ in rows]
        if mixed and rows and draw.random() < 0.3:
            counts[0] += TOKENS - sum(counts)
        for row, count in zip(rows, counts, strict=True):
            running[row] = torch.cat([running[row], server.tokens(count)])
            server.reserve(row, len(running[row]))
        yield rows, [running[row] for row in rows], counts
    assert joined > ROWS and finished > 1


@pytest.mark.parametrize("kind", ["decode", "extend", "decode_built_in_the_graph"])
@pytest.mark.parametrize(
    ("page", "steps", "longest"), [(5, 16, 130), pytest.param(16, 100, 3000, marks=pytest.mark.gpu)]
)
def test_one_graph_serves_every_step(kind, page, steps, longest):
    server = Server(page, ROWS, longest, max_tokens=longest)
    qkv = server.tokens(TOKENS if kind == "extend" else ROWS)
    requests = torch.full((2, ROWS), -1, device=DEVICE)

    def prepare(rows, prefix_lens, counts):
        if kind == "extend":
            return server.batch.extend(rows, prefix_lens, counts, pad_requests=ROWS, pad_tokens=TOKENS)
        if kind == "decode":
            return server.batch.decode(rows, prefix_lens, pad_requests=ROWS)
        requests.fill_(-1)[:, : len(rows)] = torch.tensor([rows, prefix_lens])
        return None

    only_padding = prepare([], [], [])
    replay = captured(lambda: server(qkv, only_padding or server.batch.decode(*requests)))
    for rows, histories, counts in traffic(server, steps, longest, mixed=kind == "extend"):
        prefix_lens, total = (
            [len(history) - count for history, count in zip(histories, counts, strict=True)],
            sum(counts),
        )
        new = (history[prefix:] for history, prefix in zip(histories, prefix_lens, strict=True))
        qkv.fill_(torch.nan)[:total] = torch.cat([qkv[:0], *new])
        prepare(rows, prefix_lens, counts)
        *outputs, padding = replay().split([*counts, len(qkv) - total])
        assert not padding.any()
        for out, history in zip(outputs, histories, strict=True):
            server.check(out, history)


@pytest.mark.parametrize("dynamic", [None, True])
def test_one_compilation_serves_every_step(dynamic):
    server, graphs = Server(4, 4, 40), []
    histories = [server.tokens(0)] * 4
    for row in range(4):
        server.reserve(row, 40)
    torch.compiler.reset()
    layer = torch.compile(
        server, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=dynamic
    )
    for counts in ([1, 1], [1, 1, 1], [3, 5, 1], [9, 2], [1, 1, 1, 1], [0, 17]):
        rows, prefix_lens = range(len(counts)), [len(history) for history in histories[: len(counts)]]
        decodes = set(counts) == {1}
        step = server.batch.decode(rows, prefix_lens) if decodes else server.batch.extend(rows, prefix_lens, counts)
        qkv = server.tokens(sum(counts))
        torch._dynamo.maybe_mark_dynamic(qkv, 0)
        for row, new, out in zip(rows, qkv.split(counts), layer(qkv, step).split(counts), strict=True):
            histories[row] = torch.cat([histories[row], new])
            server.check(out, histories[row])
        assert type(step.max_seqlen_q) is int
    assert len(graphs) == 1


@pytest.mark.gpu
def test_other_sizes_compile_no_kernel_and_wait_for_nothing(monkeypatch):
    server, compiled = Server(16, 16, 64, max_tokens=512), []
    for row in range(16):
        server.reserve(row, 64)
    qkv = server.tokens(512)

    def steps(requests, prefix, count):
        batch = list(range(requests)), [prefix] * requests
        server.batch.decode(*batch)
        server.batch.extend(*batch, [count] * requests)
        step = server.batch.verify(*batch, count, list(range(-1, count - 1)))
        WRITE(qkv[: requests * count], *server.caches, step.slots, positions=step.positions, cos_sin=server.cos_sin)
        MOVE(*server.caches, *step.accept_moves([[count - 1]] * requests))

    steps(2, 5, 3)
    monkeypatch.setattr("triton.knobs.runtime.jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for sizes in ((1, 0, 1), (3, 16, 17), (16, 31, 32)):
            steps(*sizes)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []
