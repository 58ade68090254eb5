"""How the prefill kernel's works pass from the warps that choose them to those that load and multiply."""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from kernelcat.kernels.triton.attention.gluon.dialect import jit
from kernelcat.kernels.triton.attention.gluon.work import Work, load_work, store_work
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.pipeline import Pipeline


class WorkQueue(NamedTuple):
    """A ring of works, which every reader takes in turn. A work's `ending` opens when its keys are nearly loaded."""

    works: tl.tensor
    pipe: Pipeline
    ending: Pipeline


@jit
def post(queue: WorkQueue, work: Work, n_work: tl.tensor) -> None:
    stage = pipeline.producer_acquire(queue.pipe, n_work)
    store_work(queue.works.index(stage), work)
    pipeline.signal(queue.pipe.full.index(stage))


@jit
def take(queue: WorkQueue, n_work: tl.tensor) -> Work:
    work = load_work(queue.works.index(pipeline.consumer_wait(queue.pipe, n_work)))
    pipeline.consumer_release(queue.pipe, n_work)
    return work
