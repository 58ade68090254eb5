"""Checks on compiled kernels, which need a process where Triton is not interpreted: `python -m` this with a name."""

import re
import sys
from unittest import mock

import torch

from kernelcat.inventory.compile.cross_compile import gpu_like
from kernelcat.kernels.triton.attention.plan.plan import Plan
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.device import Device
from tests.absent_card import compiling_for, kernels_after_each
from tests.support import case, spec_of


def compiled_kernels(spec, calls, sm):
    """The distinct kernels that `spec` compiles on that card for the calls that it accepts there."""
    op, device = CATALOG.op(spec.op), Device.named(str(sm))
    with compiling_for(gpu_like(device)) as kernels:
        for call in calls:
            if CATALOG.decide(op, (), call, pin=spec.backend, name=spec.name, device=device).winner:
                CATALOG.launcher(spec)(**call)
    return kernels


def assert_one_call_compiles_all(spec, op, changes, **fixed):
    calls = [case(op, device="meta", **fixed, **change) for change in changes]
    for call in calls:
        call |= {name: call[name].long() for name in ("kv_indices",) if name in call}
    counts = kernels_after_each(CATALOG.launcher(spec), calls)
    assert counts[0] > 0
    assert set(counts) == {counts[0]}, (op, counts)


def lengths_compile_nothing():
    batches = [[1], [16] * 16, [17] * 3, [1000, 0], [100000], [3] * 1001]
    op = "decode_attention_fwd"
    assert_one_call_compiles_all(spec_of(op), op, [{"lengths": lengths} for lengths in batches])
    op = "context_attention_fwd"
    assert_one_call_compiles_all(spec_of(op, "hopper"), op, [{"lengths": lengths} for lengths in batches])
    requests = [[(16, 4)], [(0, 1)], [(0, 4096)] * 3, [(30000, 64)], [(17, 16)] * 16, [(0, 3), (5, 1001)]]
    op = "extend_attention_fwd"
    assert_one_call_compiles_all(spec_of(op), op, [{"requests": batch} for batch in requests], lse=True)


def tiles_fit_small_cards():
    """sm86, sm89 and sm120 have 99 KiB a block, and sm86 has no e4m3."""
    wanted = [
        ("context_attention_fwd", {"head_dim": 128}, 89),
        ("context_attention_fwd", {"head_dim": 256}, 86),
        ("context_attention_fwd", {"head_dim": 256}, 120),
        ("decode_attention_fwd", {"name": "mla_128_heads"}, 120),
        # The estimate is too low here, so the tile has to shrink after compiling.
        ("decode_attention_fwd", {"name": "mla_128_heads", "kv_dtype": torch.float8_e4m3fn}, 86),
        ("decode_attention_fwd", {"head_dim": 256, "kv_dtype": torch.float8_e4m3fn}, 86),
    ]
    for op, parameters, sm in wanted:
        kernels = compiled_kernels(spec_of(op), [case(op, device="meta", **parameters)], sm)
        assert kernels
        assert max(kernel.metadata.shared for kernel in kernels) <= 101376, (op, parameters, sm)


def hopper_kernels_use_its_instructions():
    gathered = "wgmma.mma_async", "setmaxnreg", "fence.proxy.async"
    for op, parameters, instructions in (
        ("context_attention_fwd", {"name": "causal"}, (*gathered, "cp.async.bulk.tensor")),
        ("decode_attention_fwd", {"name": "mla"}, gathered),
        ("paged_attention", {"head_dim": 128, "page": 16}, (*gathered, "cp.async.bulk.tensor")),
        ("paged_attention", {"head_dim": 256, "page": 16}, gathered),
    ):
        with mock.patch.object(Plan, "compile_all"):
            call = case(op, device="meta", **parameters, **{"requests": [(900, 900)]} if "page" in parameters else {})
            *_, kernel = (k for k in compiled_kernels(spec_of(op, "hopper"), [call], 90) if "sm90" in k.name)
        assert kernel.metadata.shared <= Device.named("90").shared_bytes
        assert all(instruction in kernel.asm["ptx"] for instruction in instructions), op
        assert_waits_first(kernel)


def assert_waits_first(kernel):
    """A kernel that may start before the previous one ends must wait for it before it touches global memory."""
    first = re.search(r"griddepcontrol\.wait|\b(ld|st|atom|red|cp\.async)[\w.:]*\.global", kernel.asm["ptx"])
    assert kernel.metadata.launch_pdl and first[0] == "griddepcontrol.wait", kernel.name


def overlapped_launches_wait_first():
    for op in ("decode_attention_fwd", "flash_decode_with_topk_idx"):
        with mock.patch.object(Plan, "compile_all"):
            kernels = compiled_kernels(spec_of(op), [case(op, device="meta")], 90)
        overlapped = [kernel for kernel in kernels if kernel.metadata.launch_pdl]
        assert overlapped, op
        for kernel in overlapped:
            assert_waits_first(kernel)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
