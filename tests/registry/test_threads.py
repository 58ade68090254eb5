"""Use from several threads and tasks."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kernelcat import FallbackWarning, Rule, use_backend
from tests.registry.toy import X

THREADS = 8


@pytest.fixture
def together():
    """Run `work(i)` in threads that start at once and switch as often as Python can."""
    barrier, interval = threading.Barrier(THREADS), sys.getswitchinterval()

    def run(work):
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(lambda i: (barrier.wait(30), work(i))[1], range(THREADS)))

    sys.setswitchinterval(1e-6)
    yield run
    sys.setswitchinterval(interval)


def test_no_registration_is_lost_and_each_is_seen_at_once(world, together):
    def work(i):
        for n in range(10):
            world.add(name="shared", priority=0)
            mine = world.add(name=f"{i}-{n}", priority=n + 1, can_use=[Rule("mine", lambda a: len(a.x) == i)])
            assert world.kernel().select(torch.ones(i, 4)) is mine
        return world.kernel()

    assert len(set(together(work))) == 1
    assert len(world.catalog.list_kernels(backend="triton")) == 10 * THREADS + 1


def test_a_choice_made_during_a_registration_is_not_kept(world):
    deciding, registered = threading.Event(), threading.Event()
    world.add("cuda", can_use=[Rule("patience", lambda a: deciding.set() or registered.wait(30))])
    with ThreadPoolExecutor(1) as pool:
        early = pool.submit(world.kernel(), X)
        assert deciding.wait(30)
        world.add("triton")
        registered.set()
        assert early.result() == "cuda"
    assert world.kernel()(X) == "triton"


def test_a_preference_belongs_to_its_thread(world, together):
    world.add("triton"), world.add("cuda")
    backends = ["triton", "cuda", "reference"] * THREADS

    def work(i):
        with use_backend(backends[i]):
            return {world.kernel()(torch.ones(n % 7, 4)) for n in range(200)}

    assert together(work) == [{backend} for backend in backends[:THREADS]]


def test_a_preference_belongs_to_its_task(world):
    world.add("triton"), world.add("cuda")

    async def work(backend):
        with use_backend(backend):
            await asyncio.sleep(0)
            return world.kernel()(X)

    async def both():
        return await asyncio.gather(work("cuda"), work("reference"))

    assert asyncio.run(both()) == ["cuda", "reference"]


def test_threads_that_fall_back_together_warn_once(world, together):
    world.add()
    with pytest.warns(FallbackWarning) as caught:
        together(lambda i: world.kernel()(X, window=i + 1))
    assert len(caught) == 1
