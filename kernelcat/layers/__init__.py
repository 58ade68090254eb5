"""The parts of an engine or a model that sit above the ops. They reach kernels through `get_kernel` alone."""

from kernelcat.layers.attention.call import AttentionCall
from kernelcat.layers.attention.latent import LatentAttention
from kernelcat.layers.attention.parts import KVCache, QKNorm, Rope
from kernelcat.layers.attention.standard import Attention
from kernelcat.layers.huggingface import register_transformers
from kernelcat.layers.mixer import Mixer
from kernelcat.layers.models.build import attention_layers
from kernelcat.layers.paged_batch import PagedBatch
from kernelcat.layers.paged_step import PagedStep
from kernelcat.layers.parallel.helix import Helix
from kernelcat.layers.parallel.scheme import DataParallel, TensorParallel
from kernelcat.layers.parallel.ulysses import Ulysses
from kernelcat.layers.recurrent.base import StateCache
from kernelcat.layers.recurrent.delta import GatedDeltaNet, KimiDeltaAttention
from kernelcat.layers.recurrent.mamba2 import Mamba2
from kernelcat.layers.sparse.compressed import CompressedAttention, CompressedCache
from kernelcat.layers.sparse.indexed_blocks import BlockIndexedAttention
from kernelcat.layers.sparse.indexed_latent import IndexedLatentAttention
from kernelcat.layers.sparse.indexed_standard import IndexedAttention
from kernelcat.layers.sparse.indexer import IndexedCache, Indexer

__all__ = [
    "Attention",
    "AttentionCall",
    "BlockIndexedAttention",
    "CompressedAttention",
    "CompressedCache",
    "DataParallel",
    "GatedDeltaNet",
    "Helix",
    "IndexedAttention",
    "IndexedCache",
    "IndexedLatentAttention",
    "Indexer",
    "KVCache",
    "KimiDeltaAttention",
    "LatentAttention",
    "Mamba2",
    "Mixer",
    "PagedBatch",
    "PagedStep",
    "QKNorm",
    "Rope",
    "StateCache",
    "TensorParallel",
    "Ulysses",
    "attention_layers",
    "register_transformers",
]
