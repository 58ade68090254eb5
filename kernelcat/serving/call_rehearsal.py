"""The rehearsal of one call of an engine: the same strides, dtypes and options, on other batches and new tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry import settings
from kernelcat.registry.op import Op
from kernelcat.serving import batches
from kernelcat.serving.batches import ANY_BATCH, SLOTS, Batch
from kernelcat.serving.model_calls import Keywords
from kernelcat.serving.option_values import OptionValues
from kernelcat.serving.storage_views import extent, mapped
from kernelcat.serving.values import Values, laid_out_like, layout_of
from kernelcat.serving.warm_up import Stage, rehearse

_RECURRENT = ("causal_conv1d", "gated_delta_rule", "mamba2")
_SELECTING = ("select_keys", "select_blocks")
_WRITING = ("write_paged_kv", "write_index_keys", "write_fp8_rows")
_ATTENDING = ("paged_attention", "sparse_attention")
# These have no dims, so their own cases serve, with the call's options and dtypes.
_METADATA = {"fill_block_tables": batches.block_table_cases, "pack_tree_mask": batches.tree_mask_cases}
_OPS = {f"attention.{op}" for op in (*_ATTENDING, *_RECURRENT, *_SELECTING, *_WRITING, *_METADATA, "apply_rope")}

# The arguments of these ops whose first axis counts pages or states, and those with a row of numbers for each token.
_POOLS = ("k_cache", "v_cache", "k_block_scales", "v_block_scales", "cache", "states")
_ROWS = ("q", "k", "v", "qv", "qkv", "kv", "x", "a", "b", "dt", "B", "C", "weights", "out")
# A few pages of a pool whose outermost axis is another would span all of it. Beyond these bytes they are made dense.
_WIDEST_VIEW = 1 << 26
# A longer request in a batch of trees is a prompt.
_LARGEST_TREE = 16


def _page_and_heads(call: Keywords) -> tuple[int, int]:
    cache = call.get("k_cache", call.get("cache"))
    if cache is None or cache.dim() == 3:
        return 1 if cache is None else cache.shape[1], 1
    return cache.shape[2:0:-1] if call.get("kv_layout") == "HND" else cache.shape[1:3]


def _laid_out(like: Tensor, values: Tensor) -> Tensor:
    """With the strides of `like`, unless they follow the batch, as a table's do, or would take too much memory."""
    if like.shape[1:] != values.shape[1:]:
        return values
    inner = 1 + sum((size - 1) * step for size, step in zip(like.shape[1:], like.stride()[1:], strict=True))
    apart = like.stride(0) >= inner or (like.stride(0) > 0 and len(values) <= len(like))
    span = (inner + len(values) * like.stride(0)) * like.itemsize
    return laid_out_like(like, values) if apart and span <= max(_WIDEST_VIEW, 4 * values.nbytes) else values


def batches_of(op: Op, call: Keywords, sm_count: int) -> list[Batch]:
    """Those that reach the kernels which serve calls like this one."""
    if op.short_name in _RECURRENT:
        states = call["states"]
        return batches.recurrent_batches(states.shape[1] if states.dim() == 4 else max(sm_count, 1), sm_count)
    if op.short_name in _SELECTING:
        return batches.choosing_batches(call)
    if op.short_name not in _ATTENDING:
        return [ANY_BATCH]
    (_, heads, width), kv_heads = call["q"].shape, _page_and_heads(call)[1]
    if op.short_name == "sparse_attention":
        return batches.sparse_batches(heads, kv_heads, width, sm_count)
    width += 0 if call["qv"] is None else call["qv"].shape[2]
    return batches.attention_batches(heads, kv_heads, width, sm_count, call)


@dataclasses.dataclass(frozen=True)
class CallRehearsal:
    """`like` is the call with its tensors on "meta". If `shared_kv`, its values are the start of its keys."""

    op: Op
    like: Mapping[str, Any]
    shared_kv: bool

    def __call__(self, stage: Stage) -> None:
        like, cases = dict(self.like), _METADATA.get(self.op.short_name)
        for batch in cases(like) if cases else batches_of(self.op, like, stage.card.sm_count):
            if stage.wants(self.op):
                with stage.if_it_fits():
                    stage.check(self.op, self._call(batch, stage.make))

    def _call(self, batch: Batch | Keywords, make: Values) -> Keywords:
        if isinstance(batch, Batch):
            return _Rebatching(self, batch, make).call()
        cases = cases_of(self.op)
        assert cases is not None
        call = dict(self.like)
        for name, value in cases.build(make, **batch).items():
            call[name] = _laid_out(call[name], value.to(call[name].dtype)) if isinstance(value, Tensor) else value
        return call

    def for_later(self) -> CallRehearsal:
        return self


