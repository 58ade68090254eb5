"""How the prefill kernel's works pass from the warps that choose them to those that load and multiply."""

from __future__ import annotations

from typing import NamedTuple

import triton.language as tl

from kernelcat.kernels.triton.attention.gluon.dialect import jit
from kernelcat.kernels.triton.attention.gluon.work import Work, load_work, new_work_smem, store_work
from kernelcat.kernels.triton.attention.sm90 import pipeline
from kernelcat.kernels.triton.attention.sm90.pipeline import Pipeline

_DEPTH = tl.constexpr(2)


class WorkQueue(NamedTuple):
    """A ring of works, each of which every reader takes. A work's `ending` opens when few of its keys remain to load."""

    works: tl.tensor
    pipe: Pipeline
    ending: Pipeline


@jit
def new_work_queue(READERS: tl.constexpr) -> WorkQueue:
    pipe = pipeline.new_pipeline(_DEPTH, 1, READERS)
    return WorkQueue(new_work_smem(_DEPTH), pipe, Pipeline(pipeline.new_barriers(_DEPTH, 1), pipe.empty))


@jit
def post(queue: WorkQueue, work: Work, n_work: tl.tensor) -> None:
    stage = pipeline.producer_acquire(queue.pipe, n_work)
    store_work(queue.works.index(stage), work)
    pipeline.signal(queue.pipe.full.index(stage))


@jit
def peek(queue: WorkQueue, n_work: tl.tensor) -> Work:
    return load_work(queue.works.index(pipeline.consumer_wait(queue.pipe, n_work)))


@jit
def take(queue: WorkQueue, n_work: tl.tensor) -> Work:
    work = peek(queue, n_work)
    pipeline.consumer_release(queue.pipe, n_work)
    return work
