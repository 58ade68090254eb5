"""Random steps of other models than the grid's, to show whether our lead holds where nothing was tuned."""

from __future__ import annotations

import math
import random

from benchmarks.grid.cells import CONTEXT, Cell, Paged, Requests, in_fp8, mla

COUNT = 60
# FlashAttention 3 or FlashMLA runs each of these, so every cell has a peer.
MODELS = {
    "llama1b": Paged(32, 8, 64),
    "llama3b": Paged(24, 8, 128),
    "llama2-7b-tp2": Paged(16, 16, 128),
    "qwen05b": Paged(14, 2, 64),
    "qwen14b": Paged(40, 8, 128, page_size=32),
    "qwen32b-tp2": Paged(32, 4, 128),
    "qwen32b-tp2-fp8": in_fp8(Paged(32, 4, 128)),
    "glm-air-tp4": Paged(24, 2, 128, page_size=64),
    "mistral7b-tp2": Paged(16, 4, 128, window_left=4095),
    "gemma27b-window": Paged(32, 16, 128, window_left=1023),
    "gemma1b": Paged(4, 1, 256),
    "oss-full-tp4": Paged(16, 2, 64, sinks=True),
    "phi2-tp2": Paged(16, 16, 80),
    "mla32": mla(32),
    "mla64-fp8": in_fp8(mla(64)),
}
_SHORT_KINDS = ("decode", "verify")
_KINDS = (*_SHORT_KINDS, "prefill", "turns", "skewed", "chunk", "mixed")
# An engine's limits on one step: its new tokens, and one layer's share of the cache.
MOST_NEW_TOKENS, MOST_CACHE_BYTES = 8192, 1 << 30
# Of a length's logarithm. One request in twenty is then seven times as long as the median.
_SIGMA = 1.2


def _requests(source: random.Random, kind: str) -> Requests:
    def between(least: int, most: int) -> int:
        return round(math.exp(source.uniform(math.log(least), math.log(most))))

    def lengths(count: int, least_median: int, most_median: int) -> list[int]:
        median = between(least_median, most_median)
        return [math.ceil(source.lognormvariate(math.log(median), _SIGMA)) for _ in range(count)]

    def decodes(count: int, new: int = 1) -> list[tuple[int, int]]:
        return [(cached, new) for cached in lengths(count, 200, 6000)]

    def turns(count: int, least_prefix: int, most_prefix: int) -> list[tuple[int, int]]:
        return list(zip(lengths(count, least_prefix, most_prefix), lengths(count, 15, 200), strict=True))

    match kind:
        case "decode":
            requests = decodes(between(1, 200))
        case "verify":
            requests = decodes(between(2, 64), source.randint(2, 8))
        case "prefill":
            requests = [(0, new) for new in lengths(between(1, 32), 60, 3000)]
        case "turns":
            requests = turns(between(3, 20), 500, 8000)
        case "skewed":
            requests = [*turns(between(2, 19), 100, 800), (between(16000, CONTEXT), between(15, 200))]
            source.shuffle(requests)
        case "chunk":
            requests = [(between(2000, CONTEXT), between(256, 4096))]
        case _:
            requests = decodes(between(4, 128)) + turns(between(1, 4), 500, 8000) + [(0, between(100, 2000))]
    return [(min(cached, max(CONTEXT - new, 0)), new) for cached, new in requests]


def _fits(layer: Paged, requests: Requests) -> bool:
    cached, new = map(sum, zip(*requests, strict=True))
    return new <= MOST_NEW_TOKENS and (cached + new) * layer.token_bytes <= MOST_CACHE_BYTES


def drawn(seed: int) -> list[Cell]:
    """Each model gets as many cells. A step's name gives its requests, and their mean cached and new tokens."""
    source, cells = random.Random(seed), []
    each = COUNT // len(MODELS)
    for model, layer in MODELS.items():
        for kind in _SHORT_KINDS * (each // 2) if layer.is_mla else source.sample(_KINDS, each):
            while not _fits(layer, requests := _requests(source, kind)):
                pass
            cached, new = (sum(tokens) // len(requests) for tokens in zip(*requests, strict=True))
            cells.append(Cell(model, f"{kind}-{len(requests)}x{cached}+{new}", layer, requests))
    return cells
