"""The parts of an engine or a model that sit above the ops. They reach kernels through `get_kernel` alone."""

from kernelcat.layers.huggingface import register_transformers
from kernelcat.layers.paged_batch import PagedBatch
from kernelcat.layers.paged_step import PagedStep

__all__ = [
    "PagedBatch",
    "PagedStep",
    "register_transformers",
]
