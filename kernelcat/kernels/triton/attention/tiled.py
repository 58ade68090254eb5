"""A kernel of the core with its tile, which shrinks if the compiled kernel turns out not to fit the card."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from kernelcat.kernels.triton.attention.tiles import Tile, smaller
from kernelcat.kernels.triton.hardware import gpu_of
from kernelcat.kernels.triton.launch import compile_ahead, constants, resident_programs


def options_for(tile: Tile, fixed: dict[str, Any]) -> dict[str, Any]:
    """The options of a launch, with the tile's constants and the `fixed` ones as `C`."""
    shape = {name: getattr(tile, name) for name in ("rows", "keys", "ahead", "one_loop", "tight")}
    limit = {"maxnreg": tile.registers} if tile.registers else {}
    bundle = constants(**fixed, **shape)
    return {"C": bundle, "num_warps": tile.warps, "num_stages": 1, "launch_pdl": fixed["overlap"], **limit}


class Tiled:
    """The tile rules can only estimate shared memory: masks, a `score_mod` and the compiler's version all add to it."""

    def __init__(self, kernel: Any, tile: Tile, fixed: dict[str, Any], device: torch.device) -> None:
        self.kernel, self._fixed, self._device = kernel, fixed, device
        self._use(tile)

    def _use(self, tile: Tile) -> None:
        # One assignment, so that another thread never pairs a tile with another's options.
        self.choice: tuple[Tile, dict[str, Any]] = tile, options_for(tile, self._fixed)
        self.programs = 0
        """How many programs the card holds at once, or 0 before `compile`."""

    def fitted(self, attempt: Callable[[Tile, dict[str, Any]], Any]) -> Any:
        """Call `attempt(tile, options)` until it fits. A kernel that does not is refused before it is launched."""
        while True:
            tile, options = self.choice
            try:
                return attempt(tile, options)
            except OutOfResources:
                if (less := smaller(tile)) is None:
                    raise
                self._use(less)

    def compile(self, *args: Any) -> None:
        compiled = self.fitted(lambda _, options: compile_ahead(self.kernel, self._device, *args, **options))
        gpu = gpu_of(self._device)
        self.programs = gpu.sm_count * min(resident_programs(compiled, gpu), self.choice[0].resident)
