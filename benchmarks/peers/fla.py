"""flash-linear-attention. It takes one state for each sequence instead of a pool."""

from __future__ import annotations

import functools
from typing import Any

from benchmarks.peers.base import Prepared, arguments_of
from benchmarks.peers.recurrent import fla as recurrent
from benchmarks.peers.recurrent.steps import OPS, has_peers

USES_TRITON = True


def variants(op: str, case: str) -> tuple[str, ...]:
    """Of the op with checkpoints one case only, since it autotunes every kernel for each new shape."""
    return ("",) if has_peers(op, case) or (op, case) == ("attention.chunk_gated_delta_rule", "L1") else ()


def prepare(op: str, variant: str, call: dict[str, Any]) -> Prepared:
    if op in OPS:
        return recurrent.prepare(op, call)

    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    a = arguments_of(op, call)
    states = a.initial_state
    if states is not None and a.initial_state_indices is not None:
        states = states[a.initial_state_indices.long()]
    run = functools.partial(
        chunk_gated_delta_rule,
        *(a.q, a.k, a.v, a.g, a.beta),
        scale=a.scale,
        initial_state=states,
        output_final_state=True,
        state_v_first=True,
        use_qk_l2norm_in_kernel=a.use_qk_l2norm_in_kernel,
        cu_seqlens=None if a.cu_seqlens is None else a.cu_seqlens.long(),
    )
    return Prepared(run, lambda returned: {"return[0]": returned[0]})
