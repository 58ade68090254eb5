"""Launching `combine_splits`, in a wide shape, or for a few rows in many splits, a deep one."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from kernelcat.kernels.triton.attention.core.combine import CombineStep, combine_splits
from kernelcat.kernels.triton.attention.core.config import Launching, Variant, Writer, flattened
from kernelcat.kernels.triton.attention.plan.setup import Setup
from kernelcat.kernels.triton.runtime.launch import Constants, cdiv, compile_ahead, launch

# About how many programs of the kernel an SM holds.
_RESIDENT = 4
# The kernel waits for the longest request, which in a server has about so many times the mean number of splits.
_SKEW = 3


def result_constants(setup: Setup, *records: tuple[Any, ...]) -> Constants:
    """Only what concerns the result, so that plans which differ in their keys or masks share the combining kernels."""
    shape = setup.shape._replace(main_width=0, main_tile=0, tail_width=0, tail_tile=0, shared_kv=False)
    kept = Variant(
        **{name: getattr(setup.variant, name) for name in ("invariant", "sink_in_lse", "empty_lse_is_positive")}
    )
    return flattened(shape, kept, Writer(setup.source.writer.store), Launching(setup.gpu.has_pdl), *records)


class Combine:
    def __init__(self, setup: Setup) -> None:
        self._device, self._sm_count, self._shape = setup.device, setup.gpu.sm_count, setup.shape
        wide = min(setup.shape.v_tile, 128)
        self._wide, self._deep = CombineStep(8, 1024 // wide, wide), CombineStep(64, 1, min(wide, 64))
        self._options: dict[CombineStep, dict[str, Any]] = {
            step: {"C": result_constants(setup, step), "num_warps": 4, "launch_pdl": setup.gpu.has_pdl}
            for step in (self._wide, self._deep)
        }

    def _blocks(self, step: CombineStep, rows: int) -> int:
        return cdiv(rows * self._shape.kv_heads, step.step_rows) * (self._shape.v_tile // step.step_width)

    def deep_waves(self, rows: int, records: int) -> int:
        """How often the deep shape would fill the card, at two programs on each SM."""
        return cdiv(self._blocks(self._deep, rows) * records, 2 * self._sm_count)

    def run(self, out: tuple[Any, ...], buffer: Tensor, splits: int, rows: int, batch: int) -> None:
        records, steps = min(batch, splits), cdiv(min(splits, _SKEW * splits // batch), self._wide.step_splits)
        # A deep wave takes as long as one and a half steps of the wide shape.
        step = self._deep if 3 * self.deep_waves(rows, records) <= 2 * (steps - 1) else self._wide
        blocks = self._blocks(step, rows)
        grid = cdiv(blocks, cdiv(blocks * records, _RESIDENT * self._sm_count)), records
        launch(combine_splits, grid, self._device, *out, buffer, splits, rows, **self._options[step])

    def compile(self, out: tuple[Any, ...], buffer: Tensor) -> None:
        for options in self._options.values():
            compile_ahead(combine_splits, self._device, *out, buffer, 0, 0, **options)
