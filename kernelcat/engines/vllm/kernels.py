"""The layers' ops, and what plain and MLA layers share: attending to a paged cache, and compiling that beforehand."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.utils.mem_utils import active_peak_tracker

from kernelcat import get_kernel, warm_up, warming_up
from kernelcat.engines.vllm.bounds import LayerMask

attention = get_kernel("attention.attention")
paged_attention = get_kernel("attention.paged_attention")
write_paged_kv = get_kernel("attention.write_paged_kv")
apply_rope = get_kernel("attention.apply_rope")
write_index_keys = get_kernel("attention.write_index_keys")
select_keys = get_kernel("attention.select_keys")
write_fp8_rows = get_kernel("attention.write_fp8_rows")
sparse_attention = get_kernel("attention.sparse_attention")
causal_conv1d = get_kernel("attention.causal_conv1d")
gated_delta_rule = get_kernel("attention.gated_delta_rule")
mamba2 = get_kernel("attention.mamba2")

# vLLM allocates these caches as bytes.
FP8_CACHES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}

# vLLM's merge between ranks drops a part whose LSE is NaN, which would hide a row that a bad index has spoiled.
# With this LSE, which even fp16 holds, the row's NaN takes all the weight.
_OVERRIDING_LSE = 6e4

Options = dict[str, Any]
_warm: set[str] = set()
_used_parts: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()
_SERVING = contextlib.nullcontext()


@dataclass
class KernelcatMetadata:
    """A batch as `paged_attention` takes it. The names are vLLM's, whose wrappers of a backend set some of them.

    `key_bounds` has the whole mask of each kind of layer, in place of `causal` and the window. If `sharded`, it and
    `seq_lens` count only the keys of this rank.
    """

    block_table: Tensor
    query_start_loc: Tensor
    seq_lens: Tensor
    max_query_len: int
    causal: bool = True
    key_bounds: dict[LayerMask, Tensor] | None = None
    sharded: bool = False
    slot_mapping: Tensor | None = None


def follow_batch_invariance() -> None:
    if envs.VLLM_BATCH_INVARIANT:
        os.environ["KERNELCAT_BATCH_INVARIANT"] = "1"


def warm_up_once(*dims: int, **options: Any) -> None:
    """`warm_up`, unless an earlier layer had the same dims and options."""
    described = {name: (x.dtype, x.shape) if isinstance(x, Tensor) else x for name, x in options.items()}
    if (kind := repr((dims, described, envs.VLLM_BATCH_INVARIANT))) not in _warm:
        warm_up(*dims, **options)
        _warm.add(kind)


@contextlib.contextmanager
def _warming_up_unmeasured() -> Iterator[None]:
    """vLLM keeps the peak of its start-up steps out of the KV cache. Like its own compilations, ours must not count."""
    tracker = active_peak_tracker.get()
    peak_before = tracker.allocated_peak() if tracker else 0
    with warming_up():
        yield
    if tracker:
        tracker.exclude_since(peak_before)


def warming_up_if(is_first: bool) -> contextlib.AbstractContextManager[None]:
    """vLLM does not see the memory that the block's calls take, so they must take none, or be made again."""
    return _warming_up_unmeasured() if is_first else _SERVING


def _is_profiling() -> bool:
    """Only the steps before vLLM has a cache lack metadata. An idle rank's dummy batches have it."""
    return get_forward_context().attn_metadata is None


def warming_up_at_start(layer: Any, part: str) -> contextlib.AbstractContextManager[None]:
    """While vLLM profiles, or at the part's first use: a worker that joins by elastic scaling never profiles."""
    used = _used_parts.setdefault(layer, set())
    is_first = part not in used
    used.add(part)
    return warming_up_if(is_first or _is_profiling())


def warmed_up_at_start(method: Callable[..., None]) -> Callable[..., None]:
    """For a layer's method. While vLLM profiles, it serves no tokens, and runs again to have its scratch measured."""

    @functools.wraps(method)
    def run(layer: Any, *args: Any, **kwargs: Any) -> None:
        with warming_up_at_start(layer, method.__name__):
            method(layer, *args, **kwargs)
        if _is_profiling():
            method(layer, *args, **kwargs)

    return run


class LayerKernels:
    """One layer's calls. `options` are those of all its steps, and `may_bound` says if any step has `key_bounds`."""

    def __init__(self, options: Options, mask: LayerMask, may_bound: bool) -> None:
        self._mask, self._may_bound = mask, may_bound
        window = {"window_left": mask.window_left} if mask.window_left >= 0 else {}
        # Without causality, vLLM's windows are two-sided.
        both_ways = window | {"window_right": mask.window_left} if window else {}
        self._bounded = options | {"causal": False}
        self.by_causality = {True: options | window, False: self._bounded | both_ways}
        self._rehearsed: set[tuple[Any, ...]] = set()

    def warm_up(self, *dims: int, causalities: Iterable[bool], device: torch.device, **more: Any) -> None:
        """Compile in parallel for a dense cache. `more` holds the arguments of `warm_up` and of `attend`."""
        variants = [self.by_causality[causal] for causal in causalities]
        if self._may_bound:
            variants.append(self._bounded | {"key_bounds": torch.zeros(1, 2, dtype=torch.int32, device=device)})
        for options in variants:
            warm_up_once(*dims, ops=["paged_attention"], kv_layout="HND", device=device, **options, **more)

    def attend(self, q: Tensor, k_cache: Tensor, v_cache: Tensor, step: KernelcatMetadata, **more: Any) -> Any:
        out = more.get("out")
        layout = k_cache.shape, k_cache.stride(), step.causal, out is not None and out.dtype
        if layout not in self._rehearsed and not torch.cuda.is_current_stream_capturing():
            self._rehearsed.add(layout)
            with _warming_up_unmeasured():
                self._rehearse(q, k_cache, v_cache, step, more)
        if step.key_bounds is None:
            options = self.by_causality[step.causal]
        else:
            options = self._bounded | {"key_bounds": step.key_bounds[self._mask][: q.shape[0]]}
        batch = step.block_table, step.query_start_loc, step.seq_lens, step.max_query_len
        result = paged_attention(q, k_cache, v_cache, *batch, kv_layout="HND", **options, **more)
        if isinstance(result, tuple):
            result[1].nan_to_num_(_OVERRIDING_LSE, math.inf, -math.inf)
        return result

    def _rehearse(self, q: Tensor, k_cache: Tensor, v_cache: Tensor, step: KernelcatMetadata, more: Options) -> None:
        """Run each kind of step on a request without tokens, when vLLM's start-up first shows us the real tensors.

        This compiles and checks what `warm_up` cannot foresee: a cache with padded pages, or an output that
        `torch.compile` has chosen to quantise. The kernels for strides beyond 32 bits are only compiled.
        """
        zeros = step.seq_lens.new_zeros(max(2 * len(q), 2))
        masks: list[dict[LayerMask, Tensor] | None] = [] if step.sharded else [None]
        if self._may_bound:
            masks.append({self._mask: zeros.view(-1, 2)})
        for key_bounds in masks:
            for longest in (1, 2):
                empty = KernelcatMetadata(step.block_table[:1], zeros[:2], zeros[:1], longest, step.causal, key_bounds)
                self.attend(q, k_cache, v_cache, empty, **more)
