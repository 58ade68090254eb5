"""The grid's models and steps, as plain data."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

# The longest request. Block tables are this wide whatever the step, as an engine's are.
CONTEXT = 32768
LATENT_DIM, LATENT_V_DIM = 576, 512
# A sparse layer attends to this many of a request's keys.
TOP_K = 2048


@dataclass(frozen=True)
class Paged:
    """A layer that runs `paged_attention`. Its heads are those of one card."""

    heads: int
    kv_heads: int
    dim: int
    window_left: int = -1
    sinks: bool = False
    fp8_cache: bool = False
    fp8_queries: bool = False
    page_size: int = 16

    @property
    def is_mla(self) -> bool:
        return self.dim == LATENT_DIM

    @property
    def token_bytes(self) -> int:
        return self.kv_heads * self.dim * (1 if self.is_mla else 2) * (1 if self.fp8_cache else 2)

    def __str__(self) -> str:
        words = [f"MLA, {self.heads} heads" if self.is_mla else f"{self.heads}/{self.kv_heads} x {self.dim}"]
        words += ["sinks"] * self.sinks + [f"window {self.window_left + 1}"] * (self.window_left >= 0)
        return ", ".join(words + ["all fp8" if self.fp8_queries else "fp8 cache"] * self.fp8_cache)


@dataclass(frozen=True)
class Sparse:
    """A layer of DeepSeek's sparse MLA."""

    heads: int

    def __str__(self) -> str:
        return f"sparse MLA, {self.heads} heads"


@dataclass(frozen=True)
class Vision:
    """A layer of a vision encoder, which has no cache and no mask."""

    heads: int
    dim: int

    def __str__(self) -> str:
        return f"{self.heads}/{self.heads} x {self.dim}, no mask"


# Each request's cached tokens and new tokens.
Requests = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Cell:
    """One step of one model.

    Attributes:
        tree: each request's new tokens are a binary tree of drafts.
        beside_peers: False for a cell that is only compared with other cells of ours.
    """

    model: str
    step: str
    layer: Paged | Sparse | Vision
    requests: Requests
    tree: bool = False
    beside_peers: bool = True

    @property
    def name(self) -> str:
        return f"{self.model}/{self.step}"

    @property
    def in_invariant_mode(self) -> bool:
        """Whether `--batch-invariant` also times the cell in that mode."""
        return self.beside_peers and isinstance(self.layer, Paged)


def mla(heads: int) -> Paged:
    return Paged(heads, 1, LATENT_DIM, page_size=64)


def on_fp8_cache(layer: Paged) -> Paged:
    return replace(layer, fp8_cache=True)


def in_fp8(layer: Paged) -> Paged:
    return replace(layer, fp8_cache=True, fp8_queries=True)


_LLAMA = Paged(32, 8, 128)
MODELS = {
    "llama8b": _LLAMA,
    "llama70b-tp8": Paged(8, 1, 128),
    "qwen7b": Paged(28, 4, 128),
    "qwen235b-tp4": Paged(16, 1, 128),
    "oss-full": Paged(64, 8, 64, sinks=True),
    "oss-window": Paged(64, 8, 64, window_left=127, sinks=True),
    "gemma-window": Paged(16, 8, 256, window_left=1023),
    "qwen-next": Paged(16, 2, 256),
    "gemma4-global": Paged(32, 4, 512),
    "phi-96": Paged(32, 32, 96),
    "llama8b-fp8kv": on_fp8_cache(_LLAMA),
    "llama8b-fp8": in_fp8(_LLAMA),
    "mla16": mla(16),
    "mla64": mla(64),
    "mla128": mla(128),
    "mla16-fp8": in_fp8(mla(16)),
    "mla128-fp8": in_fp8(mla(128)),
}


def _chat(count: int, median: int) -> list[int]:
    source = random.Random(count)
    return [min(int(source.lognormvariate(math.log(median), 0.8)) + 8, CONTEXT - 8) for _ in range(count)]


def _drafts(count: int) -> Requests:
    return [(cached, count) for cached in _chat(16, 2500)]


# Engines run these steps of an MLA layer on its latent cache, and longer ones as ordinary attention.
_SHORT_STEPS: dict[str, Requests] = {
    "decode-1x1k": [(1000, 1)],
    "decode-1x16k": [(16000, 1)],
    "decode-8": [(cached, 1) for cached in _chat(8, 1500)],
    "decode-64": [(cached, 1) for cached in _chat(64, 1500)],
    "decode-256-short": [(cached, 1) for cached in _chat(256, 250)],
    "verify-16x4": _drafts(4),
}
STEPS: dict[str, Requests] = _SHORT_STEPS | {
    "prefill-300": [(0, 300)],
    "prefill-2k": [(0, 2048)],
    "prefill-24-ragged": [(0, new) for new in _chat(24, 250)],
    "turns-8": list(zip(_chat(8, 3000), _chat(9, 60), strict=False)),
    "chunk-2k-on-14k": [(14336, 2048)],
    "mixed-60+1k": [(cached, 1) for cached in _chat(60, 1500)] + [(2000, 1024)],
}

# The steps on which a model is compared with its `-fp8kv` and `-fp8` forms.
_GQA_FP8_STEPS = ("decode-64", "prefill-2k", "chunk-2k-on-14k")
_MLA_FP8_STEPS = ("decode-1x16k", "decode-64", "verify-16x4")
FP8_STEPS = {
    **dict.fromkeys(("oss-full", "llama8b", "qwen-next"), _GQA_FP8_STEPS),
    **dict.fromkeys(("mla16", "mla128"), _MLA_FP8_STEPS),
}
TREE_MODELS, TREE_SIZES = ("llama8b", "mla16", "mla128"), (4, 16)


def _beside_peers() -> Iterator[Cell]:
    for model, layer in MODELS.items():
        for step, requests in (_SHORT_STEPS if layer.is_mla else STEPS).items():
            yield Cell(model, step, layer, requests)
    for heads in (16, 64, 128):
        for tokens in (4, 64, 2048):
            yield Cell(f"sparse{heads}", f"tokens-{tokens}", Sparse(heads), [(CONTEXT - 1, 1)] * tokens)
    for dim in (64, 72, 80):
        yield Cell(f"vision{dim}", "images", Vision(16, dim), [(0, patches) for patches in (5476, 1024, 2916, 4096)])


def _beside_our_own() -> Iterator[Cell]:
    for model, steps in FP8_STEPS.items():
        for suffix, layer in (("fp8kv", on_fp8_cache(MODELS[model])), ("fp8", in_fp8(MODELS[model]))):
            yield from (Cell(f"{model}-{suffix}", step, layer, STEPS[step], beside_peers=False) for step in steps)
    for model in TREE_MODELS:
        for size in TREE_SIZES:
            yield Cell(model, f"verify-16x{size}", MODELS[model], _drafts(size), beside_peers=False)
            yield Cell(model, f"tree-16x{size}", MODELS[model], _drafts(size), tree=True, beside_peers=False)


def grid() -> list[Cell]:
    """The cells that are timed beside peers, and then those that only the tables of fp8 and of trees need."""
    cells: dict[str, Cell] = {}
    for cell in (*_beside_peers(), *_beside_our_own()):
        cells.setdefault(cell.name, cell)
    return list(cells.values())
