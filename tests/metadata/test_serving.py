"""What a server needs of every index and padding kernel: one launch, one compilation, any size, fresh values."""

import contextlib
import sys

import pytest
import torch

from kernelcat import BadIndexError, check_indices, get_kernel, list_kernels
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.verification.verify import tensors_of
from tests.far_memory import arena_of
from tests.support import case, faults_of

triton = pytest.importorskip("triton")


def by_length(batch, n):
    return {"batch": batch, "lengths": (n,)}


def by_width(batch, n):
    return {"batch": batch, "lengths": (n,), "width": n}


def by_tokens(batch, n):
    return {"tokens": batch, "width": n}


def by_new_tokens(batch, n):
    return {"batch": batch, "new": (n,)}


def by_padded_length(batch, n):
    return {"batch": batch, "lengths": (n,), "padded_length": n}


# For each op, the parameters of a case with `batch` requests and lengths or table widths of `n`.
SIZED = {
    "build_unified_kv_indices": lambda batch, n: by_new_tokens(batch, n) | {"prefixes": (n,)},
    "get_num_kv_splits_triton": by_length,
    "prepare_swa_spec_page_table_triton": by_width,
    "normal_decode_set_metadata": lambda batch, n: by_width(batch, n) | {"lengths": (0,), "delta": n},
    "seqlens_expand_triton": by_new_tokens,
    "compute_position_triton": by_new_tokens,
    "expand_prefill_causally": by_new_tokens,
    "build_pa_page_table": lambda batch, n: by_width(batch, n) | {"columns": n},
    "fused_dsa_decode_metadata": by_width,
    "fused_dsa_target_verify_metadata": by_width,
    "fused_dsa_draft_extend_metadata": by_width,
    "build_page_table_positions": by_tokens,
    "build_causal_swa_page_indices": by_tokens,
    "transform_index_page_table_decode": by_tokens,
    "transform_index_page_table_prefill": lambda batch, n: {"batch": batch, "lengths": (2,), "width": n},
    "prepare_trtllm_nope_sparse_metadata": lambda batch, n: {"tokens": batch, "k": n},
    "pad_sequence_with_mask": lambda batch, n: by_padded_length(batch, n) | {"hidden": 40},
    "pad_draft_extend_query": by_padded_length,
    "unpad_draft_extend_output": by_padded_length,
    "create_dcp_kv_indices": lambda batch, n: by_new_tokens(batch, n) | {"prefixes": (n,)},
    "dsa_cp_interleave_q_seqs_kernel": by_length,
}
each_op = pytest.mark.parametrize("name", SIZED)


def launcher(name):
    return CATALOG.launcher(list_kernels(f"attention.{name}", "triton")[0])


def faults(name, call, returned, **sizes):
    """How a finished call differs from the reference on a fresh copy of the case."""
    return faults_of(name, call, returned, case(name, **sizes))


@pytest.fixture
def planned(name, monkeypatch):
    """Gives the one launch of a sized case, without running it: its grid, and what Triton would compile it for."""
    backend = triton.compiler.make_backend(triton.backends.compiler.GPUTarget("cuda", 90, 32))
    launches = []

    def record(kernel, grid, device, *args, **options):
        if not isinstance(kernel, triton.JITFunction):
            kernel = triton.JITFunction(kernel.fn, **kernel.kwargs)
        bind = triton.runtime.jit.create_function_from_signature(kernel.signature, kernel.params, backend)
        launches.append((grid, str(bind(*args, **options)[1:])))

    def plan(batch, n):
        launches.clear()
        launcher(name)(**case(name, **SIZED[name](batch, n)))
        (only,) = launches
        return only

    monkeypatch.setattr(sys.modules[launcher(name).__module__], "launch", record)
    return plan


@each_op
def test_batch_sizes_and_widths_share_one_compilation(planned):
    sizes = [(3, 1), (1, 16), (16, 17), (3, 1000), (1, 1001), (1, 1), (16, 16)]
    assert len({planned(batch, n)[1] for batch, n in sizes}) == 1


@each_op
def test_a_large_batch_stays_off_the_short_grid_axes(planned):
    assert max(planned(66000, 1)[0][1:], default=1) <= 65535


@pytest.mark.parametrize(
    "name",
    [
        "build_unified_kv_indices",
        "seqlens_expand_triton",
        "compute_position_triton",
        "expand_prefill_causally",
        "prepare_swa_spec_page_table_triton",
        "normal_decode_set_metadata",
        "build_pa_page_table",
        "fused_dsa_decode_metadata",
        "create_dcp_kv_indices",
    ],
)
def test_one_long_request_is_spread_over_programs(planned):
    assert torch.Size(planned(1, 50000)[0]).numel() >= 4 * torch.Size(planned(1, 1)[0]).numel()


@pytest.mark.gpu
@each_op
@pytest.mark.parametrize(("batch", "n"), [(66000, 2), (3, 150000)], ids=["many_requests", "long_requests"])
def test_large_calls_match_the_reference(name, batch, n):
    sizes = SIZED[name](batch, n)
    call = case(name, **sizes)
    assert faults(name, call, get_kernel(f"attention.{name}", "triton")(**call), **sizes) == []


@each_op
@pytest.mark.parametrize("captured", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["eager", "captured"])
def test_buffers_that_are_refilled_in_place_are_read_afresh(name, captured):
    op, call = CATALOG.op(f"attention.{name}"), case(name)
    run = get_kernel(op.name, "triton").bind(**call)
    tensors = tensors_of(op, call)
    for tensor in tensors.values():
        tensor.zero_()
    run(**call)
    with contextlib.suppress(BadIndexError):  # sizes of 0 do not add up to the call's tokens
        check_indices(wait=True)
    if captured:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            returned = run(**call)
    for path, values in tensors_of(op, case(name)).items():
        tensors[path].copy_(values)
    if captured:
        graph.replay()
    else:
        returned = run(**call)
    assert faults(name, call, returned) == []


def test_offsets_past_32_bits():
    """Each tensor's rows are spread over more than 2^31 elements. One test, so that only one arena exists at a time."""
    elements, period = 5 << 29, 1 << 20

    def spread(tensor, place):
        if not isinstance(tensor, torch.Tensor) or not 2 < len(tensor) < 64 or tensor.itemsize > 4:
            return tensor
        strides = elements // (len(tensor) - 1) // period * period, *tensor.stride()[1:]
        return (
            arena.view(tensor.dtype).as_strided(tensor.shape, strides, (place << 15) // tensor.itemsize).copy_(tensor)
        )

    def faults_when_spread(name):
        call = {key: spread(value, place) for place, (key, value) in enumerate(case(name).items())}
        return faults(name, call, launcher(name)(**call))

    with arena_of(4 * elements + period) as arena:
        found = {name: faults_when_spread(name) for name in SIZED}
    assert found == {name: [] for name in SIZED}
