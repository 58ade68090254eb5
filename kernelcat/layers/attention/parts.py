"""What an attention layer is given: RoPE, QK norm and a KV cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

NVFP4 = torch.uint8
NVFP4_BLOCK = 16


def check_part(name: str, part: object, kind: type) -> None:
    if part is not None and not isinstance(part, kind):
        raise TypeError(f"{name}: expected a {kind.__name__} or None, got {type(part).__name__}")


class PreciseBuffers(nn.Module):
    """A module whose own buffers follow `to` onto a device, but not into a narrower dtype."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, old in before.items():
            if old.numel() and (new := self.get_buffer(name)).element_size() < old.element_size():
                setattr(self, name, old.to(new.device))
        return self


class Rope(PreciseBuffers):
    """Rotary position embedding by a `table [positions, R]`, as `attention.build_rope_table` makes it.

    Layers may share one. It turns the first R features of each head, or in `LatentAttention` the last.

    Args:
        is_neox: pair features (j, j + R/2). If False, pair (2j, 2j + 1).
        mrope_section: for multimodal RoPE, how many of the R/2 pairs follow time, height and width.
        mrope_interleaved: the three axes take turns, as in Qwen3-VL, instead of following each other in blocks.
    """

    table: Tensor

    def __init__(
        self,
        table: Tensor,
        *,
        is_neox: bool = True,
        mrope_section: Sequence[int] | None = None,
        mrope_interleaved: bool = False,
    ) -> None:
        super().__init__()
        if mrope_interleaved and mrope_section is None:
            raise ValueError("mrope_interleaved: expected False, since there is no mrope_section")
        self.register_buffer("table", table, persistent=False)
        self.is_neox, self.mrope_interleaved = is_neox, mrope_interleaved
        self.mrope_section = None if mrope_section is None else tuple(mrope_section)

    def _arguments(self, positions: Tensor) -> dict[str, Any]:
        """For `write_paged_kv`. Text has one position on all three axes, which is plain RoPE."""
        arguments = {"positions": positions, "cos_sin": self.table, "is_neox": self.is_neox}
        if positions.dim() == 1:
            return arguments
        return {**arguments, "mrope_section": self.mrope_section, "mrope_interleaved": self.mrope_interleaved}


@dataclass(frozen=True)
class QKNorm:
    """An RMS norm of each query and key head, before RoPE. `offset` is added to the loaded weights: 1 for Gemma."""

    eps: float = 1e-6
    offset: float = 0.0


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
