"""Whether a spec gives the reference's results for one of a warm-up's calls, on the device where it will serve."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelcat.alarms import BadIndexError, check_indices
from kernelcat.ops.common.cases import Cases, Rounded, cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.ops.common.dtypes import narrow
from kernelcat.ops.indexer.formats import format_of
from kernelcat.ops.indexer.write import write_index_keys
from kernelcat.ops.sparse.fp8_rows import write_fp8_rows
from kernelcat.registry.errors import cause
from kernelcat.registry.op import Arguments, Op
from kernelcat.registry.results import map_parts
from kernelcat.registry.spec import KernelSpec
from kernelcat.serving.compare_call import faults_of, private
from kernelcat.serving.forks import root_cause
from kernelcat.serving.model_calls import JUDGED_REQUESTS, Keywords
from kernelcat.serving.values import Values, laid_out_like
from kernelcat.verification.verify import poisoned_allocations, still_works

# The arguments of a padded `attention` whose first axis counts the requests, if they have at least so many axes.
_BY_REQUEST = {"custom_mask": 4, "relative_bias": 4, "out_block_scales": 4, "q_scale": 2, "alibi_slopes": 2}
_BY_REQUEST |= dict.fromkeys(
    ("q", "k", "v", "qv", "out", "q_ranges", "kv_ranges", "position_offsets", "tree_mask", "key_bounds"), 2
)
# In the words of the driver, of cuBLAS, and of the host's allocators.
_NO_MEMORY = re.compile("out of memory|alloc_failed|can(no|')t allocate memory", re.IGNORECASE)


class KernelFaultError(Exception):
    """A spec has failed. The message goes on from "it"."""


class CannotCompareError(Exception):
    """The reference has failed, which says nothing of the spec."""


def is_lack_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    is_named = isinstance(error, (torch.OutOfMemoryError, MemoryError)) or _NO_MEMORY.search(str(error))
    return bool(is_named) or is_lack_of_memory(error.__cause__)


def launch(spec: KernelSpec, call: Keywords, device: torch.device) -> Any:
    """The result of a valid call, once the device has finished it. Lack of memory is no fault of the spec."""
    try:
        with poisoned_allocations():
            returned = CATALOG.launcher(spec)(**call)
        check_indices(wait=device.type == "cuda")
    except Exception as error:
        if isinstance(error, BadIndexError) or is_lack_of_memory(error):
            raise
        if not still_works(str(device)):
            advice = "no other kernel can take its place in this process"
            raise RuntimeError(f"{spec.op}: {spec.label} has left {device} unusable, so {advice}") from error
        raise KernelFaultError(f"fails to compile, load or run: {root_cause(error)}") from None
    return returned


def prove(op: Op, spec: KernelSpec, call: Keywords, make: Values) -> None:
    """Raise `KernelFaultError` unless `spec` matches the reference on copies of the call's tensors."""
    call = _RESTATED[op.name](call, make) if op.name in _RESTATED else call
    try:
        op.enforce(op.check_values, op.bind((), call))
        trial, twin = private(op, call), private(op, call)
    except Exception as error:
        raise CannotCompareError(cause(error)) from None
    try:
        returned = launch(spec, trial, make.device)
    except BadIndexError as report:
        # The process has one report for all its threads. It is this spec's only if it comes again.
        try:
            launch(spec, private(op, call), make.device)
        except BadIndexError:
            raise KernelFaultError("reports a bad index in a call that has none") from None
        raise report from None
    if op.name == "attention.attention" and call["q"].dim() == 4:
        trial, twin = _first_requests(trial), _first_requests(twin)
        returned = map_parts(lambda part: part[:JUDGED_REQUESTS] if isinstance(part, Tensor) else part, returned)
    try:
        faults = faults_of(op, spec, trial, returned, twin, _judge(op, call))
    except Exception as error:
        raise CannotCompareError(cause(error)) from None
    if faults:
        raise KernelFaultError(f"differs from the reference: {'; '.join(faults)}")


