"""Which library has a kernel for which case of the sparse layers' ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatch
from typing import Any, NamedTuple

from benchmarks.peers import indexer, sparse_attention, sparse_stores
from benchmarks.peers.base import Peer, Prepared, arguments_of
from kernelcat.registry.op import Arguments


class Kernel(NamedTuple):
    """`cases` is a glob."""

    op: str
    cases: str
    variant: str
    prepare: Callable[[Arguments], Prepared]


class Library:
    """A peer that is a list of kernels. An op's kernels differ in their variants. Other ops go to `otherwise`."""

    USES_TRITON = True

    def __init__(self, kernels: Sequence[Kernel], otherwise: Peer | None) -> None:
        self._kernels = {(f"attention.{kernel.op}", kernel.variant): kernel for kernel in kernels}
        self._otherwise = otherwise

    def variants(self, op: str, case: str) -> Sequence[str]:
        if self._otherwise is not None and op not in _OPS:
            return self._otherwise.variants(op, case)
        return [k.variant for (own, _), k in self._kernels.items() if own == op and fnmatch(case, k.cases)]

    def prepare(self, op: str, variant: str, call: dict[str, Any]) -> Prepared:
        if self._otherwise is not None and op not in _OPS:
            return self._otherwise.prepare(op, variant, call)
        return self._kernels[op, variant].prepare(arguments_of(op, call))


_FLASH_MLA = [Kernel("sparse_attention", "v*", "sparse", sparse_attention.flash_mla)]
_PYTORCH = [Kernel("top_k_positions", "*", "topk", indexer.torch_top_k)]
_SGLANG = (
    Kernel("index_scores", "deepseek_v4_*", "fp4", indexer.scores),
    Kernel("select_keys", "deepseek_v4_*", "fp4, vLLM's top-k", indexer.select_keys),
)
_VLLM = (
    Kernel("sparse_attention", "m3_*", "MiniMax-M3", sparse_attention.minimax_m3),
    Kernel("sparse_attention", "qwen4_*", "Qwen4", sparse_attention.qwen4),
    *(
        Kernel(op, cases, variant, prepare)
        for op, prepare in (("index_scores", indexer.scores), ("select_keys", indexer.select_keys))
        for cases, variant in (("*[25]_[dp]*_of_*", "Triton"), ("qwen4_*", "Qwen4"))
    ),
    *(
        Kernel("top_k_positions", "*", variant, functools.partial(indexer.top_k, variant=variant))
        for variant in ("cooperative", "persistent", "per row")
    ),
    Kernel("select_blocks", "*", "MiniMax-M3", indexer.select_blocks),
    Kernel("write_index_keys", "*", "CUDA", sparse_stores.write_index_keys),
    Kernel("write_fp8_rows", "*", "", sparse_stores.write_fp8_rows),
    Kernel("pool_index_keys", "qwen4_mean_*", "Qwen4", sparse_stores.pool_index_keys),
    Kernel("compress_kv", "by_*", "with norm and store", sparse_stores.compress_kv),
)
_KERNELS = {"FlashMLA": _FLASH_MLA, "vLLM": _VLLM, "SGLang": _SGLANG, "PyTorch": _PYTORCH}
_OPS = {f"attention.{kernel.op}" for kernels in _KERNELS.values() for kernel in kernels}


def added_to(peers: Mapping[str, Peer]) -> dict[str, Peer]:
    return {**peers, **{name: Library(kernels, peers.get(name)) for name, kernels in _KERNELS.items()}}
