"""What an attention layer is given: RoPE, QK norm and a KV cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelcat.layers.attention.buffers import PreciseBuffers

NVFP4 = torch.uint8
NVFP4_BLOCK = 16


def check_part(name: str, part: object, kind: type) -> None:
    if part is not None and not isinstance(part, kind):
        raise TypeError(f"{name}: expected a {kind.__name__} or None, got {type(part).__name__}")


class Rope(PreciseBuffers):
    """Rotary position embedding by a `table [positions, R]`, as `attention.build_rope_table` makes it.

    Layers may share one. It turns the first R features of each head, or in `LatentAttention` the last.

    Args:
        is_neox: pair features (j, j + R/2). If False, pair (2j, 2j + 1).
        mrope_section: for multimodal RoPE, how many of the R/2 pairs follow time, height and width.
        mrope_interleaved: the three axes take turns, as in Qwen3-VL, instead of following each other in blocks.
        llama_4_scaling: Mistral's `(beta, original length)`. The query at position p is multiplied by
            `1 + beta * log(1 + p // original length)`.
    """

    table: Tensor

    def __init__(
        self,
        table: Tensor,
        *,
        is_neox: bool = True,
        mrope_section: Sequence[int] | None = None,
        mrope_interleaved: bool = False,
        llama_4_scaling: tuple[float, int] | None = None,
    ) -> None:
        super().__init__()
        if mrope_interleaved and mrope_section is None:
            raise ValueError("mrope_interleaved: expected False, since there is no mrope_section")
        check_temperature("llama_4_scaling", llama_4_scaling)
        if llama_4_scaling is not None and mrope_section is not None:
            raise ValueError("llama_4_scaling: expected None, since with mrope_section a token has three positions")
        self._add_constant("table", table, persistent=False)
        self.llama_4_scaling = llama_4_scaling
        self.is_neox, self.mrope_interleaved = is_neox, mrope_interleaved
        self.mrope_section = None if mrope_section is None else tuple(mrope_section)

    def _arguments(self, positions: Tensor) -> dict[str, Any]:
        """For `write_paged_kv`. Text has one position on all three axes, which is plain RoPE."""
        arguments = {"positions": positions, "cos_sin": self.table, "is_neox": self.is_neox}
        if self.llama_4_scaling is not None:
            arguments |= temperature_arguments(*self.llama_4_scaling, offset=0)
        if positions.dim() == 1:
            return arguments
        return {**arguments, "mrope_section": self.mrope_section, "mrope_interleaved": self.mrope_interleaved}


def check_temperature(name: str, temperature: tuple[float, int] | None) -> None:
    if temperature is not None and not (math.isfinite(temperature[0]) and 0 < temperature[1] == int(temperature[1])):
        raise ValueError(f"{name}: expected a number and a positive length, got {temperature}")


def temperature_arguments(beta: float, length: int, *, offset: int) -> dict[str, Any]:
    """For `write_paged_kv`."""
    if not beta:
        return {}
    return {"q_temperature": float(beta), "temperature_length": int(length), "temperature_offset": offset}


@dataclass(frozen=True)
class QKNorm:
    """An RMS norm of each query and key head, before RoPE.

    Attributes:
        offset: is added to the loaded weights: 1 for Gemma.
        weighted: if False, the norm has no weights, as in Llama 4.
        across_heads: one norm takes all of a token's query heads, and one all its key heads, as in MiniMax-M2.
        values: each value head is normalised too, without weights, as in Gemma 4.
    """

    eps: float = 1e-6
    offset: float = 0.0
    weighted: bool = True
    across_heads: bool = False
    values: bool = False


@dataclass(frozen=True, eq=False)
class KVCache:
    """One layer's pages on one rank, with the meanings of `attention.paged_attention`'s arguments.

    For `LatentAttention`, `k` holds the latent rows as one head, and `v` is None.
    """

    k: Tensor
    v: Tensor | None = None
    kv_layout: str = "NHD"
    k_scale: float | Tensor | None = None
    v_scale: float | Tensor | None = None
    k_block_scales: Tensor | None = None
    v_block_scales: Tensor | None = None

    def __post_init__(self) -> None:
        if self.kv_layout not in ("NHD", "HND"):
            raise ValueError(f"kv_layout: expected 'NHD' or 'HND', got {self.kv_layout!r}")
        for name, pages, scale in (("k_scale", self.k, self.k_scale), ("v_scale", self.v, self.v_scale)):
            if pages is not None and pages.dtype == torch.int8 and scale is None:
                advice = "such as the largest magnitude / 127; without scales, values would be rounded to integers"
                raise ValueError(f"{name}: expected a scale for an int8 cache, {advice}")

    def _format(self) -> dict[str, Any]:
        """The keywords that the paged ops need to read or write it."""
        names = ("k_scale", "v_scale", "k_block_scales", "v_block_scales")
        given = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return {"kv_layout": self.kv_layout, **given}

    def _page_size(self) -> int:
        return self.k.shape[1 if self.kv_layout == "NHD" else 2]


def storage(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """An unwritten tensor for values of `shape`, and for NVFP4 one for their block scales."""
    *rows, dim = shape
    if dtype != NVFP4:
        return torch.empty(*rows, dim, dtype=dtype, device=device), None
    if dim % NVFP4_BLOCK:
        raise ValueError(f"NVFP4 needs a head dim that is a multiple of {NVFP4_BLOCK}, got {dim}")
    codes = torch.empty(*rows, dim // 2, dtype=torch.uint8, device=device)
    return codes, torch.empty(*rows, dim // NVFP4_BLOCK, dtype=torch.float8_e4m3fn, device=device)