def _first_requests(call: Keywords) -> Keywords:
    """The reference would take long over a padded batch of hundreds."""

    def cut(name: str, value: Any) -> Any:
        by_request = isinstance(value, Tensor) and name in _BY_REQUEST and value.dim() >= _BY_REQUEST[name]
        return value[:JUDGED_REQUESTS] if by_request else value

    cuts = {name: cut(name, value) for name, value in call.items()}
    if call.get("out_scales_swizzled"):  # these come in tiles of 128 rows
        cuts["out_block_scales"] = call["out_block_scales"][: -(-cuts["q"].shape[:2].numel() // 128) * 128]
    return cuts


def _judge(op: Op, call: Keywords) -> Cases | None:
    """The op's cases, if they need a change for inputs that were not picked to avoid the boundaries of rounding."""
    if op.name == "attention.write_paged_kv" and not call["k_cache"].is_floating_point() and (cases := cases_of(op)):
        return dataclasses.replace(cases, rounded=_without_near_ties)
    return None


def _without_near_ties(a: Arguments, got: dict[str, Any], want: dict[str, Any]) -> dict[str, Rounded]:
    """After a norm or RoPE in fp32, about one value in 100,000 gets the integer code next to that of float64.

    If that is an NVFP4 block's scale, the block's 8 bytes change with it.
    """
    allowed = 8 + len(a.slots) * a.k_cache[0].numel() // a.k_cache.shape[2 if a.kv_layout == "HND" else 1] // 2000

    def is_close(name: str) -> bool:
        apart = (got[name].short() - want[name].short()).abs()
        return int(apart.count_nonzero()) <= allowed and (want[name].dtype != torch.int8 or int(apart.max()) <= 1)

    return {name: Rounded(want[name], want[name]) for name in ("k_cache", "v_cache") if name in got and is_close(name)}


def _whole(make: Values, *shape: int, dtype: torch.dtype, std: float) -> Tensor:
    return narrow(make.normal(*shape, dtype=torch.float32, std=std).round_(), dtype)


def _with_exact_scores(call: Keywords, make: Values) -> Keywords:
    """Small whole numbers have exact scores. Otherwise a near tie would let a right kernel choose another key."""
    call = dict(call)
    for name, std in (("q", 1), ("weights", 8)):
        if (like := call.get(name)) is not None:
            # With the strides that the layer passes, for which the kernel is compiled.
            call[name] = laid_out_like(like, _whole(make, *like.shape, dtype=like.dtype, std=std))
    cache, dim = laid_out_like(call["k_cache"], call["k_cache"]), call["q"].shape[2]
    slots, kind = torch.arange(cache.shape[:2].numel(), device=cache.device), format_of(cache, dim)
    keys = _whole(make, len(slots), dim, dtype=cache.dtype if kind == "plain" else torch.float32, std=2)
    write_index_keys(keys, cache, slots, power_of_two_scales=kind == "fp8")
    return call | {"k_cache": cache}


def _with_written_rows(call: Keywords, make: Values) -> Keywords:
    """A cache of fp8 rows cannot be filled with any bytes, so it arrives mostly empty."""
    if call["k_cache"].dtype != torch.uint8:
        return call
    cache = laid_out_like(call["k_cache"], call["k_cache"])
    slots = torch.arange(cache.shape[:2].numel(), device=cache.device)
    write_fp8_rows(make.normal(len(slots), call["q"].shape[2], dtype=torch.float32), cache, slots)
    return call | {"k_cache": cache}


_RESTATED: dict[str, Callable[[Keywords, Values], Keywords]] = {
    "attention.index_scores": _with_exact_scores,
    "attention.select_keys": _with_exact_scores,
    "attention.select_blocks": _with_exact_scores,
    "attention.sparse_attention": _with_written_rows,
}
