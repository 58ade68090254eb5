"""Words of a program's shared memory, by index. Triton has no such access, so it is assembly.

`memory` is what `allocate` returned. The caller puts `tl.debug_barrier()` between one thread's write and another's
read. Triton repeats a tensor that has fewer elements than the program has threads, so never add with such a one.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.kernels.triton.common.assembly import HAS_ASSEMBLY


def stand_in(words: int, device: torch.device) -> Tensor | None:
    """The interpreter runs one program at a time, and gives each this tensor instead."""
    return None if HAS_ASSEMBLY else torch.full((words,), -7777, dtype=torch.int32, device=device)


@triton.constexpr_function
def _declaration(words: int) -> str:
    return f"{{ .shared .align 16 .b32 words[{words}]; mov.u32 $0, words; }}"


@triton.jit
def _run(TEXT: tl.constexpr, OPERANDS: tl.constexpr, values: tl.tuple) -> tl.tensor:
    return tl.inline_asm_elementwise(TEXT, OPERANDS, values, tl.int32, is_pure=False, pack=1)


@triton.jit
def allocate(interpreted: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    """Call it once in a kernel, with the `stand_in`. These words and Triton's own must fit in 48 KiB together."""
    if HAS_ASSEMBLY:
        return tl.inline_asm_elementwise(_declaration(WORDS), "=r", [], tl.int32, is_pure=False, pack=1)
    else:
        return interpreted


@triton.jit
def beyond(memory: tl.tensor, words: tl.tensor) -> tl.tensor:
    return memory + (4 * words if HAS_ASSEMBLY else words)


@triton.jit
def load(memory: tl.tensor, index: tl.tensor) -> tl.tensor:
    if HAS_ASSEMBLY:
        return _run("ld.shared.b32 $0, [$1];", "=r,r", (beyond(memory, index),))
    else:
        return tl.load(memory + index)


@triton.jit
def load_four(memory: tl.tensor, index: tl.tensor) -> tl.tuple:
    """The words from `index`, a multiple of 4."""
    if HAS_ASSEMBLY:
        TEXT: tl.constexpr = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
        return tl.inline_asm_elementwise(
            TEXT,
            "=r,=r,=r,=r,r",
            [beyond(memory, index)],
            (tl.int32, tl.int32, tl.int32, tl.int32),
            is_pure=False,
            pack=1,
        )
    else:
        return load(memory, index), load(memory, index + 1), load(memory, index + 2), load(memory, index + 3)


@triton.jit
def store(memory: tl.tensor, index: tl.tensor, value: tl.tensor, live: tl.tensor) -> None:
    if HAS_ASSEMBLY:
        _run("@$3 st.shared.b32 [$1], $2;", "=r,r,r,b", (beyond(memory, index), value, live))
    else:
        tl.store(memory + index, value, live)


@triton.jit
def store_four(memory: tl.tensor, index: tl.tensor, values: tl.tuple) -> None:
    if HAS_ASSEMBLY:
        operands = beyond(memory, index), values[0], values[1], values[2], values[3]
        _run("st.shared.v4.b32 [$1], {$2, $3, $4, $5};", "=r,r,r,r,r,r", operands)
    else:
        for word in tl.static_range(4):
            tl.store(memory + index + word, values[word])


@triton.jit
def add(memory: tl.tensor, index: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Atomically. Returns what the word held before."""
    if HAS_ASSEMBLY:
        return _run("atom.shared.add.s32 $0, [$1], $2;", "=r,r,r", (beyond(memory, index), value))
    else:
        return tl.atomic_add(memory + index, value)


@triton.jit
def increment(memory: tl.tensor, index: tl.tensor) -> None:
    """Unlike with `add`, a warp's threads that meet on one word do not take turns."""
    if HAS_ASSEMBLY:
        _run("red.shared.add.u32 [$1], 1;", "=r,r", (beyond(memory, index),))
    else:
        tl.atomic_add(memory + index, 1)


@triton.jit
def set_bits(memory: tl.tensor, index: tl.tensor, bits: tl.tensor, live: tl.tensor) -> None:
    if HAS_ASSEMBLY:
        _run("@$3 red.shared.or.b32 [$1], $2;", "=r,r,r,b", (beyond(memory, index), bits, live))
    else:
        tl.atomic_or(memory + index, bits, live)
