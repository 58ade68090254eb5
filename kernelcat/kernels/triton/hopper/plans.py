"""The core's launchers, with the Hopper kernels in place of the portable ones."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.attention import context, decode, extend
from kernelcat.kernels.triton.attention.plan import Arguments, Dims, Plan
from kernelcat.kernels.triton.attention.queries import Rows, row_starts
from kernelcat.kernels.triton.attention.ragged import Ragged, prefix_of
from kernelcat.kernels.triton.attention.tiles import Tile
from kernelcat.kernels.triton.hopper.dialect import TensorDescriptor
from kernelcat.kernels.triton.hopper.latent import latent_decode
from kernelcat.kernels.triton.hopper.pipes import SWIZZLED
from kernelcat.kernels.triton.hopper.prefill import prefill
from kernelcat.kernels.triton.launch import compile_ahead, constants, launch


def aligned(*tensors: Tensor) -> bool:
    """Asynchronous copies move 16 bytes. Strides are the specs' concern, but addresses change from call to call."""
    return not any(tensor.data_ptr() % 16 for tensor in tensors)


def prefill_tile(dims: Dims, narrow: bool) -> dict[str, int]:
    if narrow and dims.head_dim <= 128:
        # A window wastes less of a short tile, and a third warpgroup hides the frequent starts and ends.
        return {"rows": 192, "keys": 32, "stages": 6}
    return {"rows": 128, "keys": 64 if dims.v_dim > 128 else 128, "stages": 4 if dims.head_dim == 64 else 2}


class PrefillPlan(Plan):
    """Tiles of queries go to the Hopper kernel. Calls with few queries, bound by memory, split their keys as usual."""

    def __init__(self, device: torch.device, dims: Dims, options: dict[str, Any]) -> None:
        super().__init__(device, dims, options)
        self._tile = prefill_tile(dims, bool(self.constants.get("narrow")))
        self._prefill = {"C": constants(**self.constants, **self._tile), "num_warps": 4}

    def _suits(self, p: Any) -> bool:
        keys = (p.fresh,) if p.cached is None else (p.fresh, p.cached)
        return aligned(p.q.base, *(side.base for pair in keys for side in (pair.k, pair.v)))

    def _map(self, tensor: Tensor, width: int) -> Any:
        (rows, heads, dim), (row_stride, head_stride, _) = tensor.shape, tensor.stride()
        shape = [rows, (heads - 1) * head_stride + dim]
        return TensorDescriptor(tensor, shape, [row_stride, 1], [self._tile["keys"], width], SWIZZLED.value)

    def _own_arguments(self, p: Any, queued: bool) -> Arguments:
        k, v, tail = p.fresh.k.base, p.fresh.v.base, self.constants["tail"]
        counter = (torch.zeros if queued else torch.empty)(1, dtype=torch.int32, device=self.device)
        # Encoding a descriptor needs a CUDA context, which a new thread gets from its first call to the runtime.
        if self.device.type == "cuda":
            torch.cuda.is_current_stream_capturing()
        return (
            counter,
            int(queued),
            self._map(k, self.constants["main"]),
            self._map(k, tail) if tail else None,
            self._map(v, self.dims.v_dim),
        )

    def run_unsplit(self, problem: Arguments, out: Arguments, batch: int, tokens: int) -> bool:
        tiles = self.count_tiles(batch, tokens, self._tile["rows"])
        programs = min(tiles, self.gpu.sm_count)
        if programs == 0 or not self._suits(problem):
            return super().run_unsplit(problem, out, batch, tokens)
        return launch(
            prefill,
            (programs,),
            self.device,
            problem,
            *out,
            batch,
            *self._own_arguments(problem, tiles > programs),
            **self._prefill,
        )

    def compile_unsplit(self, problem: Arguments, out: Arguments) -> None:
        if self._suits(problem):
            compile_ahead(prefill, self.device, problem, *out, 0, *self._own_arguments(problem, False), **self._prefill)
        else:
            super().compile_unsplit(problem, out)


def latent_tile(*_: Any) -> Tile:
    return Tile(rows=64, keys=64, warps=4, ahead=1, resident=1)


@triton.jit
def _listed(p: Ragged, request: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    origin, length, _oldest = prefix_of(p, request, request >= 0)
    return p.cached.slots + origin, length


@triton.jit
def _query_rows(p: Ragged, rows: Rows) -> tuple[tl.tensor, tl.tensor]:
    starts = row_starts(p.q, rows.q_row, rows.head)
    return starts, starts + 512


class LatentPlan(Plan):
    split_kernel = latent_decode

    def __init__(self, device: torch.device, dims: Dims, options: dict[str, Any]) -> None:
        self._portable = Plan(device, dims, dict(options))
        hooks = {"listed": _listed, "query_rows": _query_rows, "fillers": False}
        super().__init__(device, dims, options | hooks | {"key_tile": latent_tile})

    def run(self, problem: Any, out: Arguments, batch: int, tokens: int, longest: int, keys: int) -> None:
        suits = self.dims.shared_kv and aligned(problem.q.base, problem.cached.k.base)
        Plan.run(self if suits else self._portable, problem, out, batch, tokens, longest, keys)


hopper_extend = extend.launcher(kind=PrefillPlan)
hopper_context = context.launcher(kind=PrefillPlan)
hopper_decode = decode.launcher(kind=LatentPlan)
