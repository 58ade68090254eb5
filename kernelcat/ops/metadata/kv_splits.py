"""attention.get_num_kv_splits_triton: how finely split-KV decode cuts each request."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.ops.common.checks import Checker, check_range
from kernelcat.ops.common.dtypes import INDICES
from kernelcat.ops.metadata.bounds import INT32_MAX
from kernelcat.ops.metadata.declare import exact_kernel, exact_op
from kernelcat.registry.op import Arguments


def _cdiv(a: Tensor, b: Tensor | int) -> Tensor:
    return (a + b - 1) // b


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
    """Choose each request's number of KV splits for decode, from 1 to `max_kv_splits`.

    The first `num_seq` lengths count, and one below 1 counts as 1. Request `b` has `num_group` query rows, and its
    choice goes to each of `num_kv_splits_ptr[b * num_group : (b + 1) * num_group]`. The longest request is cut finely
    enough to balance it against the shortest and to occupy `device_core_count` cores; the others get chunks of the
    same size. `MAX_NUM_SEQ` is a hint that no kernel needs. The op also takes a launch grid, `op[(1,)](...)`.
    """
    if num_seq == 0:
        return
    lengths = seq_lens_ptr[:num_seq].long().clamp_min(1)
    longest, shortest = lengths.max(), lengths.min()
    to_balance = _cdiv(longest, shortest).where(8 * longest >= 10 * shortest, 1)
    # Rounded from float64, the logarithm is the same float32 on every device.
    growth = (longest.float() / 64).double().log2().float().clamp_min(1)
    head_tiles = -(-num_head // min(16, num_head // num_kv_head))
    to_occupy = _cdiv((device_core_count * growth).long(), num_seq * num_group * head_tiles)
    chunk = _cdiv(longest, to_balance.maximum(to_occupy).clamp_max(max_kv_splits))
    num_kv_splits_ptr[: num_seq * num_group] = _cdiv(lengths, chunk)[:, None].expand(-1, num_group).flatten()


def _check(arguments: Arguments) -> None:
    c = Checker(arguments)
    c["num_seq"] = c.integer("num_seq", 0)
    c["rows"] = c["num_seq"] * c.integer("num_group", 1)
    c.integer("num_kv_head", 1, c.integer("num_head", 1))
    c.integer("max_kv_splits", 1, INT32_MAX)
    c.integer("device_core_count", 1, 2**24)
    c.integer("MAX_NUM_SEQ", 0)
    c.tensor("num_kv_splits_ptr", ">=rows", torch.int32, written=True)
    c.tensor("seq_lens_ptr", ">=num_seq", INDICES)


def _check_values(a: Arguments) -> None:
    check_range("seq_lens_ptr", a.seq_lens_ptr[: a.num_seq], None, INT32_MAX)


KV_SPLITS = exact_op(
    get_num_kv_splits_triton,
    check=_check,
    check_values=_check_values,
    writes=("num_kv_splits_ptr",),
    grid=lambda _: (1,),
    reference_graph_safe=True,
)
# The formula itself makes a request's splits depend on the rest of the batch.
exact_kernel(KV_SPLITS, "One program, any batch size", batch_invariant=False)
