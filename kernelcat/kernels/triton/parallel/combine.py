"""The two ways to finish decode context parallelism, as launchers over the kernel of `merge_states`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from kernelcat.kernels.triton.merge.merge_states import merge_into
from kernelcat.kernels.triton.runtime.launch import constants

_CONVENTIONS = {base_e: constants(base_e=base_e, nan_is_empty=True) for base_e in (False, True)}


def correct_attn_out(
    out: Tensor,
    lses: Tensor,
    cp_rank: int,
    ctx: Any,
    new_output: Tensor | None = None,
    is_lse_base_on_e: bool = False,
) -> tuple[Tensor, Tensor]:
    if out.dim() == 4:
        out = out.squeeze(1)
    batch, heads, dim = out.shape
    if lses.dim() == 4:
        lses = lses.squeeze(3 if lses.shape[1:] == (batch, heads, 1) else 1)
    if new_output is None:
        new_output = out.new_empty(heads, batch, dim)
    total = lses.new_empty(batch, heads)
    merge_into(new_output.transpose(0, 1), total, out, lses, _CONVENTIONS[is_lse_base_on_e], only=int(cp_rank))
    return new_output, total


def lse_combine(
    recv_output: Tensor, recv_lse: Tensor, is_lse_base_on_e: bool = True, return_lse: bool = False
) -> tuple[Tensor, Tensor | None]:
    out = recv_output.new_empty(recv_output.shape[1:])
    total = recv_lse.new_empty(recv_lse.shape[1:]) if return_lse else None
    merge_into(out, total, recv_output, recv_lse, _CONVENTIONS[is_lse_base_on_e])
    return out, total
