"""The one place where launchers learn about the GPU."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from triton.runtime import driver

from kernelcat.compat import gpus
from kernelcat.kernels.triton import INTERPRETED


class Gpu(NamedTuple):
    """An AMD card has a `gfx` name and an `sm` of 0, so it takes none of the paths below, and reads e4m3 as bytes."""

    sm: int
    shared_bytes: int
    sm_count: int
    gfx: str = ""

    @property
    def has_e4m3(self) -> bool:
        """Older cards cannot compile a pointer to e4m3; their kernels take bytes."""
        return self.sm >= 89

    @property
    def has_wgmma(self) -> bool:
        """Hopper's matrix instructions, in which four warps multiply 64 rows straight from shared memory."""
        return self.sm == 90

    @property
    def has_tensor_memory(self) -> bool:
        """The data-centre Blackwell cards multiply from shared memory too, into a memory of their own."""
        return self.sm // 10 in (10, 11)

    @property
    def multiplies_from_registers(self) -> bool:
        """Ampere, Ada and the consumer Blackwell cards have only the matrix instructions of a single warp."""
        return self.sm // 10 in (8, 12)

    @property
    def has_pdl(self) -> bool:
        """Whether a kernel may start before the previous one ends (programmatic dependent launch)."""
        return self.sm >= 90 and not INTERPRETED


# Few enough SMs for the interpreter to be quick, and enough for small cases to be split between programs.
_INTERPRETER = Gpu(sm=90, shared_bytes=232448, sm_count=4)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if INTERPRETED:
        return _INTERPRETER
    if device.type == "cuda":
        card = gpus.properties(device)
        major, minor = card.sm or (0, 0)
        return Gpu(10 * major + minor, card.shared_bytes, card.sm_count, card.gfx)
    # Tensors on no GPU: kernels are being compiled ahead, for the current card or for a stand-in driver's.
    current = driver.active.get_current_device()
    return current if isinstance(current, Gpu) else gpu_of(torch.device("cuda", current))
