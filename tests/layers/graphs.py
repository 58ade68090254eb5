"""Checks of a layer under torch.compile and in a CUDA graph, against its eager self."""

import torch

from tests.layers.serving import DEVICE, HIDDEN, assert_same, paged, randn

# Each request's new tokens. Requests join and leave, so every size of a step changes.
WARM_UP = [[9, 6, 4], [2, 7, 1, 3], [1, 1, 1, 1]]
LATER = [[1, 1, 1, 1, 1], [3, 0, 5, 2, 7], [2, 10], [1, 1, 1, 1]]


def _steps(layer, schedule, **padding):
    """Each step with its input and its further arguments, after the cache."""
    (batch, cache), done = paged(layer, 5), [0] * 5
    for seed, counts in enumerate(schedule):
        step = batch.extend(list(range(len(counts))), done[: len(counts)], counts, **padding)
        hidden = layer.parallel.split(randn(len(step.slots), HIDDEN, seed=seed)).clone()
        slots = (torch.arange(len(step.seq_lens), device=DEVICE) + seed) % 3 - 1
        yield hidden, step, cache, {"adapters": slots} if layer._adapter_slots else {}
        done[: len(counts)] = [a + b for a, b in zip(done, counts, strict=False)]


def compiles_once(layer, backend, dynamic=True):
    """After a warm-up. Without `dynamic`, PyTorch needs to see each size change once."""
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend=backend)
    both = zip(_steps(layer, WARM_UP + LATER), _steps(layer, WARM_UP + LATER), strict=True)
    for index, ((*inputs, arguments), (*eager_inputs, _)) in enumerate(both):
        with torch.compiler.set_stance("default" if index < len(WARM_UP) else "fail_on_recompile"):
            got = compiled(*inputs, **arguments)
        assert_same(got, layer(*eager_inputs, **arguments))


def replays(layer, decode):
    """One graph, captured on the first step, serves all the others."""
    schedule = [counts for counts in WARM_UP + LATER if not decode or set(counts) == {1}]
    padding = {"pad_requests": 6, "pad_tokens": 6 if decode else 24, "max_seqlen_q": 1 if decode else 24}
    graph = None
    for (hidden, step, cache, arguments), eager in zip(
        *(_steps(layer, schedule, **padding) for _ in range(2)), strict=True
    ):
        want = layer(*eager[:3], **arguments)
        if graph is None:
            graph, inputs = torch.cuda.CUDAGraph(), [hidden, *arguments.values()]
            with torch.cuda.graph(graph):
                got = layer(hidden, step, cache, **arguments)
        for captured, new in zip(inputs, [hidden, *arguments.values()], strict=True):
            captured.copy_(new)
        graph.replay()
        assert_same(got, want)
