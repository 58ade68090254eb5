"""Small calls with a model's dims and options, which need the same kernels as the model's real ones."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.dtypes import INDICES
from kernelcat.ops.paged.pools import POOLS
from kernelcat.ops.paged.quantised import BLOCK, BLOCK_SCALE, NVFP4
from kernelcat.serving.batches import ANY_BATCH, KEYS_PER_SM, MOST_ELEMENTS, SLOTS, Batch, attention_batches, number
from kernelcat.serving.option_values import OptionValues
from kernelcat.serving.values import INT8_STD, Values

Keywords = dict[str, Any]

# The slot-list ops' names for the paged ops' options.
ALIASES = {"window_left": "sliding_window_size", "causal": "is_causal", "return_lse": "lse_extend"}
MADE_HERE = frozenset(
    """q o qkv slots k_cache v_cache k_block_scales v_block_scales block_tables cu_seqlens_q cu_seqlens_k seq_lens
    max_seqlen_q q_extend k_extend v_extend o_extend k_buffer v_buffer qo_indptr kv_indptr kv_indices max_len_extend
    attn_logits attn_lse num_kv_splits max_kv_splits b_start_loc b_seq_len max_input_len
    pool_rows prefix_lens requests count offsets parents draft_step draft_steps sources destinations""".split()  # noqa: SIM905
)
JUDGED_REQUESTS = 2
"""Of a padded batch, only the first requests have values."""

_NO_VALUES = dict.fromkeys(("v_cache", "v_block_scales"))
_SPLITS = 8


@dataclass(frozen=True)
class LayerShape:
    """The arguments of `warm_up`. Of the tensors among the `options`, only the layout counts."""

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

    def batches(self, op: str, sm_count: int) -> list[Batch]:
        if op in _ONE_SET_OF_KERNELS:
            return [ANY_BATCH]
        return attention_batches(self.heads, self.kv_heads, self.head_dim, sm_count, self.options)


class CallBuilder:
    """Each public method yields the calls of one op on the `batch`, given the names of the op's parameters."""

    def __init__(self, model: LayerShape, batch: Batch, make: Values, sm_count: int) -> None:
        self.model, self.batch, self.make, self.device = model, batch, make, make.device
        self._given = OptionValues(model.options, batch, model.page_size, make)
        self._keys = self._given.cache_spread("k_scale", model.kv_dtype)[1]
        # Keys that are not in a cache take memory even where no request owns them.
        self._most_keys = KEYS_PER_SM * sm_count // model.kv_heads

    def _ints(self, values: Any, dtype: torch.dtype | None = None) -> Tensor:
        return self.make.ints(values, dtype or self.model.index_dtype)

    def _offsets(self, lengths: Sequence[int]) -> Tensor:
        return self.make.offsets(lengths, self.model.index_dtype)

    def _rows(self, rows: Sequence[int], heads: int, dim: int, std: float = 1.0, used: int | None = None) -> Tensor:
        """`[*rows, heads, dim]`, with values in the first `used` of its first axis."""
        dtype = self.model.dtype
        if used is None or used >= rows[0]:
            return self.make.stored(*rows, heads, dim, dtype=dtype, std=std)
        tensor = torch.empty(*rows, heads, dim, dtype=dtype, device=self.device)
        tensor[:used] = self.make.stored(used, *rows[1:], heads, dim, dtype=dtype, std=std)
        return tensor

    def _queries(self, *rows: int, keys: float = 1.0, used: int | None = None) -> Tensor:
        """For keys of the spread `keys`."""
        m = self.model
        return self._rows(rows, m.heads, m.head_dim, self._given.query_spread(m.head_dim, keys), used)

    def _keys_and_values(self, *rows: int, keys: float = 1.0, used: int | None = None) -> tuple[Tensor, Tensor]:
        m = self.model
        return self._rows(rows, m.kv_heads, m.head_dim, keys, used), self._rows(rows, m.kv_heads, m.v_dim, 1.0, used)

    def _output(self, rows: int) -> Tensor:
        return self.make.poison(rows, self.model.heads, self.model.v_dim, dtype=self.model.dtype)

    def _pools(self, rows: tuple[int, ...], packing: int = 1) -> tuple[Tensor, ...]:
        m = self.model

        def pool(width: int, scale: str) -> Tensor:
            if packing == BLOCK:
                return self.make.uniform((*rows, width // BLOCK), 0.2, 0.5, BLOCK_SCALE)
            std = self._given.cache_spread(scale, m.kv_dtype)[0]
            return self.make.stored(*rows, width // packing, dtype=m.kv_dtype, std=std)

        keys = pool(m.head_dim, "k_scale")
        return keys, keys[..., : m.v_dim // packing] if m.shared_kv else pool(m.v_dim, "v_scale")

    def _slot_cache(self, lengths: Sequence[int]) -> Keywords:
        m = self.model
        k, v = self._pools((SLOTS, m.kv_heads))
        slots = self.make.integers([len(lengths) * self.batch.capacity], 0, SLOTS, m.slot_dtype)
        lists = {"kv_indptr": self._offsets(lengths), "kv_indices": slots}
        return {"k_buffer": k, "v_buffer": v, **lists, "sm_scale": m.head_dim**-0.5, "k_scale": 1.0, "v_scale": 1.0}

    def _paged_cache(self, slots: int = SLOTS) -> Keywords:
        m = self.model
        pages = max(-(-slots // m.page_size), 4)
        heads_first = m.options.get("kv_layout") == "HND"
        rows = (pages, m.kv_heads, m.page_size) if heads_first else (pages, m.page_size, m.kv_heads)
        pools = self._pools(rows, 2) + self._pools(rows, BLOCK) if m.kv_dtype == NVFP4 else self._pools(rows)
        return dict(zip(POOLS, pools, strict=False))

    def _options(self, names: Set[str], *rows: int) -> Keywords:
        given = {name if name in names else ALIASES.get(name, name): v for name, v in self.model.options.items()}
        return {name: self._given.like(name, v, *rows) for name, v in given.items() if name in names}

    def decode_attention_fwd(self, names: Set[str]) -> Iterator[Keywords]:
        """Here even an empty request has a query, and scratch."""
        m, batch = self.model, self.batch
        if batch.longest > 1:
            return
        size = min(batch.size, max(MOST_ELEMENTS // (m.heads * m.v_dim), len(batch.requests)))
        yield {
            "q": self._queries(size, keys=self._keys),
            "o": self._output(size),
            **self._slot_cache(batch.lengths[:size]),
            "attn_logits": torch.empty(size, m.heads, _SPLITS, m.v_dim, dtype=torch.float32, device=self.device),
            "attn_lse": self.make.poison(size, m.heads, _SPLITS, dtype=torch.float32),
            "num_kv_splits": self._ints([_SPLITS] * size, torch.int32),
            "max_kv_splits": _SPLITS,
            "has_mla": m.shared_kv,
            **self._options(names, size),
        }

    def extend_attention_fwd(self, names: Set[str]) -> Iterator[Keywords]:
        batch, keys = self.batch, self._keys
        k, v = self._keys_and_values(batch.rows, keys=keys)
        call: Keywords = {"q_extend": self._queries(batch.rows, keys=keys), "k_extend": k, "v_extend": v}
        call |= {"o_extend": self._output(batch.rows), "qo_indptr": self._offsets(batch.new)}
        call |= {"max_len_extend": batch.longest, "is_causal": True, "custom_mask": None, "mask_indptr": None}
        call |= self._slot_cache(batch.cached) | self._options(names)
        if call.get("lse_extend") is not None:
            lse = self.make.poison(batch.rows, self.model.heads, dtype=torch.float32)
            call["lse_extend"] = None if call["lse_extend"] is False else lse
        if (mask := call["custom_mask"]) is not None:
            sizes = [new * length for new, length in zip(batch.new, batch.lengths, strict=True)]
            call["custom_mask"] = self._given.drawn("custom_mask", [sum(sizes)], mask.dtype)
            dtype = self.model.index_dtype if call["mask_indptr"] is None else call["mask_indptr"].dtype
            call["mask_indptr"] = self.make.offsets(sizes, dtype)
        yield call

    def context_attention_fwd(self, names: Set[str]) -> Iterator[Keywords]:
        """Nothing is cached here, so a turn becomes a prompt whose keys can be split."""
        m, batch = self.model, self.batch
        lengths = batch.new
        if batch.padding and 2 < batch.longest < batch.cached[0]:
            lengths = [min(batch.lengths[0], max(MOST_ELEMENTS // (m.heads * m.head_dim), batch.longest))]
        rows = sum(lengths) + batch.spare_rows
        call: Keywords = dict(zip("kv", self._keys_and_values(rows), strict=True))
        call |= {"q": self._queries(rows), "o": self._output(rows), "b_start_loc": self._offsets(lengths)[:-1]}
        yield call | {"b_seq_len": self._ints(lengths), "max_input_len": max(lengths)} | self._options(names - {*"kv"})

    def paged_attention(self, names: Set[str]) -> Iterator[Keywords]:
        batch, cache = self.batch, self._paged_cache()
        tables = batch.size, self._given.table_width
        yield {
            "q": self._queries(batch.rows, keys=self._keys),
            "block_tables": self.make.integers(tables, 0, len(cache["k_cache"]), self.model.index_dtype),
            "cu_seqlens_q": self._offsets(batch.new),
            "seq_lens": self._ints(batch.lengths),
            "max_seqlen_q": batch.longest,
            **self._options(names),
            **cache,
        }

    def write_paged_kv(self, names: Set[str]) -> Iterator[Keywords]:
        """The projections apart, as the layers pass them, and packed too unless the options hold separate keys."""
        m, tokens = self.model, self.batch.rows
        call = self._options(names) | self._paged_cache(2 * tokens)
        width = (m.heads + m.kv_heads) * m.head_dim + m.kv_heads * m.v_dim * (not m.shared_kv)
        k, v = self._keys_and_values(tokens)
        forms: list[Keywords] = [{"qkv": self._rows([tokens], m.heads, m.head_dim), "k": k}]
        forms[0]["v"] = None if m.shared_kv else v
        forms += [] if "k" in call else [{"qkv": self.make.stored(tokens, width, dtype=m.dtype)}]
        call |= _NO_VALUES if m.shared_kv else {}
        if m.kv_dtype == torch.int8:
            call = dict.fromkeys(["k_scale"] if m.shared_kv else ["k_scale", "v_scale"], 1 / INT8_STD) | call
        # A `PagedStep` has int32 slots and positions.
        for form, dtype in itertools.product(forms, dict.fromkeys((torch.int32, m.slot_dtype))):
            positions = self.make.integers([tokens], 0, self._given.angles, dtype)
            rope = {} if call.get("cos_sin") is None else {"positions": positions}
            yield form | rope | call | {"slots": self._ints(self.make.permutation(2 * tokens)[:tokens], dtype)}

    def move_paged_kv(self, names: Set[str]) -> Iterator[Keywords]:
        """Two moves that swap, and one that does not. An engine's caches give their form to ones of four pages."""
        m = self.model
        pools = self._paged_cache(0) | (_NO_VALUES if m.shared_kv else {})
        if m.caches:
            pools = {"v_cache": None} | {name: self._few_pages(x) for name, x in zip(POOLS, m.caches, strict=False)}
        for dtype, whole_pages in itertools.product(INDICES, (False, True)):
            moves = {"sources": self._ints([0, 3, 1], dtype), "destinations": self._ints([3, 0, 2], dtype)}
            yield {**pools, **moves, "whole_pages": whole_pages, **self._options(names)}

    def _few_pages(self, cache: Tensor | None) -> Tensor | None:
        if cache is None:
            return None
        shape = (*cache.shape[:-4], 4, *cache.shape[-3:]) if cache.dim() >= 4 else cache.shape
        return self._given.drawn("k_cache", shape, cache.dtype)

    def fill_paged_metadata(self, names: Set[str]) -> Iterator[Keywords]:
        """Each kind of step of a `PagedBatch`, with inputs from lists and from tensors."""
        m, options, requests = self.model, self.model.options, self.batch.size
        call: Keywords = {"page_size": m.page_size}
        if options.get("cache_capacity"):
            call |= {name: options.get(name, 0) for name in ("cache_capacity", "sink_tokens")}
        dtypes = list(dict.fromkeys((torch.int64, m.index_dtype)))
        kinds: list[Keywords] = [{}, {"offsets": self.make.offsets([1] * requests, torch.int64)}]
        kinds += [{"branches": options["branches"]}] if "branches" in options else []
        count = 32 * mask.shape[-1] if isinstance(mask := options.get("tree_mask"), Tensor) else 0
        parents = [[(token - 1) // 2 for token in range(count)]] * requests
        kinds += [{"count": count, "parents": self._ints(parents, dtype)} for dtype in dtypes] if count else []

        longest = max(self.batch.capacity + count, number(options, "cache_capacity", 0))
        pages = -(-longest // m.page_size) + options.get("branches", 1)
        slots = self.make.permutation(requests * pages)[:, None] * m.page_size + torch.arange(m.page_size)
        call["req_to_token"] = self._ints(slots.view(requests, -1), getattr(options.get("req_to_token"), "dtype", None))
        for kind, row_dtype, length_dtype in itertools.product(kinds, dtypes, dtypes):
            given = {"pool_rows": self._ints(range(requests)[::-1], row_dtype)}
            given["prefix_lens"] = self._ints(self.batch.cached, length_dtype)
            yield call | kind | self._step_buffers(kind, pages) | given

    def _step_buffers(self, kind: Keywords, pages: int) -> Keywords:
        requests, count = self.batch.size * kind.get("branches", 1), kind.get("count", 1)
        shapes = {"block_tables": (requests, pages), "cu_seqlens_q": (requests + 1,), "seq_lens": (requests,)}
        shapes |= dict.fromkeys(("positions", "slots", "requests"), (requests * count,))
        if "parents" in kind:
            shapes |= {"position_offsets": (requests * count,), "tree_mask": (requests * count, count // 32)}
        return {name: self.make.poison(*shape, dtype=torch.int32) for name, shape in shapes.items()}

    def attention(self, names: Set[str]) -> Iterator[Keywords]:
        """A packed batch, and a padded one with and without its ranges. The cache's scales do not apply."""
        batch, names = self.batch, names - {"k", "v", "k_scale", "v_scale"}
        ranges, used = {"q_ranges", "kv_ranges"}, sum(batch.lengths)
        keys = max(min(batch.size * batch.capacity, self._most_keys), used)
        offsets = {"cu_seqlens_q": self._offsets(batch.new), "cu_seqlens_k": self._offsets(batch.lengths)}
        call = self._in_layout(self._queries(batch.rows), *self._keys_and_values(keys, used=used))
        yield call | offsets | {"max_seqlen_q": batch.longest} | self._options(names - ranges)
        if not self.model.packed:
            padded = CallBuilder(self.model, self._padded(), self.make, 0)
            for form in (names - ranges, names) if ranges & self.model.options.keys() else (names,):
                yield padded._padded_attention(form)

    def _padded(self) -> Batch:
        """Requests that are all like the batch's first, but shorter if there are many. No room is unused here."""
        m, batch = self.model, self.batch
        (new, cached), most_rows = batch.requests[0], max(4 * MOST_ELEMENTS // (m.heads * m.head_dim), 1)
        if batch.size <= 8:
            keys = max(min(batch.room // 2, self._most_keys // 4), new + cached)
            return Batch([(new, keys - new)])
        size = min(batch.size, most_rows)
        new = min(new, most_rows // size)
        return Batch([(new, max(min(cached, -(-self._most_keys // size)), 1))] * size)

    def _padded_attention(self, names: Set[str]) -> Keywords:
        size, new, length = self.batch.size, self.batch.longest, self.batch.capacity
        q = self._queries(size, new, used=JUDGED_REQUESTS)
        call = self._in_layout(q, *self._keys_and_values(size, length, used=JUDGED_REQUESTS))
        return call | self._options(names, size, new)

    def _in_layout(self, *tensors: Tensor) -> Keywords:
        if self.model.options.get("layout") == "HND":
            tensors = tuple(self._heads_first(tensor) for tensor in tensors)
        return dict(zip("qkv", tensors, strict=True))

    @staticmethod
    def _heads_first(tensor: Tensor) -> Tensor:
        return tensor.transpose(-3, -2).clone(memory_format=torch.contiguous_format)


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

_ONE_SET_OF_KERNELS = ("attention.write_paged_kv", "attention.fill_paged_metadata", "attention.move_paged_kv")
