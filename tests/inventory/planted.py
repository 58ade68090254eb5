"""Kernels for any op, as a plug-in might bring them: right ones, and ones with each kind of fault."""

import collections

import torch
import triton
import triton.language as tl

from kernelcat import KernelSpec, get_kernel, register_kernel
from kernelcat.alarms import BOARD, Alarm, role_code
from kernelcat.ops.common.catalog import CATALOG

CALLS = collections.defaultdict(list)
"""By the name of a spec, the calls that it has had."""

_ALARM = Alarm("attention.paged_attention", "seq_lens")


class _Launchers:
    """`LAUNCHERS.fault.op` is the reference in fp32, after which `fault(call, result)` gives what it returns."""

    def __init__(self, fault=None):
        self._fault = fault

    def __getattr__(self, name):
        if self._fault is None:
            return _Launchers(globals()[name])
        op = CATALOG.op(f"attention.{name}")

        def launcher(*args, **kwargs):
            CALLS[self._fault.__name__].append(call := op.bind(args, kwargs))
            return self._fault(call, op.reference(*args, **kwargs))

        return launcher


LAUNCHERS = _Launchers()


def plant(op, fault, priority=100, **fields):
    op, name = CATALOG.op(f"attention.{op}"), fault.__name__
    fields = {"name": name, "priority": priority, "features": op.feature_names, **fields}
    return register_kernel(KernelSpec(op.name, "triton", f"{__name__}:LAUNCHERS.{name}.{op.short_name}", **fields))


def right(call, result):
    return result


def also_right(call, result):
    return result


def a_twentieth_off(call, result):
    return result * 1.05


def wrong_in_long_decodes(call, result):
    return result.flip(1) if call.max_seqlen_q == 1 and call.seq_lens.max() > 300 else result


def wrong_in_large_batches(call, result):
    return result.flip(2) if len(call.seq_lens) > 32 else result


def wrong_in_the_last_row_of_a_prompt(call, result):
    if call.max_seqlen_q > 64:
        result[call.max_seqlen_q - 1, -1] = 0
    return result


def without_its_window(call, result):
    return CATALOG.op("attention.paged_attention").reference(**vars(call) | {"window_left": -1})


def without_its_sinks(call, result):
    return get_kernel("paged_attention", "reference")(**vars(call) | {"sinks": None})


def unwritten(call, result):
    return torch.empty_like(result)


def crying_wolf(call, result):
    BOARD.word.value = _ALARM.number << 32 | role_code("seq_lens")
    return result


def out_of_memory(call, result):
    raise torch.OutOfMemoryError("the card is full")


def without_room_for_large_batches(call, result):
    return out_of_memory(call, result) if len(call.seq_lens) > 32 else wrong_in_the_last_row_of_a_prompt(call, result)


def without_a_workspace(call, result):
    raise RuntimeError("the plan failed") from RuntimeError("CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")


def interrupted(call, result):
    raise KeyboardInterrupt


@triton.jit
def _rejected(out):
    tl.static_assert(False, "this card has no such instruction")


def not_compiling(call, result):
    _rejected[(1,)](result)
    return result


def one_code_off(call, result):
    """In each head of an integer cache."""
    call.k_cache[..., 0] ^= 1
    return result


def one_code_far_off(call, result):
    call.k_cache[0, 0, 0, 0] ^= 64
    return result


def forgetting_its_state(call, result):
    call.states.zero_()
    return result


def shifted(call, result):
    """It calls a handle itself, as a plug-in may."""
    return get_kernel("select_keys", "reference")(**vars(call)).roll(1, -1)


def unwritten_pair(call, result):
    return result[0], torch.empty_like(result[1])


def without_its_branches(call, result):
    call.block_tables[:] = call.block_tables[:: call.branches].repeat_interleave(call.branches, 0)


def without_its_slot_map(call, result):
    CATALOG.op("attention.fill_block_tables").reference(**vars(call) | {"slot_map": None})


def without_its_prefixes(call, result):
    CATALOG.op("attention.pack_tree_mask").reference(**vars(call) | {"prefix_lens": None})


def with_its_keys_turned_twice(call, result):
    return result[0], CATALOG.op("attention.apply_rope").reference(**vars(call) | {"q": result[1], "k": None})[0]


def spoiling(call, result):
    """For any op: it zeroes what it returns, or else the cache or the table that it writes."""
    spoiled = result[0] if isinstance(result, tuple) else result
    if spoiled is None or not spoiled.numel():
        spoiled = next(getattr(call, name) for name in ("k_cache", "block_tables", "tree_mask") if hasattr(call, name))
    spoiled.zero_()
    return result
