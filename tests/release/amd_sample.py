"""Checks of the code for AMD's cards, which need Triton 3.8 or later without its interpreter: `python -m` this."""

import re

from tests.attention.compilation import compiled_kernels
from tests.compile_time import save_compile_time
from tests.support import case, spec_of


def fp32_products_keep_their_precision():
    op = "context_attention_fwd"
    kernels = compiled_kernels(spec_of(op), [case(op, "float32", device="meta")], "gfx942")
    products = {name for kernel in kernels for name in re.findall(r"v_mfma_\w+", kernel.asm["amdgcn"])}
    assert products and all(re.fullmatch(r"v_mfma_f32_\d+x\d+x\d+_f32", name) for name in products), products


def one_process_compiles_for_both_makers():
    """The kernel's report of a bad index has inline PTX, which only NVIDIA's cards may get."""
    op = "write_fp8_rows"
    [amd], [nvidia] = (compiled_kernels(spec_of(op), [case(op, device="meta")], card) for card in ("gfx950", "sm80"))
    assert "mov.b64 $0" in nvidia.asm["llir"] and "mov.b64 $0" not in amd.asm["llir"]
    assert 64 * amd.metadata.num_warps == max(32 * nvidia.metadata.num_warps, 64)


def a_loaded_mask_compiles():
    """With its loads pipelined, Triton 3.9 fails on this call."""
    save_compile_time()
    op = "extend_attention_fwd"
    assert compiled_kernels(spec_of(op, "unsplit"), [case(op, "everything", device="meta")], "gfx942")


if __name__ == "__main__":
    save_compile_time()
    fp32_products_keep_their_precision()
    one_process_compiles_for_both_makers()
