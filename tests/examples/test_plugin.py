"""The example plug-in's kernels, compiled for a card that is absent."""

from tests.support import python

PROGRAM = """
import sys, torch
sys.path.insert(0, "examples/plugin")
from kernelcat_example.kernels import output_gate
from tests.absent_card import H100, compiling_for

x = torch.empty(2**31 + 8, dtype=torch.float16, device="meta")
with compiling_for(H100) as kernels:
    output_gate(x, x)
print(kernels[0].src.signature["count"])
"""


def test_the_gate_counts_more_elements_than_int32_holds():
    run = python("-c", PROGRAM, CUDA_VISIBLE_DEVICES="")
    assert run.stdout == "i64\n", run.stderr
