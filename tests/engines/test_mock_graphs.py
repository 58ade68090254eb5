"""The mocked graphs keep what real ones keep, so the engines' tests can fail on a stale argument."""

import torch
import triton
import triton.language as tl

from kernelcat import get_kernel
from tests.support import python


@triton.jit
def _double(x):
    tl.store(x + tl.arange(0, 2), 2 * tl.load(x + tl.arange(0, 2)))


def capture_and_replay():
    from tests.engines import mock_graphs

    host = {"factor": 3.0, "offset": torch.zeros(2), "calls": 0}

    @torch.library.custom_op("mocked::layer", mutates_args=())
    def layer(x: torch.Tensor) -> torch.Tensor:
        host["calls"] += 1
        return x * host["factor"] + host["offset"]

    x, graph = torch.ones(2), mock_graphs.Graph()
    q, cache, lengths = torch.zeros(1, 1, 16), torch.arange(4.0).view(1, 4, 1, 1).repeat(1, 1, 1, 16), torch.tensor([1])
    table, offsets = torch.tensor([[0]]), torch.tensor([0, 1])
    with mock_graphs.capture(graph):
        y = layer(x)
        _double[(1,)](y)
        mean = get_kernel("attention.paged_attention")(q, cache, cache, table, offsets, lengths, 1)

    # A replay sees what is written into its tensors, but neither another number nor another tensor.
    x.fill_(5)
    lengths.fill_(4)
    host |= {"factor": 100.0, "offset": torch.ones(2)}
    graph.replay()
    print(y.tolist(), float(mean[0, 0, 0]), host["calls"], mock_graphs.Graph.replays)


def test_a_replay_reads_the_captured_memory_and_runs_no_host_code():
    script = "from tests.engines.test_mock_graphs import capture_and_replay; capture_and_replay()"
    done = python("-c", script, TRITON_INTERPRET="1")
    assert done.stdout == "[30.0, 30.0] 1.5 1 1\n", done.stderr
