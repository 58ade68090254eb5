"""attention.move_paged_kv: moves that overlap."""

import pytest
import torch

from tests.support import DEVICE, each_spec


def numbered(*shape):
    return torch.arange(torch.Size(shape).numel(), device=DEVICE).int().view(torch.float32).view(shape)


@each_spec("move_paged_kv")
def test_every_source_is_read_before_any_destination_is_written(kernel):
    cache = torch.arange(8.0, device=DEVICE).view(4, 2, 1, 1)
    kernel(cache, None, *torch.tensor([[1, 2, 0, 3, 4, 5, -1, 7], [0, 1, 2, 4, 5, 6, 3, -1]], device=DEVICE))
    assert cache.flatten().tolist() == [1, 2, 0, 3, 3, 4, 5, 7]


@each_spec("move_paged_kv")
def test_a_call_too_large_for_the_scratch_takes_several_passes(kernel, monkeypatch):
    monkeypatch.setattr("kernelcat.kernels.triton.cache.move._SCRATCH", 1)
    keys, values, order = numbered(3, 3, 2, 1, 1024), numbered(3, 3, 2, 1, 8), torch.tensor([1, 2, 0], device=DEVICE)
    wanted = [cache.view(torch.int32)[:, order] for cache in (keys, values)]
    kernel(keys, values, order, torch.arange(3, device=DEVICE), whole_pages=True)
    assert torch.equal(keys.view(torch.int32), wanted[0])
    assert torch.equal(values.view(torch.int32), wanted[1])


@pytest.mark.gpu
@each_spec("move_paged_kv")
@pytest.mark.parametrize("share", [1, 2, 50])
def test_a_large_random_tangle(kernel, share):
    torch.manual_seed(share)
    keys, slots = numbered(4, 4400, 16, 2, 64), 70400
    for _ in range(3):  # a later call finds the earlier ones' notes in its scratch
        destinations = torch.randperm(slots, device=DEVICE)[: slots // share]
        sources = torch.randint_like(destinations, slots)
        wanted = keys.view(torch.int32).flatten(1, 2).clone()
        wanted[:, destinations] = wanted[:, sources]
        kernel(keys, None, sources, destinations)
        assert torch.equal(keys.view(torch.int32).flatten(1, 2), wanted)
