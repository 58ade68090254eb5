"""The reader of machine code may clear a kernel only where the disassembler would."""

import struct

import pytest

from kernelcat.kernels.triton.compat.sass import plainly_sound

# Both halves of each instruction, as cuobjdump prints them.
ZERO_UR18 = 0x0000003F00127C82, 0x000FE40008000000  # UMOV UR18, URZ
ZERO_UR4 = 0x0000003F00047C82, 0x000FE20008000000  # UMOV UR4, URZ
MOVE = 0x4000004000177882, 0x000FE20000000000  # UMOV UR23, 0x40000040
ADD_TO_UR18 = 0x40000040121B7890, 0x000FE400087FE43F  # UIADD3.X UR27, UR18, 0x40000040, URZ, UP0, !UPT
ADD_TO_UR4 = 0x4000004004197890, 0x000FE20008FFE43F  # UIADD3.X UR25, UR4, 0x40000040, URZ, UP1, !UPT
SET_UR18 = 0x000000043F127899, 0x000FC80008011612  # USHF.R.U32.HI UR18, URZ, 0x4, UR18
SET_R4 = 0x0000082004047812, 0x000FE200078EC0FF  # LOP3.LUT R4, R4, 0x820, RZ, 0xc0, !PT


def cubin_of(instructions):
    """An ELF header, the code, and the header of its one section."""
    code = b"".join(struct.pack("<QQ", *halves) for halves in instructions)
    return struct.pack("<40xQ10xHH2x", 64 + len(code), 64, 1) + code + struct.pack("<8x4Q24x", 6, 0, 64, len(code))


@pytest.mark.parametrize(
    ("instructions", "cleared"),
    [
        ([MOVE], True),
        ([ZERO_UR18, ADD_TO_UR18], True),
        ([ZERO_UR4, SET_R4, ADD_TO_UR4], True),
        ([ADD_TO_UR18], False),
        ([ZERO_UR4, ADD_TO_UR18], False),
        ([ZERO_UR18, SET_UR18, ADD_TO_UR18], False),
        ([ZERO_UR18, ADD_TO_UR18, SET_UR18, ADD_TO_UR18], False),
    ],
)
def test_a_high_word_is_cleared_only_beside_a_fresh_zero(instructions, cleared):
    assert plainly_sound(cubin_of(instructions), [0x40000040]) == cleared
