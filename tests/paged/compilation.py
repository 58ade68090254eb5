"""Checks on compiled kernels, which need a process where Triton is not interpreted: `python -m` this with names."""

import re
import sys

import torch

from kernelcat.kernels.triton.attention.paged import launchers
from kernelcat.kernels.triton.attention.sm90 import launchers as hopper
from kernelcat.kernels.triton.runtime.hardware import Gpu
from tests.absent_card import H100, compiling_for, kernels_after_each
from tests.support import case

SMALL = Gpu(86, 101376, 84)
COUNTS = [(1, 16), (3, 1), (16, 17), (2, 256), (1, 1000), (17, 1001)]


def assert_one_call_compiles_all(op, batches, **fixed):
    calls = (case(op, device="cpu", requests=requests, spare_rows=0, **fixed) for requests in batches)
    counts = kernels_after_each(getattr(launchers, op), calls)
    assert counts[0] > 0
    assert set(counts) == {counts[0]}, (op, fixed, counts)


def lengths_compile_nothing():
    """With them change the widths of tables and trees, and the strides of masks and of padded tensors."""
    decodes = [[(length, 1)] * batch for batch, length in COUNTS]
    prefills = [[(length + 15, min(length + 1, 64))] * batch for batch, length in COUNTS]
    tables = {"uses": ("custom_mask", "relative_table", "tree_mask", "position_offsets"), "return_lse": True}
    small = {"heads": 2, "kv_heads": 1, "head_dim": 16}
    for batches in (decodes, prefills):
        assert_one_call_compiles_all("paged_attention", batches, page=1, beams=True, **small, **tables)
        assert_one_call_compiles_all("attention", batches, **small, **tables)
        assert_one_call_compiles_all(
            "attention", batches, form="padded", layout="HND", **small | {"head_dim": 72}, **tables
        )


def lengths_compile_nothing_on_hopper():
    for most in (1, 4, 16, 200):
        batches = [[(length + most, most)] * batch for batch, length in COUNTS]
        batches += [[(900, tokens)] for tokens in (2, 8, 9, 64) if most > 1]
        calls = (case("paged_attention", device="cpu", requests=requests, heads=4, kv_heads=1) for requests in batches)
        counts = kernels_after_each(hopper.paged_attention, calls)
        assert counts[0] > 0
        assert set(counts) == {counts[0]}, (most, counts)


def odd_widths_are_loaded_16_bytes_at_a_time():
    with compiling_for(SMALL) as kernels:
        launchers.attention_unsplit(**case("attention", "tower_72", "cpu"))
    assert re.search(r"cp\.async\.cg\.shared\.global.*0x10", kernels[0].asm["ptx"])
    assert not re.search(r"ld\.global\.[bu]16", kernels[0].asm["ptx"])


def unpacked_operands_are_no_wider_than_their_products():
    """Four threads share a row of an operand, `kWidth` elements each. Triton gets a shorter product wrong."""
    formats = (
        {"kv_dtype": torch.uint8, "beams": True, "uses": ("nvfp4_output",)},
        {"kv_dtype": torch.float8_e5m2, "uses": ("shift",), "shift_is_neox": False},
    )
    for changes in formats:
        with compiling_for(SMALL) as kernels:
            launchers.paged_attention_unsplit(**case("paged_attention", device="cpu", head_dim=48, **changes))
        products = re.findall(r"tt\.dot .*? tensor<\d+x(\d+)x.*?kWidth = (\d+)", kernels[0].asm["ttgir"])
        assert min(int(length) for length, _ in products) == 16
        assert all(int(length) >= 4 * int(width) for length, width in products), products


def fp8_queries_meet_fp8_instructions():
    with compiling_for(H100) as kernels:
        launchers.paged_attention_unsplit(**case("paged_attention", "fp8_queries", "cpu"))
    assert re.search(r"wgmma\.mma_async\S*e4m3\.e4m3", kernels[0].asm["ptx"])


def unpacked_operands_compile_for_sm100():
    for name, changes in (("int8_cache", {}), ("nvfp4_cache", {}), ("shift", {"shift_is_neox": False})):
        with compiling_for(Gpu(100, 232448, 148)) as kernels:
            launchers.paged_attention_unsplit(**case("paged_attention", name, "cpu", **changes))
        assert kernels, name


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
