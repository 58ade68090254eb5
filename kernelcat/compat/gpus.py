"""The one place where selection and the Triton launchers learn what a GPU is, so that one card can pose as another."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch


class Properties(NamedTuple):
    """An NVIDIA card has a compute capability `sm`, and an AMD card a `gfx` name."""

    sm: tuple[int, int] | None
    shared_bytes: int
    sm_count: int
    name: str
    gfx: str = ""


_posed: dict[str, Any] = {}


def properties(device: torch.device) -> Properties:
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:  # where `major` and `minor` would make gfx942 look like sm94
        gfx = getattr(card, "gcnArchName", "").partition(":")[0]
        return Properties(None, card.shared_memory_per_block, card.multi_processor_count, card.name, gfx)
    real = Properties(
        (card.major, card.minor), card.shared_memory_per_block_optin, card.multi_processor_count, card.name
    )
    return real._replace(**_posed)


def report_as(sm: tuple[int, int], shared_bytes: int) -> None:
    """From now on, give these for every NVIDIA card. The count of SMs stays true, since grids must fill them."""
    _posed.update(sm=sm, shared_bytes=shared_bytes, name="a stand-in")
