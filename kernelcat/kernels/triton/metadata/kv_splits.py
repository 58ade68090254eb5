"""Each request's number of KV splits, from two passes over the lengths."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.common.checks import report_if
from kernelcat.kernels.triton.common.scans import INT32_MAX, read, write
from kernelcat.kernels.triton.common.tensors import Vector, vector
from kernelcat.kernels.triton.runtime.launch import cdiv, launch

_TILE = 512
_ALARM = Alarm("attention.get_num_kv_splits_triton", lengths="seq_lens_ptr")


@triton.jit
def _counted(length: tl.tensor) -> tl.tensor:
    """A length that is no positive int32 counts as 1, so every choice stays a valid number of splits."""
    return tl.where((length < 1) | (length > INT32_MAX), 1, length).to(tl.int32)


@triton.jit
def _chunks(length: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    """`cdiv` of positive values that cannot overflow."""
    return (length - 1) // chunk + 1


@triton.jit(do_not_specialize=["count", "work", "most", "cores"])
def _kv_splits(
    out: Vector,
    seq_lens: Vector,
    count: tl.tensor,
    work: tl.tensor,
    most: tl.tensor,
    cores: tl.tensor,
    alarm: tl.tensor,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    longs, shorts = tl.full([TILE], 1, tl.int32), tl.full([TILE], 2**31 - 1, tl.int32)
    for first in range(0, count, TILE):
        request = tl.minimum(first + tl.arange(0, TILE), count - 1)
        given = read(seq_lens, request)
        report_if(alarm, given > INT32_MAX, "lengths")
        length = _counted(given)
        longs, shorts = tl.maximum(longs, length), tl.minimum(shorts, length)
    longest, shortest = tl.max(longs, 0), tl.min(shorts, 0)
    even = 8 * longest.to(tl.int64) < 10 * shortest.to(tl.int64)
    to_balance = tl.where(even, 1, _chunks(longest, shortest))
    # Rounded from float64, the logarithm is the same float32 on every device.
    growth = tl.maximum(tl.log2((longest.to(tl.float32) * (1 / 64)).to(tl.float64)).to(tl.float32), 1.0)
    to_occupy = _chunks((cores * growth).to(tl.int32), work)
    chunk = _chunks(longest, tl.minimum(tl.maximum(to_balance, to_occupy), most))
    for first in range(0, count * GROUP, TILE):
        row = first + tl.arange(0, TILE)
        live = row < count * GROUP
        write(out, row, _chunks(_counted(read(seq_lens, row // GROUP, live)), chunk), live)


def get_num_kv_splits_triton(
    num_kv_splits_ptr: Tensor,
    seq_lens_ptr: Tensor,
    num_seq: int,
    num_group: int,
    num_head: int,
    num_kv_head: int,
    max_kv_splits: int,
    device_core_count: int,
    MAX_NUM_SEQ: int,
) -> None:
    work = int(num_seq) * int(num_group) * cdiv(int(num_head), min(16, int(num_head // num_kv_head)))
    launch(
        _kv_splits,
        (1 if num_seq else 0,),
        seq_lens_ptr.device,
        vector(num_kv_splits_ptr),
        vector(seq_lens_ptr),
        int(num_seq),
        min(work, INT32_MAX.value),
        int(max_kv_splits),
        int(device_core_count),
        _ALARM.on(seq_lens_ptr.device),
        int(num_group),
        _TILE,
    )
