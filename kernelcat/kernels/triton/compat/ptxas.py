"""Detects a fault of the assembler in compiled Hopper kernels, and compiles round it.

The ptxas that Triton 3.6 and 3.7 bundle (12.8) sometimes drops the instructions that set a wgmma descriptor, when a
loop multiplies tiles of different swizzles. The kernel then runs, and multiplies by whatever the registers point at.
"""

from __future__ import annotations

import functools
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton
from triton.runtime.cache import get_cache_manager

from kernelcat.kernels.triton.compat.sass import plainly_sound

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+ )?([A-Z][\w.]*) ([^;]*);")
# For swizzles of 128, 64 and 32 bytes.
_HIGH_WORDS = ("0x40000040", "-0x7fffffe0", "-0x3ffffff0")
_REGISTER = re.compile(r"U?R(\d+|Z)")
_CARRYING_ADDS = ("UIADD3.X", "IADD3.X", "IMAD.X")
_MOVES = ("UMOV", "MOV", "R2UR", "CS2R", "IMAD.MOV.U32", "IMAD.U32")
_SOUND = "descriptors_checked_2"


def inspect(cubin: bytes, *options: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        binary.write_bytes(cubin)
        # The disassembler warns about binaries from an older ptxas, which it reads all the same.
        done = subprocess.run([triton.knobs.nvidia.cuobjdump.path, *options, binary], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"cuobjdump cannot read a compiled kernel: {done.stderr.strip()}")
    return done.stdout


def unset_descriptors(listing: str) -> list[str]:
    """The instructions of a SASS listing that build a descriptor on a register which nothing has set for it.

    A descriptor is formed by adding a 64-bit constant, whose high word names the swizzle, to an address that was
    widened with a zero. With the widening dropped, the high word is added to an unset or stale register,
    which may be a uniform one or a thread's own.
    """
    zeros, faults = {"RZ", "URZ"}, []
    for opcode, text in _INSTRUCTION.findall(listing):
        target, *sources = [operand.strip().removesuffix(".reuse") for operand in text.split(",")]
        registers = set(filter(_REGISTER.fullmatch, sources))
        if opcode in _CARRYING_ADDS and not set(_HIGH_WORDS).isdisjoint(sources) and not registers <= zeros:
            faults.append(f"{opcode} {text}")
        if written := re.fullmatch(r"(U?R)(\d+)", target):
            pair = opcode == "CS2R" or opcode.endswith(".64") or ".WIDE" in opcode
            targets = {f"{written[1]}{int(written[2]) + i}" for i in range(1 + pair)}
            is_zero = opcode in _MOVES and all(source in zeros or source == "SRZ" for source in sources)
            zeros = zeros | targets if is_zero else zeros - targets
    return faults


@functools.cache
def is_sound(compiled: Any) -> bool:
    """The verdict is stored beside the kernel in Triton's cache, since disassembling takes half a second."""
    if compiled.metadata.target.arch != 90:
        return True
    cubin = compiled.asm["cubin"]
    if plainly_sound(cubin, [int(word, 16) for word in _HIGH_WORDS]):
        return True
    store = get_cache_manager(compiled.hash)
    if store.get_file(_SOUND):
        return True
    if unset_descriptors(inspect(cubin, "-sass")):
        return False
    store.put("", _SOUND)
    return True


def sound_options(compile_with: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    """`options`, or if they meet the fault, the same without optimisation: several times slower, but right."""
    for candidate in (options, options | {"ptx_options": "--opt-level=0"}):
        compiled = compile_with(**candidate)
        if compiled is None or is_sound(compiled):
            return candidate
    raise RuntimeError(f"ptxas miscompiles {compiled.name}; set TRITON_PTXAS_PATH to the ptxas of CUDA 13.1 or later")
