"""PyTorch's attention pinned to cuDNN, for sequences of one length with nothing cached."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.peers.base import CONTEXT, EXTEND, Prepared, arguments_of, require, require_plain_extend

USES_TRITON = False


def variants(op: str, case: str) -> tuple[str, ...]:
    return ("",) if op in (EXTEND, CONTEXT) else ()


def prepare(op: str, variant: str, call: dict[str, Any]) -> Prepared:
    a = arguments_of(op, call)
    if op == EXTEND:
        require_plain_extend(a)
        require(int(a.kv_indptr[-1]) == 0, a.sinks is None, a.logit_cap <= 0, a.sliding_window_size <= 0)
        name, packed, lengths = "o_extend", (a.q_extend, a.k_extend, a.v_extend), a.qo_indptr.diff().tolist()
    else:
        name, packed, lengths = "o", (a.q, a.k, a.v), a.b_seq_len.tolist()
    require(len(set(lengths)) == 1, sum(lengths) == len(packed[0]), packed[0].shape[2] <= 256)
    q, k, v = (tensor.unflatten(0, (len(lengths), -1)).transpose(1, 2) for tensor in packed)

    def run() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(
                q, k, v, is_causal=bool(a.is_causal), scale=a.sm_scale or None, enable_gqa=q.shape[1] != k.shape[1]
            )

    return Prepared(run, lambda output: {name: output.transpose(1, 2).flatten(0, 1)})
