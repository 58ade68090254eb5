"""The plan for sparse MLA on Hopper with one small tile of heads, which spends its time waiting for 16-bit rows."""

from __future__ import annotations

from typing import Any

import torch

from kernelcat.kernels.triton.attention.plan import Arguments, Dims, Plan
from kernelcat.kernels.triton.attention.tiled import Tiled
from kernelcat.kernels.triton.attention.tiles import Tile
from kernelcat.kernels.triton.hardware import Gpu

# Without the code for splitting, this fits an SM four times over instead of twice.
_LEAN = Tile(16, 32, 4, 1, one_loop=True, resident=4, registers=128, tight=True)
# For a single tile, loading ahead is only more code to run.
_SINGLE = Tile(16, 64, 4, 0)
# With fewer rounds of programs than this, a partly filled last one loses what the lean tile gains.
_ROUNDS = 3


class FewHeads(Plan):
    """Gives large batches a leaner kernel that never splits a list, and tiny ones a shorter one."""

    def __init__(self, device: torch.device, dims: Dims, options: dict[str, Any]) -> None:
        self._many = Plan(device, dims, options | {"key_tile": lambda *_: _LEAN})
        super().__init__(device, dims, options)
        self._splits.append(Tiled(self.split_kernel, _SINGLE, self.constants, device))

    @staticmethod
    def suits(gpu: Gpu, dims: Dims) -> bool:
        return gpu.sm == 90 and dims.heads <= _LEAN.rows and dims.kv_bytes == 2

    def run(self, problem: Arguments, out: Arguments, batch: int, tokens: int, longest: int, keys: int) -> None:
        if tokens < _ROUNDS * _LEAN.resident * self.gpu.sm_count:
            super().run(problem, out, batch, tokens, longest, keys)
        elif self._many.run_unsplit(problem, out, batch, tokens):
            self.compile_all(problem, out)

    def _split_for(self, rows: int, batch: int, keys: int) -> Tiled:
        return self._splits[-1 if keys <= _SINGLE.keys * self.gpu.sm_count else 0]

    def compile_all(self, problem: Arguments, out: Arguments) -> None:
        super().compile_all(problem, out)
        self._many.compile_unsplit(problem, out)
