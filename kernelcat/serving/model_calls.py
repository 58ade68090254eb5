"""Small calls with a model's dims and options, which need the same kernels as the model's real ones."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.dtypes import INDICES
from kernelcat.ops.paged.pools import POOLS
from kernelcat.ops.paged.quantised import BLOCK, NVFP4

Keywords = dict[str, Any]

# The slot-list ops' names for the paged ops' options.
ALIASES = {"window_left": "sliding_window_size", "causal": "is_causal", "return_lse": "lse_extend"}
MADE_HERE = frozenset(
    """q o qkv slots k_cache v_cache k_block_scales v_block_scales block_tables cu_seqlens_q cu_seqlens_k seq_lens
    max_seqlen_q q_extend k_extend v_extend o_extend k_buffer v_buffer qo_indptr kv_indptr kv_indices max_len_extend
    attn_logits attn_lse num_kv_splits max_kv_splits b_start_loc b_seq_len max_input_len
    pool_rows prefix_lens requests count offsets parents draft_step draft_steps sources destinations""".split()  # noqa: SIM905
)
_NO_VALUES = dict.fromkeys(("v_cache", "v_block_scales"))
_REQUESTS, _SPLITS = 2, 8


@dataclass(frozen=True)
class LayerShape:
    heads: int
    kv_heads: int
    head_dim: int
    v_dim: int
    shared_kv: bool
    dtype: torch.dtype
    kv_dtype: torch.dtype
    index_dtype: torch.dtype
    slot_dtype: torch.dtype
    page_size: int
    options: Mapping[str, Any]
    caches: Sequence[Tensor | None] = ()
    packed: bool = False


class CallBuilder:
    """Requests that each have `new` tokens after as many cached ones. Each method yields the calls of one op."""

    def __init__(self, model: LayerShape, new: int, device: torch.device) -> None:
        self.model, self.new, self.device = model, new, device
        self.tokens, self.length = _REQUESTS * new, 2 * new

    def _zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros(shape, dtype=dtype or self.model.dtype, device=self.device)

    def _steps(self, count: int, step: int = 1, dtype: torch.dtype | None = None) -> Tensor:
        return torch.arange(count, dtype=dtype or self.model.index_dtype, device=self.device) * step

    def _lengths(self, length: int) -> Tensor:
        return self._steps(_REQUESTS, 0) + length

    def _fresh(self, *rows: int, heads_first: bool = False) -> tuple[Tensor, ...]:
        """Queries, keys, values and an output."""
        m, (*batch, tokens) = self.model, rows
        sizes = (m.heads, m.head_dim), (m.kv_heads, m.head_dim), (m.kv_heads, m.v_dim), (m.heads, m.v_dim)
        return tuple(self._zeros(*batch, *((h, tokens) if heads_first else (tokens, h)), d) for h, d in sizes)

    def _pools(self, rows: tuple[int, ...], dtype: torch.dtype, packing: int = 1) -> tuple[Tensor, ...]:
        m = self.model
        keys = self._zeros(*rows, m.head_dim // packing, dtype=dtype)
        values = keys[..., : m.v_dim // packing] if m.shared_kv else self._zeros(*rows, m.v_dim // packing, dtype=dtype)
        return keys, values

    def _slot_cache(self, length: int) -> Keywords:
        m = self.model
        k, v = self._pools((_REQUESTS * length, m.kv_heads), m.kv_dtype)
        lists = {"kv_indptr": self._steps(_REQUESTS + 1, length), "kv_indices": self._steps(len(k), 1, m.slot_dtype)}
        return {"k_buffer": k, "v_buffer": v, **lists, "sm_scale": m.head_dim**-0.5, "k_scale": 1.0, "v_scale": 1.0}

    def _paged_cache(self) -> Keywords:
        m = self.model
        pages = _REQUESTS * -(-self.length // m.page_size)
        rows = (
            (pages, m.kv_heads, m.page_size)
            if m.options.get("kv_layout") == "HND"
            else (pages, m.page_size, m.kv_heads)
        )
        pools = self._pools(rows, m.kv_dtype, 2 if m.kv_dtype == NVFP4 else 1)
        pools += self._pools(rows, torch.float8_e4m3fn, BLOCK) if m.kv_dtype == NVFP4 else ()
        return dict(zip(POOLS, pools, strict=False))

    def _twin(self, cache: Tensor | None) -> Tensor | None:
        """The cache itself, or for a batch on another device its layout without the memory."""
        if cache is None or cache.device == self.device:
            return cache
        return torch.empty_strided(cache.shape, cache.stride(), dtype=cache.dtype, device="meta")

    def _step_buffers(self, kind: Keywords) -> Keywords:
        requests, count = _REQUESTS * kind.get("branches", 1), kind.get("count", 1)
        shapes = {"block_tables": (requests, 1), "cu_seqlens_q": (requests + 1,), "seq_lens": (requests,)}
        shapes |= dict.fromkeys(("positions", "slots", "requests"), (requests * count,))
        if "parents" in kind:
            shapes |= {"position_offsets": (requests * count,), "tree_mask": (requests * count, count // 32)}
        return {name: self._zeros(*shape, dtype=torch.int32) for name, shape in shapes.items()}

    def _resized(self, name: str, value: Any, rows: tuple[int, ...]) -> Any:
        """An option for this batch, whose queries are counted by the axes `rows`."""
        if name == "aux_tensors" and value:
            return [self._resized("out", tensor, rows) for tensor in value]
        if not isinstance(value, Tensor):
            return value
        shapes = {
            "position_offsets": rows,
            "tree_mask": (*rows, *value.shape[-1:]),
            "key_bounds": (*rows, 2),
            "positions": (*value.shape[:-1], *rows),
            "cache_indirection": (_REQUESTS, self.length),
            "window_kv_offsets": (_REQUESTS,),
            **dict.fromkeys(("q_ranges", "kv_ranges"), (_REQUESTS, 2)),
            **dict.fromkeys(("out", "out_block_scales", "qv", "k", "v"), (*rows, *value.shape[-2:])),
        }
        if name == "out_block_scales" and value.dim() == 2:  # swizzled
            shapes[name] = (-(-math.prod(rows) // 128) * 128, value.shape[1])
        if name in ("q_scale", "k_scale", "v_scale", "alibi_slopes") and value.dim() == 2:
            return value[:1].to(self.device).expand(_REQUESTS, -1)
        if name in ("custom_mask", "relative_bias") and value.dim() == 4:
            shapes[name] = (min(len(value), _REQUESTS), value.shape[1], self.new, self.length)
        return self._zeros(*shapes[name], dtype=value.dtype) if name in shapes else value.to(self.device)

    def _options(self, names: Set[str], *rows: int) -> Keywords:
        given = {name if name in names else ALIASES.get(name, name): v for name, v in self.model.options.items()}
        return {name: self._resized(name, v, rows or (self.tokens,)) for name, v in given.items() if name in names}

    def decode_attention_fwd(self, names: Set[str]) -> Iterator[Keywords]:
        q, _, _, o = self._fresh(_REQUESTS)
        yield {
            "q": q,
            "o": o,
            **self._slot_cache(self.length),
            "attn_logits": self._zeros(_REQUESTS, self.model.heads, _SPLITS, self.model.v_dim, dtype=torch.float32),
            "attn_lse": self._zeros(_REQUESTS, self.model.heads, _SPLITS, dtype=torch.float32),
            "num_kv_splits": self._lengths(_SPLITS).int(),
            "max_kv_splits": _SPLITS,
            "has_mla": self.model.shared_kv,
            **self._options(names, _REQUESTS),
        }

    def extend_attention_fwd(self, names: Set[str]) -> Iterator[Keywords]:
        call: Keywords = dict(
            zip(("q_extend", "k_extend", "v_extend", "o_extend"), self._fresh(self.tokens), strict=True)
        )
        call |= {"qo_indptr": self._steps(_REQUESTS + 1, self.new), "max_len_extend": self.new, "is_causal": True}
        call |= {"custom_mask": None, "mask_indptr": None, **self._slot_cache(self.new), **self._options(names)}
        if call.get("lse_extend") is not None:
            lse = self._zeros(self.tokens, self.model.heads, dtype=torch.float32)
            call["lse_extend"] = None if call["lse_extend"] is False else lse
        if (mask := call["custom_mask"]) is not None:
            call["custom_mask"] = self._zeros(self.tokens * self.length, dtype=mask.dtype)
            dtype = None if call["mask_indptr"] is None else call["mask_indptr"].dtype
            call["mask_indptr"] = self._steps(_REQUESTS + 1, self.new * self.length, dtype)
        yield call

    def context_attention_fwd(self, names: Set[str]) -> Iterator[Keywords]:
        call: Keywords = dict(zip("qkvo", self._fresh(self.tokens), strict=True))
        call |= {"b_start_loc": self._steps(_REQUESTS, self.new), "b_seq_len": self._lengths(self.new)}
        yield call | {"max_input_len": self.new} | self._options(names - {"k", "v"})

    def paged_attention(self, names: Set[str]) -> Iterator[Keywords]:
        cache = self._paged_cache()
        yield {
            "q": self._fresh(self.tokens)[0],
            "block_tables": self._steps(len(cache["k_cache"])).view(_REQUESTS, -1),
            "cu_seqlens_q": self._steps(_REQUESTS + 1, self.new),
            "seq_lens": self._lengths(self.length),
            "max_seqlen_q": self.new,
            **self._options(names),
            **cache,
        }

    def write_paged_kv(self, names: Set[str]) -> Iterator[Keywords]:
        """The projections apart, as the layers pass them, and packed too unless the options hold separate keys."""
        m, call = self.model, self._options(names) | self._paged_cache()
        width = (m.heads + m.kv_heads) * m.head_dim + m.kv_heads * m.v_dim * (not m.shared_kv)
        q, k, v, _ = self._fresh(self.tokens)
        forms: list[Keywords] = [{"qkv": q, "k": k, "v": None if m.shared_kv else v}]
        forms += [] if "k" in call else [{"qkv": self._zeros(self.tokens, width)}]
        call |= _NO_VALUES if m.shared_kv else {}
        if m.kv_dtype == torch.int8:
            call = dict.fromkeys(["k_scale"] if m.shared_kv else ["k_scale", "v_scale"], 1.0) | call
        # A `PagedStep` has int32 slots and positions.
        for form, dtype in itertools.product(forms, dict.fromkeys((torch.int32, m.slot_dtype))):
            rope = {} if call.get("cos_sin") is None else {"positions": self._steps(self.tokens, 0, dtype)}
            yield form | rope | call | {"slots": self._steps(self.tokens, 1, dtype)}

    def move_paged_kv(self, names: Set[str]) -> Iterator[Keywords]:
        """Moves that do nothing, so that the engine's own caches can take them."""
        m = self.model
        pools = self._paged_cache() | (_NO_VALUES if m.shared_kv else {})
        if m.caches:
            pools = {"v_cache": None} | {name: self._twin(x) for name, x in zip(POOLS, m.caches, strict=False)}
        for dtype, whole_pages in itertools.product(INDICES, (False, True)):
            moves = dict.fromkeys(("sources", "destinations"), self._steps(self.tokens, 0, dtype) - 1)
            yield {**pools, **moves, "whole_pages": whole_pages, **self._options(names)}

    def fill_paged_metadata(self, names: Set[str]) -> Iterator[Keywords]:
        """Each kind of step of a `PagedBatch`, of padding alone, with inputs from lists and from tensors."""
        m, options = self.model, self.model.options
        call: Keywords = {"page_size": m.page_size}
        table_dtype = getattr(options.get("req_to_token"), "dtype", m.index_dtype)
        call["req_to_token"] = self._zeros(_REQUESTS, m.page_size, dtype=table_dtype)
        if options.get("cache_capacity"):
            call |= {name: options.get(name, 0) for name in ("cache_capacity", "sink_tokens")}
        dtypes = list(dict.fromkeys((torch.int64, m.index_dtype)))
        kinds: list[Keywords] = [{}, {"offsets": self._steps(_REQUESTS + 1, 1, torch.int64)}]
        kinds += [{"branches": options["branches"]}] if "branches" in options else []
        if isinstance(mask := options.get("tree_mask"), Tensor):
            count = 32 * mask.shape[-1]
            kinds += [{"count": count, "parents": self._zeros(_REQUESTS, count, dtype=dtype) - 1} for dtype in dtypes]
        for kind, row_dtype, length_dtype in itertools.product(kinds, dtypes, dtypes):
            rows, lengths = self._steps(_REQUESTS, 0, row_dtype) - 1, self._steps(_REQUESTS, 0, length_dtype)
            yield {**call, **kind, **self._step_buffers(kind), "pool_rows": rows, "prefix_lens": lengths}

    def attention(self, names: Set[str]) -> Iterator[Keywords]:
        """A packed batch, and a padded one with and without its ranges. The cache's scales do not apply."""
        heads_first = self.model.options.get("layout") == "HND"
        padded = names - {"k", "v", "k_scale", "v_scale"}
        packed = padded - {"q_ranges", "kv_ranges"}
        offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), self._steps(_REQUESTS + 1, self.new))
        padded_forms = () if self.model.packed else (packed, padded)
        for rows, extra in (
            ((self.tokens,), {**offsets, "max_seqlen_q": self.new, **self._options(packed)}),
            *(((_REQUESTS, self.new), self._options(form, _REQUESTS, self.new)) for form in padded_forms),
        ):
            yield dict(zip("qkv", self._fresh(*rows, heads_first=heads_first), strict=False)) | extra


BUILDERS: dict[str, Callable[[CallBuilder, Set[str]], Iterator[Keywords]]] = {
    f"attention.{method.__name__}": method
    for method in (
        CallBuilder.paged_attention,
        CallBuilder.write_paged_kv,
        CallBuilder.attention,
        CallBuilder.decode_attention_fwd,
        CallBuilder.extend_attention_fwd,
        CallBuilder.context_attention_fwd,
        CallBuilder.fill_paged_metadata,
        CallBuilder.move_paged_kv,
    )
}
"""By op. Each takes the names of the op's parameters, and gives it the options among them."""
