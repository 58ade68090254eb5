"""Attention over e4m3 latent rows, read two elements at a time.

The rows are keys and, transposed, values. Shared memory transposes only 16-bit elements, and Triton does not prefetch
a tile of bytes that is used both ways. So a row is loaded as 16-bit pairs, and its even and odd elements make two
halves, each with its own half of the query and of the result.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat.kernels.triton.attention.core.layout import Query, QueryRows, Span, load_rows
from kernelcat.kernels.triton.attention.core.mainloop import reported
from kernelcat.kernels.triton.attention.core.scores import Scoring, score
from kernelcat.kernels.triton.attention.core.softmax import State, mma, online_softmax
from kernelcat.kernels.triton.common.assembly import HAS_ASSEMBLY
from kernelcat.kernels.triton.common.fp8 import widen
from kernelcat.kernels.triton.common.lse import NEG_INF

# Bytes 0 and 2 of a register, or bytes 1 and 3, as two fp16 values.
_CONVERT = "{{ .reg .b16 a, b; .reg .b32 c; prmt.b32 c, $1, 0, {}; mov.b32 {{a, b}}, c; cvt.rn.f16x2.e4m3x2 $0, a; }}"
_EVEN, _ODD = tl.constexpr(_CONVERT.format("0x20")), tl.constexpr(_CONVERT.format("0x31"))


@triton.jit
def _halves(pairs: tl.tensor, STORED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The pairs' first and second elements, in fp16."""
    if not HAS_ASSEMBLY or tl.uint8 == STORED:
        return widen(pairs.to(tl.uint8), tl.float16), widen((pairs >> 8).to(tl.uint8), tl.float16)
    else:
        # Two instructions for two elements. By way of 8-bit values it takes several times as many.
        even = tl.inline_asm_elementwise(_EVEN, "=r,r", [pairs], tl.float16, is_pure=True, pack=2)
        return even, tl.inline_asm_elementwise(_ODD, "=r,r", [pairs], tl.float16, is_pure=True, pack=2)


@triton.jit
def attend_pairs(
    query: Query,
    rows: QueryRows,
    keys: tl.tuple,
    span: Span,
    scale: tl.tensor,
    alarm: tl.tensor,
    FIND: tl.constexpr,
    C: tl.constexpr,
) -> State:
    """The core's `attend_span` from an empty state, for fp16 queries and dense rows at even addresses.

    `FIND(keys, span, kv_head, j, C)` gives the rows' starts, the mask of those to read, and their faults.
    """
    HALF: tl.constexpr = C.main_tile // 2
    q_even, q_odd = tl.split(tl.reshape(query.main, [C.block_m, HALF, 2]))
    acc_even, acc_odd = tl.zeros([C.block_m, HALF], tl.float32), tl.zeros([C.block_m, HALF], tl.float32)
    row_max, row_sum = tl.full([C.block_m], NEG_INF, tl.float32), tl.zeros([C.block_m], tl.float32)
    faults = tl.zeros([C.block_n], tl.int32)
    for start in tl.range(
        span.lo, span.hi, C.block_n, num_stages=2 * C.prefetch + 1, disable_licm=C.recompute_invariants
    ):
        j = start + tl.arange(0, C.block_n)
        starts, listed, strays = FIND(keys, span, rows.kv_head, j, C)
        faults = tl.maximum(faults, strays)
        pairs = load_rows(starts.to(tl.pointer_type(tl.uint16)), listed, C.main_width // 2, HALF)
        even, odd = _halves(pairs, starts.dtype.element_ty)
        dots = mma(q_odd, tl.trans(odd), mma(q_even, tl.trans(even), tl.zeros([C.block_m, C.block_n], tl.float32)))
        if C.tail_tile > 0:
            rotary = load_rows(starts + C.main_width, listed, C.tail_width, C.tail_tile)
            dots = mma(query.tail, tl.trans(widen(rotary, tl.float16)), dots)
        seen = (listed & (j < span.hi))[None, :]
        s, factor = score(dots, scale * query.gain, Scoring(), rows, rows.token, j, seen, C)
        weights, alpha, row_max, row_sum = online_softmax(
            row_max, row_sum, tl.where(seen, s, NEG_INF), factor, tl.float16
        )
        acc_even = mma(weights.to(tl.float16), even, acc_even * alpha[:, None])
        acc_odd = mma(weights.to(tl.float16), odd, acc_odd * alpha[:, None])
    return reported(State(tl.interleave(acc_even, acc_odd), row_max, row_sum), faults, alarm)
