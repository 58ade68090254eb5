"""Widening e4m3 on cards that read it as bytes. A GPU runs PTX for that, which the interpreter cannot."""

import re

import numpy as np
import torch
import triton
import triton.language as tl

from kernelcat.kernels.triton.common import fp8
from kernelcat.kernels.triton.common.fp8 import widen
from tests.support import DEVICE

# Every code in each place of a word, beside a NaN, a zero and others.
CODES = torch.arange(256, dtype=torch.uint8)
WORDS = torch.cat(
    [torch.stack([CODES, CODES | 0x7F, CODES * 0, ~CODES], 1).roll(place, 1) for place in range(4)]
).flatten()


def assert_widened(halves):
    want = WORDS.view(torch.float8_e4m3fn).half()
    assert torch.equal(halves.isnan(), want.isnan())
    assert torch.equal(halves.nan_to_num().view(torch.int16), want.nan_to_num().view(torch.int16))


def permuted(low, high, selectors):
    """`prmt`: each nibble picks one of the eight bytes, or with its top bit set, that byte's sign."""
    source, result = np.stack([low, high], 1).view(np.int8), np.empty((len(low), 4), np.int8)
    for place in range(4):
        nibble = int(selectors[0]) >> 4 * place
        result[:, place] = source[:, nibble & 7] >> (7 if nibble & 8 else 0)
    return result.view(np.uint32)[:, 0]


INSTRUCTIONS = {
    "and.b32": np.bitwise_and,
    "or.b32": np.bitwise_or,
    "add.u32": np.add,
    "shl.b32": np.left_shift,
    "mov.b32": np.copy,
    "prmt.b32": permuted,
    "mul.f16x2": lambda a, b: (a.view(np.float16) * b.view(np.float16)).view(np.uint32),
}


def test_the_ptx_gives_every_code_its_value_when_read_by_the_isa():
    words = WORDS.numpy().view(np.uint32)
    registers = {"$2": words}
    for opcode, operands in re.findall(r"^ +(\w\S+) (.*);$", fp8._FOUR_E4M3.value, re.MULTILINE):
        target, *names = operands.split(", ")
        sources = [np.full_like(words, int(name, 0)) if name[0].isdigit() else registers[name] for name in names]
        registers[target] = INSTRUCTIONS[opcode](*sources)
    assert_widened(torch.from_numpy(np.stack([registers["$0"], registers["$1"]], 1).view(np.float16)).flatten())


@triton.jit
def _widen_all(codes, halves, COUNT: tl.constexpr):
    place = tl.arange(0, COUNT)
    tl.store(halves + place, widen(tl.load(codes + place), tl.float16))


def test_a_kernel_gives_every_code_its_value():
    halves = torch.empty(len(WORDS), dtype=torch.float16, device=DEVICE)
    _widen_all[(1,)](WORDS.to(DEVICE), halves, len(WORDS))
    assert_widened(halves.cpu())
