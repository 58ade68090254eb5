"""Checking indices on the device, and reporting the bad ones through an `Alarm`.

A fault is an int32 that is 0 where all is well, and otherwise names the index. Faults combine by `tl.maximum`.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kernelcat import alarms
from kernelcat.kernels.triton.common.assembly import HAS_ASSEMBLY

_ADDRESS_BITS = tl.constexpr(alarms.ADDRESS_BITS)
_WORD = tl.constexpr((1 << alarms.ADDRESS_BITS) - 2)
_role_code = triton.constexpr_function(alarms.role_code)


@triton.jit
def outside(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Whether `index` is not in `0 .. size - 1`, where `size` is not negative. Check before narrowing to 32 bits."""
    # Unsigned, a negative index is a huge one, so one comparison does for both ends.
    if index.dtype == tl.int32 and (index + size).dtype == tl.int32:
        return index.to(tl.uint32) >= (size + index * 0).to(tl.uint32)
    else:
        return index.to(tl.int64).to(tl.uint64) >= (size + index.to(tl.int64) * 0).to(tl.uint64)


@triton.jit
def unsigned(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32 if x.dtype == tl.int32 else tl.uint64)


@triton.jit
def nan_if(bad: tl.tensor, values: tl.tensor) -> tl.tensor:
    # As a global, NaN would fail Triton's test that its value has not changed.
    return tl.where(bad, float("nan"), values)


@triton.jit
def fault_if(bad: tl.tensor, ROLE: tl.constexpr) -> tl.tensor:
    return tl.where(bad, _role_code(ROLE), 0)


@triton.jit
def first_of(fault: tl.tensor, other: tl.tensor) -> tl.tensor:
    """For where the `other` fault may only be a consequence of the first."""
    return tl.where(fault != 0, fault, other)


@triton.jit
def report(alarm: tl.tensor, fault: tl.tensor) -> None:
    """Tell the host of a fault, or of one among a block of them. The first stays, as later ones may follow from it."""
    if HAS_ASSEMBLY:
        # The compiler would otherwise decode it at the kernel's start, and hold three registers until here.
        alarm = tl.inline_asm_elementwise("mov.b64 $0, $1;", "=l,l", [alarm], tl.int64, is_pure=False, pack=1)
    word = (alarm & _WORD).to(tl.pointer_type(tl.int64))
    pending = tl.load(word + fault * 0, fault != 0, 1, volatile=True)
    tl.store(word + fault * 0, (alarm >> _ADDRESS_BITS << 32) + fault, pending == 0)


@triton.jit
def report_if(alarm: tl.tensor, bad: tl.tensor, ROLE: tl.constexpr) -> None:
    report(alarm, fault_if(bad, ROLE))
