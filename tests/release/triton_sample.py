"""Compiles a few kernels with this process's Triton, and prints its version. Each argument is `SPEC:CARD`."""

import sys

import triton

from tests.attention.compilation import compiled_kernels
from tests.compile_time import save_compile_time
from tests.support import case, spec_of

OP = "context_attention_fwd"
MATRIX_INSTRUCTIONS = {"sm90": "wgmma.mma_async", "sm110": "tcgen05.mma"}

if __name__ == "__main__":
    save_compile_time()
    for name, card in (argument.split(":") for argument in sys.argv[1:]):
        kernels = compiled_kernels(spec_of(OP, name), [case(OP, "causal", device="meta")], card)
        assert any(MATRIX_INSTRUCTIONS[card] in kernel.asm["ptx"] for kernel in kernels), (name, card)
    print(triton.__version__)