class _Rebatching:
    def __init__(self, rehearsal: CallRehearsal, batch: Batch, make: Values) -> None:
        self._rehearsal, self._like, self._batch, self._make = rehearsal, dict(rehearsal.like), batch, make
        self._page = _page_and_heads(self._like)[0]
        self._given = OptionValues(self._like, batch, self._page, make)
        # A request has its own state, one that it saves, and two of its drafts.
        per_request = 1 + (self._like.get("save_at") is not None) + 2 * (self._like.get("draft_slots") is not None)
        self._states, self._pages = per_request * len(batch.requests), max(-(-SLOTS // self._page), 4)

    def call(self) -> Keywords:
        call = {name: self._argument(name, like) for name, like in self._like.items()}
        for keys, values in (("k_cache", "v_cache"), ("k_block_scales", "v_block_scales")):
            if self._rehearsal.shared_kv and call.get(values) is not None:
                call[values] = call[keys][..., : call[values].shape[-1]]
        return call | ({"max_seqlen_q": self._batch.longest} if "max_seqlen_q" in call else {})

    def _argument(self, name: str, like: Any) -> Any:
        if not isinstance(like, Tensor):
            return like
        if name in _POOLS:
            return self._pool(name, like)
        if name in _ROWS or (name == "dt_bias" and self._like.get("dt_softplus") is False):
            shape = like.shape if name == "dt_bias" else (self._batch.rows, *like.shape[1:])
            return _laid_out(like, self._rows(name, shape, like.dtype))
        if name == "table":
            return _laid_out(like, self._make.cos_sin(self._given.angles, like.shape[1], like.dtype))
        if (indices := self._indices(name, like)) is not None:
            return _laid_out(like, self._make.ints(indices, like.dtype))
        return self._given.like(name, like)

    def _pool(self, name: str, like: Tensor) -> Tensor:
        shape = self._states if name == "states" else self._pages, *like.shape[1:]
        if name.endswith("_block_scales"):
            values = self._make.uniform(shape, 0.2, 0.5, like.dtype)
        elif like.dtype == torch.uint8 and self._like.get("k_block_scales") is None:
            values = torch.zeros(shape, dtype=like.dtype, device=self._make.device)  # rows with their own scales
        else:
            std = self._given.cache_spread("v_scale" if name == "v_cache" else "k_scale", like.dtype)[0]
            values = self._make.stored(*shape, dtype=like.dtype, std=std)
        return _laid_out(like, values)

    def _rows(self, name: str, shape: Any, dtype: torch.dtype) -> Tensor:
        if not dtype.is_floating_point:
            return self._make.poison(*shape, dtype=dtype)
        if name.startswith("dt") and self._like.get("dt_softplus") is False:  # step sizes as they are
            return self._make.uniform(shape, 0.0, 0.1, dtype)
        std = 1.0
        if name == "q" and "sm_scale" in self._like:
            std = self._given.query_spread(
                shape[2], self._given.cache_spread("k_scale", self._like["k_cache"].dtype)[1]
            )
        return self._make.normal(*shape, dtype=dtype, std=std)

    def _indices(self, name: str, like: Tensor) -> Any:
        """The values of an argument that describes the batch, or None for any other."""
        batch, real, recurrent = self._batch, len(self._batch.requests), "states" in self._like
        tokens = [
            (place, token, *request) for place, request in enumerate(batch.requests) for token in range(request[0])
        ]
        padding, spare = [-1] * batch.padding, batch.spare_rows
        match name:
            case "cu_seqlens_q":
                return torch.tensor([0, *batch.new]).cumsum(0)
            case "seq_lens":
                return batch.lengths
            case "block_tables":
                return torch.randint(self._pages, (batch.size, self._given.table_width), generator=self._make.generator)
            case "slots" | "slot_mapping":
                return self._make.permutation(self._pages * self._page)[: batch.rows]
            case "state_slots":
                return [*range(real)][::-1] + padding
            case "save_slots":
                return [*range(self._states - real, self._states), *padding]
            case "save_at":
                return [-(-new // 2) for new in batch.new]
            case "draft_slots":  # a prompt keeps its last state, and drafts their last two
                kept = [(p, new - 1 - t, 2 if new <= _LARGEST_TREE else 1) for p, t, new, _ in tokens]
                return [real + 2 * place + back if back < most else -1 for place, back, most in kept] + [-1] * spare
            case "tree_mask" if recurrent:  # the second token is a root too
                seen = [(2 << t) - 1 - (t > 0) if new <= _LARGEST_TREE else -1 for _, t, new, _ in tokens]
                return [[word] + [-(word < 0)] * (like.shape[1] - 1) for word in seen + [0] * spare]
            case "indices" | "counts":
                size, width = self._like["block_size"], self._like["indices"].shape[-1]
                blocks = torch.tensor([(cached + t) // size + 1 for _, t, _, cached in tokens] + [1] * spare)
                if name == "counts":
                    return blocks.clamp_max(width)
                blocks = blocks.view(-1, *[1] * (like.dim() - 1))
                drawn = torch.randint(2**30, (batch.rows, *like.shape[1:]), generator=self._make.generator)
                return (drawn % blocks).where(torch.arange(width) < blocks, -1)
        return None


def _form(name: str, value: Any) -> Any:
    """What kernels may be compiled for, without what follows the batch."""
    if not isinstance(value, Tensor):
        return None if name == "max_seqlen_q" else repr(value)
    if name == "block_tables":
        return value.dtype
    return value.dtype, value.shape[1:], value.stride(), extent(value)[0] % 16


_rehearsed: set[tuple[Any, ...]] = set()


def rehearse_once(op: Op, call: Keywords, workers: int | None) -> None:
    """Unless the op has no such rehearsal, or an earlier call had the same form."""
    if op.name not in _OPS:
        return
    keys, values, chosen = call.get("k_cache"), call.get("v_cache"), settings.current()
    shared_kv = keys is not None and values is not None and keys.data_ptr() == values.data_ptr() != 0
    device = next(value.device for value in call.values() if isinstance(value, Tensor))
    situation = op.name, CATALOG.specs(op.name), device, chosen.preferred, chosen.batch_invariant, chosen.tuning
    if (key := (*situation, shared_kv, *(_form(*item) for item in call.items()))) not in _rehearsed:
        rehearse(CallRehearsal(op, mapped(call, layout_of, ()), shared_kv), device, workers, show=False)
        _rehearsed.add(key)
