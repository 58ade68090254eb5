"""The plan for sparse MLA on Hopper with one small tile of heads, which spends its time waiting for 16-bit rows."""

from __future__ import annotations

from typing import Any

import torch

from kernelcat.kernels.triton.attention.plan import Arguments, Dims, Plan
from kernelcat.kernels.triton.attention.tiles import Tile
from kernelcat.kernels.triton.hardware import Gpu

# Without the code for splitting, this fits an SM four times over instead of twice.
_LEAN = Tile(16, 32, 4, 1, one_loop=True, resident=4, registers=128, tight=True)
# With fewer rounds of programs than this, a partly filled last one loses what the lean tile gains.
_ROUNDS = 3
# The tiles of a typical list of 2048 rows.
_TILES = 32


class _FewTokens(Plan):
    """With SMs to spare, a program takes more warps."""

    def __init__(self, device: torch.device, dims: Dims, options: dict[str, Any]) -> None:
        super().__init__(device, dims, options | {"key_tile": lambda *_: Tile(16, 64, 8, 1, one_loop=True)})

    def compile_split(self, problem: Arguments, out: Arguments) -> None:
        self._compile_split(self._splits[0], problem, out)


class FewHeads(Plan):
    """Runs one of three kernels by the number of tokens. The first call compiles them all."""

    def __init__(self, device: torch.device, dims: Dims, options: dict[str, Any]) -> None:
        self._few = _FewTokens(device, dims, options)
        self._many = Plan(device, dims, options | {"key_tile": lambda *_: _LEAN})
        self._compiled = False
        super().__init__(device, dims, options)

    @staticmethod
    def suits(gpu: Gpu, dims: Dims) -> bool:
        return gpu.sm == 90 and dims.heads <= _LEAN.rows and dims.kv_bytes == 2

    def run(self, problem: Arguments, out: Arguments, batch: int, tokens: int, longest: int, keys: int) -> None:
        if tokens and not self._compiled:
            self._few.compile_split(problem, out)
            self._compile_split(self._splits[0], problem, out)
            self._many.compile_unsplit(problem, out)
            self._compiled = True
        if tokens >= _ROUNDS * _LEAN.resident * self.gpu.sm_count:
            self._many.run_unsplit(problem, out, batch, tokens)
        elif tokens <= max(self.gpu.sm_count // _TILES, 1):
            self._few.run(problem, out, batch, tokens, longest, keys)
        else:
            super().run(problem, out, batch, tokens, longest, keys)
