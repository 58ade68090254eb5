"""A call beyond a size limit is refused at once, and one just within it is not."""

import pytest
import torch

from kernelcat import NoKernelError, get_kernel
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.device import Device
from kernelcat.verification.verify import tensors_of
from tests.attention.calls import assert_levels, decode_call, extend_call
from tests.far_memory import wait_for_memory
from tests.hardening.calls import mapped
from tests.support import DEVICE, case, each_spec, ints

MILLION = 2**20


def with_rows(tensor, rows):
    return tensor.new_empty(rows, *tensor.shape[1:], device="meta")


@pytest.mark.parametrize("op", CATALOG.ops(), ids=lambda op: op.name)
def test_every_op_refuses_two_billion_rows(op):
    call = cases_of(op).make(None, "cpu")[0]
    tensors = tensors_of(op, call)
    # A flat buffer may have any length, and so may an attribute that the op never reads.
    for size in {len(t) for path, t in tensors.items() if t.dim() > 1 and "blocked_k" not in path}:

        def grown(_, tensor, size=size):
            return with_rows(tensor, 2**31) if tensor.dim() and len(tensor) == size else tensor.to("meta")

        with pytest.raises(ValueError, match=rf"^{op.name}: .*within the limit of 2\^31 - 1 rows"):
            get_kernel(op.name).select(**mapped(op, call, grown))


def test_a_cache_just_within_the_limit_gets_a_kernel():
    op, call = CATALOG.op("attention.decode_attention_fwd"), case("decode_attention_fwd", device="meta", kv_heads=1)
    call |= {name: with_rows(call[name], 2**31 - 1) for name in ("k_buffer", "v_buffer")}
    assert CATALOG.decide(op, (), call, device=Device.named("80")).winner.backend == "triton"


def prefill(op, tokens, dtype):
    """One request with 4 heads, on the meta device."""
    size = {"lengths": [5]} if op == "context_attention_fwd" else {"requests": [(5, 5)]}
    call = case(op, None, "cpu", **size, dtype=dtype, **({} if "context" in op else {"spare_rows": 0}))
    call = mapped(CATALOG.op(f"attention.{op}"), call, lambda _, t: t.to("meta"))
    rows = {name: with_rows(t, tokens) for name, t in call.items() if torch.is_tensor(t) and t.dim() == 3}
    return call | rows | dict.fromkeys(call.keys() & {"max_input_len", "max_len_extend", "max_seqlen_q"}, tokens)


@pytest.mark.parametrize("op", ["context_attention_fwd", "extend_attention_fwd", "paged_attention", "attention"])
def test_a_prefill_that_only_the_reference_could_run_is_refused_if_that_would_take_hours(op):
    kernel = get_kernel(f"attention.{op}")
    assert kernel.select(**prefill(op, MILLION // 2, torch.float64)).backend == "reference"
    with pytest.raises(NoKernelError, match=r"needs at most 2\^40 scores"):
        kernel(**prefill(op, MILLION, torch.float64))


def behind_two_billion(tensor):
    """`tensor` at the end of a flat buffer. On the CPU the pages before it are never touched."""
    wait_for_memory()
    buffer = torch.empty(2**31 + len(tensor), dtype=tensor.dtype, device=DEVICE)
    buffer[2**31 :] = tensor
    return buffer


@each_spec("decode_attention_fwd")
def test_a_list_of_slots_may_be_longer_than_the_limit(kernel):
    call = decode_call([1, 3, 5, 7], [2, 2])
    far = {"kv_indices": behind_two_billion(call["kv_indices"]), "kv_indptr": call["kv_indptr"].long() + 2**31}
    kernel(**call | far)
    assert_levels(call["o"], [2, 6])


@each_spec("extend_attention_fwd")
def test_a_packed_mask_may_be_longer_than_the_limit(kernel):
    mask, starts = behind_two_billion(ints([1, 0, 0, 1], torch.bool)), ints([2**31, 2**31 + 4], torch.int64)
    kernel(**(call := extend_call([], [1, 3], custom_mask=mask, mask_indptr=starts)))
    assert_levels(call["o_extend"], [1, 3])
