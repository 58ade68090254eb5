"""Reads just enough of sm90's machine code to clear most kernels of the fault in `ptxas`, with no disassembler.

An instruction has 16 bytes. Its low 9 bits name the operation and the next 3 the form of its operands. Byte 2 is the
register that it writes, and byte 3 its first source. The second source, or an immediate, is in bytes 4 to 7, and the
third source is byte 8.
"""

from __future__ import annotations

import struct
from collections.abc import Collection, Iterator

_EXECUTABLE = 4
_IMMEDIATE_FORMS = (0x400, 0x800)
_MOV_IMMEDIATE, _UMOV_IMMEDIATE, _UMOV, _UIADD3_IMMEDIATE, _ELECT = 0x802, 0x882, 0xC82, 0x890, 0x02F
_URZ = 63

Instruction = tuple[int, int, int, int, int]


def _functions(cubin: bytes) -> Iterator[list[Instruction]]:
    """The code sections of an ELF file, with each instruction as its opcode, its target and its three sources."""
    (table,), (entry_size, entries) = struct.unpack_from("<Q", cubin, 40), struct.unpack_from("<HH", cubin, 58)
    for entry in range(entries):
        flags, _, start, size = struct.unpack_from("<4Q", cubin, table + entry * entry_size + 8)
        if flags & _EXECUTABLE:
            yield [(low & 0xFFF, *rest) for low, *rest in struct.iter_unpack("<HBBiB7x", cubin[start : start + size])]


def _may_write_uniform(opcode: int) -> bool:
    """Below 0x80 lies the threads' own arithmetic, in which only `ELECT` writes a uniform register."""
    return opcode & 0x1FF >= 0x80 or opcode & 0x1FF == _ELECT


def plainly_sound(cubin: bytes, high_words: Collection[int]) -> bool:
    """Whether each use of these immediates is a move, or a sum with uniform registers that were just set to zero.

    False only means that the disassembler must decide.
    """
    for code in _functions(cubin):
        zeros = {_URZ}
        for opcode, target, first, second, third in code:
            uses_word = opcode & 0xE00 in _IMMEDIATE_FORMS and second in high_words
            is_move = opcode in (_MOV_IMMEDIATE, _UMOV_IMMEDIATE)
            if uses_word and not is_move and not (opcode == _UIADD3_IMMEDIATE and {first, third} <= zeros):
                return False
            if opcode == _UMOV and second == _URZ:
                zeros.add(target)
            elif _may_write_uniform(opcode):
                # Any other instruction may write a pair, which starts at an even register.
                zeros -= ({target} if opcode in (_UMOV, _UIADD3_IMMEDIATE) else {target, target | 1}) - {_URZ}
    return True
