"""The layers under torch.compile and in CUDA graphs."""

import pytest
import torch.distributed as dist

from kernelcat.layers import Helix, Ulysses
from tests.layers.graphs import compiles_once, replays
from tests.layers.scenarios import loaded, quantised, strided_keys
from tests.layers.serving import latent, standard

LAYERS = {
    "standard": loaded,
    "fp8_output": quantised,
    "latent": lambda: latent()[0],
    "hook": lambda: standard(hook=strided_keys)[0],
}
BACKENDS = [
    ("standard", "aot_eager"),
    ("latent", "eager"),
    ("hook", "eager"),
    *(pytest.param(name, "inductor", marks=[pytest.mark.gpu, pytest.mark.long]) for name in LAYERS),
]


@pytest.mark.parametrize(("name", "backend"), BACKENDS)
def test_new_lengths_compile_nothing(name, backend):
    compiles_once(LAYERS[name](), backend, dynamic=None if backend == "inductor" else True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("decode", [True, False], ids=["decode", "mixed"])
def test_a_captured_graph_follows_new_lengths(name, decode):
    replays(LAYERS[name](), decode)


@pytest.mark.gpu
def test_the_collectives_of_one_nccl_rank_are_captured(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        for scheme in (Helix(), Helix(data_parallel=True), Ulysses()):
            replays(loaded(scheme), decode=False)
    finally:
        dist.destroy_process_group()
