"""Inputs for attention.move_paged_kv."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed, size_of
from kernelcat.ops.paged.cases.write import make_pools
from kernelcat.ops.paged.pools import POOLS
from kernelcat.ops.paged.quantised import NVFP4
from kernelcat.registry.op import Arguments

# A chain in each direction, a swap, a source that is used twice, and three pairs that do nothing.
_TANGLE = ((1, 0), (2, 1), (3, 4), (4, 5), (6, 7), (7, 6), (1, 8), (9, 9), (-1, 2), (3, -1))


def build(
    make: Inputs,
    moves: int | None = None,
    overlapping: bool = False,
    layers: tuple[int, ...] = (),
    kv_heads: int = 2,
    head_dim: int = 32,
    v_dim: int = 32,
    page_size: int = 5,
    kv_layout: str = "NHD",
    dtype: torch.dtype = torch.bfloat16,
    whole_pages: bool = False,
    shared_values: bool = False,
) -> dict[str, Any]:
    """By default the moves are a tangle. With `overlapping`, they come in chains of two, as after a verify step."""

    def filled(*shape: int, dtype: torch.dtype) -> Tensor:
        if dtype.is_floating_point:
            return make.normal(*shape, dtype=dtype)
        return make.place(make.normal(*shape, dtype=torch.float16, dense=True).view(torch.int16).to(dtype))

    units = 2 * (moves or len(_TANGLE))
    pairs = torch.tensor(_TANGLE) if moves is None else torch.arange(2 * moves).view(-1, 2)
    if overlapping:
        pairs[1::2, 1] = pairs[::2, 0]
    pairs = make.permutation(units)[pairs].where(pairs >= 0, -1)
    pages = units if whole_pages else -(-units // page_size)
    call = make_pools(filled, (*layers, pages, page_size, kv_heads), kv_layout, (head_dim, v_dim), dtype)
    if shared_values:
        call["v_cache"] = call["k_cache"][..., :v_dim]
    return call | {
        "sources": make.ints(pairs[:, 0]),
        "destinations": make.ints(pairs[:, 1]),
        "whole_pages": whole_pages,
    }


def cost(a: Arguments) -> Cost:
    page_size = 1 if a.whole_pages else a.k_cache.shape[-3 if a.kv_layout == "NHD" else -2]
    unit = size_of(*(getattr(a, name) for name in POOLS)) // (a.k_cache.shape[-4] * page_size)
    return Cost(2 * unit * len(a.sources) + size_of(a.sources, a.destinations))


_LLAMA = {"layers": (32,), "kv_heads": 8, "head_dim": 128, "v_dim": 128, "page_size": 16}

CASES = Cases(
    build,
    tests={
        "slots": {},
        "whole_pages": {"whole_pages": True, "kv_layout": "HND", "dtype": torch.float8_e5m2, "page_size": 3},
        "nvfp4": {"dtype": NVFP4, "layers": (2,), "head_dim": 80, "kv_layout": "HND", "page_size": 1},
        "several_tiles": {"moves": 2, "overlapping": True, "layers": (3,), "whole_pages": True, "head_dim": 200},
        "keys_only": {"kv_heads": 1, "head_dim": 576, "v_dim": 0, "dtype": torch.int8, "page_size": 128},
        "shared_values": {"shared_values": True, "v_dim": 24, "dtype": torch.float32},
        "no_moves": {"moves": 0},
        "strided": {"layers": (2,), "v_dim": 20},
    },
    benchmarks={
        "llama_pages": {**_LLAMA, "moves": 128, "whole_pages": True},
        "llama_pages_one_layer": {**_LLAMA, "layers": (), "moves": 4096, "whole_pages": True, "kv_layout": "HND"},
        "llama_accepted": {**_LLAMA, "moves": 192, "overlapping": True},
        "llama_slots": {**_LLAMA, "moves": 2048},
        "llama_nvfp4_pages": {**_LLAMA, "moves": 256, "whole_pages": True, "dtype": NVFP4},
        "deepseek_pages": {"layers": (61,), "kv_heads": 1, "head_dim": 576, "v_dim": 0, "page_size": 64}
        | {"moves": 64, "whole_pages": True},
    },
    cost=cost,
    malformed=(
        Malformed("k_cache", lambda a: a.k_cache[0]),
        Malformed("v_cache", lambda a: a.v_cache[0], case="nvfp4"),
        Malformed("k_block_scales", lambda a: None, case="nvfp4"),
        Malformed("sources", lambda a: a.sources.float()),
        Malformed("destinations", lambda a: a.destinations[1:]),
        Malformed("sources", lambda a: torch.full_like(a.sources, 20), by_value=True),
        Malformed("destinations", lambda a: a.destinations + 20, case="whole_pages", by_value=True),
        Malformed("destinations", lambda a: torch.zeros_like(a.destinations), by_value=True),
    ),
    tolerances={"*": 0},
    pools=POOLS,
)
