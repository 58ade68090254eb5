"""Hardware as a value, so that selection can be asked about cards that are not present."""

from __future__ import annotations

import re
from dataclasses import dataclass

SM = tuple[int, int]

# Shared bytes per block, and the SM count of a typical card of that generation.
_NVIDIA: dict[SM, tuple[int, int]] = {
    (7, 0): (98304, 80),
    (7, 5): (65536, 40),
    (8, 0): (166912, 108),
    (8, 6): (101376, 84),
    (8, 7): (166912, 16),
    (8, 9): (101376, 142),
    (9, 0): (232448, 132),
    (10, 0): (232448, 148),
    (10, 3): (232448, 160),
    (11, 0): (232448, 20),
    (12, 0): (101376, 170),
    (12, 1): (101376, 48),
}
# The same for AMD, whose names for them are the local data share and compute units.
_AMD = {"gfx942": (65536, 304), "gfx950": (163840, 256)}

MODELS = {
    "sm70": ("v100",),
    "sm75": ("t4", "rtx2080", "rtx2080ti"),
    "sm80": ("a100", "a800", "a30"),
    "sm86": ("a10", "a10g", "a40", "a6000", "rtxa6000", "rtx3080", "rtx3090"),
    "sm87": ("orin",),
    "sm89": ("l4", "l20", "l40", "l40s", "rtx6000ada", "rtx4080", "rtx4090"),
    "sm90": ("h100", "h200", "h800", "h20", "gh200"),
    "sm100": ("b100", "b200", "gb200"),
    "sm103": ("b300", "gb300"),
    "sm110": ("thor",),
    "sm120": ("rtx5080", "rtx5090", "rtxpro6000"),
    "sm121": ("gb10", "dgxspark"),
    "gfx942": ("mi300a", "mi300x", "mi325x"),
    "gfx950": ("mi350x", "mi355x"),
}
"""The names under which each generation's cards are sold."""

CARDS = (*(f"sm{sm}" for sm in (75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)), *_AMD)
"""The cards on which the catalog is graded."""


def sm_name(sm: SM) -> str:
    return f"sm{sm[0]}{sm[1]}"


@dataclass(frozen=True)
class Device:
    """Where a call's tensors live. `kind` is "cuda" for NVIDIA, "hip" for AMD, or PyTorch's device type."""

    kind: str
    sm: SM | None = None
    shared_bytes: int = 0
    sm_count: int = 0
    name: str = ""
    gfx: str = ""

    @property
    def card(self) -> str:
        """What a compiler targets, such as "sm86" or "gfx942"; empty if that is unknown or this is no GPU."""
        return sm_name(self.sm) if self.sm else self.gfx

    @property
    def is_gpu(self) -> bool:
        return self.kind not in ("cpu", "meta")

    @classmethod
    def named(cls, text: str) -> Device:
        """Make up a device from "86", "8.6", "sm86", "sm_90a", "gfx942" or "cpu". "H100" stands for its generation."""
        word = text.strip().lower()
        model = re.sub(r"nvidia|geforce|[\s_-]", "", word)
        word = next((card for card, models in MODELS.items() if model in models), word)
        if word == "cpu":
            return cls("cpu")
        if re.fullmatch(r"gfx[0-9a-f]{3,4}", word):
            return cls("hip", None, *_AMD.get(word, _AMD["gfx942"]), name=word, gfx=word)
        match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)[af]?", word)
        if match and (sm := (int(match[1]), int(match[2]))) in _NVIDIA:
            return cls("cuda", sm, *_NVIDIA[sm])
        known = ", ".join(sm_name(sm)[2:] for sm in _NVIDIA)
        raise ValueError(
            f"unknown device {text!r}; use one of {known}, a card such as h100, an AMD name such as gfx942, or cpu"
        )

    def __str__(self) -> str:
        model = sm_name(self.sm) if self.sm else self.kind
        return f"{self.name} ({model})" if self.name else model
