"""DeepSeek-V4's attention: a window of the latest tokens, and compressed entries for all the earlier ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kernelcat import get_kernel
from kernelcat.guards.indices import report_outside
from kernelcat.layers.attention.parts import Rope, check_part
from kernelcat.layers.attention.steps import cacheless_step, check_capacity, per_token, with_step_options
from kernelcat.layers.attention.weights import Checkpoint, Part, features
from kernelcat.layers.mixer import Mixer, check_sizes
from kernelcat.layers.paged_step import Accepted, Moves, PagedStep, check_accepted
from kernelcat.layers.parallel.scheme import Scheme
from kernelcat.layers.recurrent.base import copy_slots, state_arguments
from kernelcat.layers.sparse.indexed import on_own_pages
from kernelcat.layers.sparse.indexer import E4M3, index_pages, move_scaled_rows
from kernelcat.layers.sparse.trees import Paths, select_groups
from kernelcat.layers.step_inputs import Ints

_apply_rope = get_kernel("attention.apply_rope")
_compress = get_kernel("attention.compress_kv")
_merge = get_kernel("attention.merge_state_triton")
_move = get_kernel("attention.move_paged_kv")
_normalize = get_kernel("attention.rms_normalize_triton")
_paged_attention = get_kernel("attention.paged_attention")
_select = get_kernel("attention.select_keys")
_sparse_attention = get_kernel("attention.sparse_attention")
_write = get_kernel("attention.write_paged_kv")
_write_keys = get_kernel("attention.write_index_keys")
_write_rows = get_kernel("attention.write_fp8_rows")

# FlashMLA's fp8 rows for this model, the bytes of their scales, and the features that they hold.
_ROW_BYTES, _SCALE_BYTES, _ROW_DIM = 584, 8, 512
# Where a checkpoint has each compressor's tensors.
_COMPRESSORS = {"entry": "compressor", "index": "compressor.indexer"}


@dataclass(frozen=True, eq=False)
class CompressedCache:
    """The pools of a `CompressedAttention`. All pages go by the step's page numbers, and all states by its slots.

    Attributes:
        tokens: `[pages, page, 1, D]`, each token's row, which is both its key and its value. In uint8, these are the
            584-byte rows of `attention.write_fp8_rows`.
        entries: likewise, a row for each group of tokens. It lies in the page of the group's last token.
        index_keys: a key for each entry, in a format of `attention.write_index_keys`.
        entry_states: with `index_states`, the unfinished groups of `attention.compress_kv`.
        draft_results: `[slots, width]`. While a tree is verified, a token's draft slot has the entry that it completes,
            and then that entry's index key, both as the compressors gave them.
    """

    tokens: Tensor
    entries: Tensor | None = None
    entry_states: Tensor | None = None
    index_keys: Tensor | None = None
    index_states: Tensor | None = None
    draft_results: Tensor | None = None

    def copy(self, sources: Ints, destinations: Ints) -> None:
        """Copy state slot `sources[i]` to `destinations[i]`, as `StateCache.copy` does."""
        copy_slots([pool for pool in (self.entry_states, self.index_states) if pool is not None], sources, destinations)


class CompressedAttention(Mixer):
    """Attention of all heads over one shared row for each of the last `window` tokens, and for each earlier group.

    `qkv_proj` gives the compressed query, the token's row, and the inputs of the compressors and the indexer's weights.
    `q_b_proj` gives this rank's query heads, and then the indexer's. The heads' outputs are turned back by their
    token's position, and reduced to `o_lora_rank` features for each of `o_groups` groups, which `o_proj` takes.

    Args:
        rope: it turns the last features of every head and row.
        group_size: how many tokens make an entry. With None, the layer has only its window.
        index_top_k: if given, an indexer of `index_heads` heads of width `index_dim` chooses so many entries for each
            query, and each entry also draws on the group before its own. Otherwise a query attends to all entries.
        parallel: `TensorParallel`, which divides the `o_groups`, or `DataParallel`. Every rank holds the whole cache.

    Attributes:
        heads: this rank's query heads.
    """

    q_a_norm: Tensor
    kv_norm: Tensor
    sinks: Tensor
    _ones: Tensor

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int,
        *,
        q_lora_rank: int,
        o_groups: int,
        o_lora_rank: int,
        window: int,
        rope: Rope,
        group_size: int | None = None,
        index_top_k: int | None = None,
        index_heads: int = 64,
        index_dim: int = 128,
        norm_eps: float = 1e-6,
        parallel: Scheme | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__({"device": device, "dtype": dtype})
        check_sizes(hidden_size=hidden_size, num_heads=num_heads, head_dim=head_dim, q_lora_rank=q_lora_rank)
        check_sizes(o_groups=o_groups, o_lora_rank=o_lora_rank, window=window, group_size=group_size)
        check_sizes(index_top_k=index_top_k, index_heads=index_heads, index_dim=index_dim)
        check_part("parallel", parallel, Scheme)
        if index_top_k is not None and group_size is None:
            raise ValueError("index_top_k: expected None without a group_size, since there are no entries to choose")
        if num_heads % o_groups:
            raise ValueError(f"o_groups: expected a divisor of the {num_heads} heads, got {o_groups}")
        _check_rope(rope, min(head_dim, index_dim) if index_top_k else head_dim)
        self.parallel = scheme = parallel or Scheme()
        if scheme._exchanges:
            raise ValueError(f"parallel: expected TensorParallel or DataParallel, got {type(scheme).__name__}")
        self.hidden_size, self.num_heads, self.head_dim, self.rope = hidden_size, num_heads, head_dim, rope
        self.window, self.group_size, self.index_top_k, self.norm_eps = window, group_size, index_top_k, norm_eps
        self.index_dim, self.o_groups = index_dim, o_groups
        self._groups, self.heads = scheme._projected.of(o_groups, "o_groups"), scheme._projected.of(num_heads)

        inputs = [Part.of("q_a_proj", q_lora_rank, hidden_size), Part.of("kv_proj", head_dim, hidden_size)]
        queries = [Part.of("q_b_proj", num_heads * head_dim, q_lora_rank, features(self.heads, head_dim))]
        self._saved_as = {"q_a_norm": "q_a_norm.weight", "kv_norm": "kv_norm.weight"}
        self._add_norm_weight("q_a_norm", q_lora_rank)
        self._add_norm_weight("kv_norm", head_dim)
        if group_size is not None:
            inputs += self._add_compressor("entry", head_dim, group_size)
        if group_size is not None and index_top_k is not None:
            inputs += self._add_compressor("index", index_dim, group_size)
            inputs.append(Part.of("compressor.indexer.scorer.weights_proj", index_heads, hidden_size))
            queries.append(Part.of("compressor.indexer.q_b_proj", index_heads * index_dim, q_lora_rank))
        self._add_projection("qkv_proj", inputs, bias=False)
        self._add_projection("q_b_proj", queries, bias=False)
        reduced = self._like.new_zeros(len(self._groups), o_lora_rank, num_heads * head_dim // o_groups)
        self.o_a_weight = nn.Parameter(reduced, requires_grad=False)
        shape, columns = (hidden_size, o_groups * o_lora_rank), features(self._groups, o_lora_rank)
        self._add_projection("o_proj", [Part("o_b_proj", shape, range(hidden_size), columns)], bias=False)
        self.register_buffer("sinks", self.kv_norm.new_zeros(len(self.heads)))
        self._add_constant("_ones", torch.ones(head_dim, device="cpu"), persistent=False)
        self.to(self._like.device)

    def _add_compressor(self, name: str, dim: int, group_size: int) -> list[Part]:
        """Add its norm and its bias, and return its parts of `qkv_proj`."""
        prefix, width = _COMPRESSORS[name], dim * (1 if self.index_top_k is None else 2)
        self._add_norm_weight(f"{name}_norm", dim)
        self.register_buffer(f"{name}_bias", self.kv_norm.new_zeros(group_size, width))
        self._saved_as |= {f"{name}_norm": f"{prefix}.kv_norm.weight", f"{name}_bias": f"{prefix}.position_bias"}
        return [Part.of(f"{prefix}.{role}_proj", width, self.hidden_size) for role in ("kv", "gate")]

    def _plan(self, checkpoint: Checkpoint) -> None:
        super()._plan(checkpoint)
        for name, saved_as in self._saved_as.items():
            checkpoint.plan(target := self.get_buffer(name), checkpoint.read(saved_as, target.shape))
        checkpoint.plan(self.sinks, checkpoint.read("sinks", [self.num_heads], self.heads))
        _, rank, width = self.o_a_weight.shape
        rows = checkpoint.read("o_a_proj.weight", [self.o_groups * rank, width], features(self._groups, rank))
        checkpoint.plan(self.o_a_weight, rows.unflatten(0, (-1, rank)))

    def new_cache(
        self,
        pages: int,
        page_size: int,
        dtype: torch.dtype | None = None,
        *,
        state_slots: int | None = None,
        index_dtype: torch.dtype | None = None,
        **form: Any,
    ) -> CompressedCache:
        """`page_size` is a multiple of the group size, or a divisor of it, which leaves most rows of `entries` unused.

        Args:
            dtype: a float type, which the queries then take, or e4m3 for rows of 584 bytes with their scales.
            index_dtype: that of the index keys: the queries', e4m3, or uint8 for MXFP4. By default it is `dtype`.
        """
        check_sizes(pages=pages, page_size=page_size, state_slots=state_slots)
        if given := [
            name for name, value in form.items() if value is not None and (name, value) != ("kv_layout", "NHD")
        ]:
            raise ValueError(f"{given[0]}: expected None, since this layer's cache has one layout and no scales")
        return self._pools(pages, page_size, dtype or self._like.dtype, state_slots or pages, index_dtype)

    def _pools(
        self, pages: int, page_size: int, dtype: torch.dtype, slots: int, index_dtype: torch.dtype | None = None
    ) -> CompressedCache:
        if dtype.itemsize == 1 and (dtype != E4M3 or self.head_dim != _ROW_DIM):
            raise ValueError(f"dtype: expected a float type, or e4m3 for heads of width {_ROW_DIM}, got {dtype}")
        width, stored = (_ROW_BYTES, torch.uint8) if dtype == E4M3 else (self.head_dim, dtype)
        pools = {"tokens": self._like.new_empty(pages, page_size, 1, width, dtype=stored)}
        if self.group_size is not None:
            rows = self._entries_per_page(page_size)
            pools["entries"] = self._like.new_empty(pages, rows, 1, width, dtype=stored)
            pools["entry_states"] = self.kv_norm.new_empty(slots, 3, self.get_buffer("entry_bias").shape[1])
            plain = self._query_dtype(pools["tokens"])
            pools["draft_results"] = self._like.new_empty(slots, sum(self._result_widths), dtype=plain)
            if self.index_top_k is not None:
                pools["index_keys"] = index_pages(pages, rows, self.index_dim, index_dtype or dtype, self._like.device)
                pools["index_states"] = self.kv_norm.new_empty(slots, 3, 2 * self.index_dim)
        return CompressedCache(**pools)

    def _query_dtype(self, pages: Tensor) -> torch.dtype:
        return self._like.dtype if pages.dtype == torch.uint8 else pages.dtype

    @property
    def _result_widths(self) -> list[int]:
        return [self.head_dim] if self.index_top_k is None else [self.head_dim, self.index_dim]

    def _entries_per_page(self, page_size: int) -> int:
        size = self.group_size or 1
        if page_size % size and size % page_size:
            raise ValueError(f"page_size: expected a multiple or a divisor of the group_size {size}, got {page_size}")
        return max(page_size // size, 1)

    def commit(self, accepted: Accepted, cache: CompressedCache) -> None:
        check_accepted(accepted)
        self._check_cache(accepted.step, cache)
        if self.group_size is not None:
            if accepted.state_moves is None:
                raise ValueError("accepted: expected the tokens of a step that has draft_slots")
            if accepted.kv_moves is not None:
                self._commit_groups(accepted, cache, self.group_size)
            cache.copy(*accepted.state_moves)
        if accepted.kv_moves is not None:
            _move_rows(cache.tokens, *accepted.kv_moves)

    def fork(self, moves: Moves, cache: CompressedCache) -> None:
        if self.group_size is not None:
            return super().fork(moves, cache)
        check_part("cache", cache, CompressedCache)
        _move_rows(cache.tokens, *moves)

    def _commit_groups(self, accepted: Accepted, cache: CompressedCache, size: int) -> None:
        """Store the groups that the accepted drafts complete, except those that the verification has stored."""
        step, kept = accepted.step, cache.draft_results
        assert accepted.kv_moves is not None and step.draft_slots is not None and kept is not None
        sources, destinations = accepted.kv_moves
        rows = (step.cu_seqlens_q[: accepted.tokens.shape[0], None] + accepted.tokens).flatten()
        moved = (sources >= 0) & (sources != destinations)
        positions, slots = step.positions[rows * moved], step.draft_slots[rows * moved]
        moved &= positions % size == size - 1
        lost = report_outside("CompressedAttention.commit", "draft_slots", slots, kept.shape[0], used=moved)
        results = kept[slots * (moved & ~lost)].masked_fill(lost[:, None], torch.nan).split(self._result_widths, 1)
        targets = (destinations // min(size, step.page_size)).where(moved, -1)
        self._store_groups(results, (positions - (size - 1)) * moved, targets, cache)

    def _check_cache(self, step: PagedStep, cache: CompressedCache) -> None:
        """It raises before anything is written."""
        check_part("step", step, PagedStep)
        check_part("cache", cache, CompressedCache)
        if (cache.entries is None, cache.index_keys is None) != (self.group_size is None, self.index_top_k is None):
            raise ValueError("cache: expected the pools that this layer's new_cache makes")
        rows = [pool.shape[1] for pool in (cache.entries, cache.index_keys) if pool is not None]
        if cache.tokens.shape[1] != step.page_size or any(n != self._entries_per_page(step.page_size) for n in rows):
            raise ValueError(f"cache: expected this layer's, for the step's pages of {step.page_size} tokens")
        if self.group_size is not None or cache.tokens.dtype == torch.uint8:
            reason = "which only a layer without groups and without fp8 rows can follow"
            if step.cache_capacity or (step.position_offsets is not None and step.tree_mask is None):
                raise ValueError(f"step: expected neither a cyclic cache nor position_offsets without a tree, {reason}")
            if self.group_size is not None and step.tree_mask is not None and cache.draft_results is None:
                raise ValueError("cache: expected draft_results for a tree of drafts, as new_cache makes them")
        elif step.cache_capacity:
            check_capacity(with_step_options({"window_left": self.window - 1}, step), step)

    def forward(
        self,
        hidden: Tensor,
        step: PagedStep | None = None,
        cache: CompressedCache | None = None,
        *,
        positions: Tensor | None = None,
        position_deltas: Tensor | Sequence[int] | None = None,
        adapters: Tensor | Sequence[int] | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        reduce: bool = True,
    ) -> Tensor:
        """Store the packed tokens `hidden [T, hidden_size]` in `cache`, attend, and project.

        The keywords are those of `Attention`. An entry is always turned by its group's place in the request.
        """
        self._check_hidden(hidden)
        self._check_o_proj()
        check_part("positions", positions, Tensor)
        if step is None and cache is None:
            packed = cacheless_step(hidden.shape[0], cu_seqlens, max_seqlen, hidden.device)
            step, pages = on_own_pages(packed, self.group_size or 1)
            cache = self._pools(pages, step.page_size, self._like.dtype, step.seq_lens.shape[0])
        elif step is None or cache is None or cu_seqlens is not None or max_seqlen is not None:
            raise ValueError("step and cache: expected both, or else neither and perhaps cu_seqlens and max_seqlen")
        self._check_cache(step, cache)
        if step.slots.shape[0] != hidden.shape[0]:
            raise ValueError(f"hidden: expected the step's {step.slots.shape[0]} tokens, got {hidden.shape[0]}")
        states = None if self.group_size is None else state_arguments(step)
        positions = step.positions if positions is None else positions
        if position_deltas is not None:
            positions = positions + per_token("position_deltas", position_deltas, step, 0)
        slots = None if adapters is None else self._token_slots(adapters, step)
        with torch.no_grad():
            out = self._attend(hidden, step, cache, states, positions, slots)
            self._turn_back(out, positions)
            out = out.to(self._like.dtype)
            grouped = out.flatten(1).unflatten(1, (len(self._groups), self.o_a_weight.shape[2])).transpose(0, 1)
            partial = self._project_output(torch.bmm(grouped, self.o_a_weight.mT).transpose(0, 1), None, slots)
            result = self.parallel._reduce(partial, None) if reduce else partial
        return self._without_backward(result, [hidden])

    def _split(self, name: str, x: Tensor, adapters: Tensor | None, dtype: torch.dtype) -> Sequence[Tensor]:
        """A projection's parts."""
        return self._project(name, x, adapters).to(dtype).split([len(part.rows) for part in self._parts[name]], 1)

    def _attend(
        self,
        hidden: Tensor,
        step: PagedStep,
        cache: CompressedCache,
        states: dict[str, Any] | None,
        positions: Tensor,
        adapters: Tensor | None,
    ) -> Tensor:
        """The heads' outputs `[T, heads, dim]`. `states` holds the keywords of `compress_kv` for the step."""
        dtype = self._query_dtype(cache.tokens)
        compressed_q, row, *inputs = self._split("qkv_proj", hidden, adapters, dtype)
        normed = _normalize(compressed_q.to(self._like.dtype), self.norm_eps, self.q_a_norm)
        q, *index_q = self._split("q_b_proj", normed, adapters, dtype)
        q = q.unflatten(1, (len(self.heads), self.head_dim))
        q = self._store(q, row, self.kv_norm, positions, cache.tokens, step.slots)
        if states is None or self.group_size is None or cache.entries is None:
            return self._in_window(q, step, cache.tokens, return_lse=False)

        size, overlap = self.group_size, self.index_top_k is not None
        entries = _compress(*inputs[:2], self.get_buffer("entry_bias"), cache.entry_states, **states, overlap=overlap)
        results, index = [entries], None
        if cache.index_keys is not None:
            keys = _compress(*inputs[2:4], self.get_buffer("index_bias"), cache.index_states, **states, overlap=True)
            results.append(keys)
            index = index_q[0].unflatten(1, (inputs[4].shape[1], self.index_dim)), inputs[4]
            self._turn(index[0], positions, self.rope.table)
        pages_per_entry = max(size // step.page_size, 1)
        tables = step.block_tables[:, pages_per_entry - 1 :: pages_per_entry]
        on_groups = self._on_groups if step.tree_mask is None else self._on_groups_in_tree
        earlier = on_groups(q, results, index, tables, step, cache)
        return _merge(*self._in_window(q, step, cache.tokens, return_lse=True), *earlier)[0]

    def _group_places(self, step: PagedStep) -> tuple[int, Tensor, Tensor]:
        """The group size, the position at which each token's group starts, and the group's slot if it completes it."""
        size = self.group_size or 1
        place = step.positions % size
        return size, step.positions - place, torch.where(place == size - 1, step.slots // min(size, step.page_size), -1)

    def _store_groups(
        self, results: Sequence[Tensor], starts: Tensor, slots: Tensor, cache: CompressedCache
    ) -> Tensor | None:
        """Norm, turn and store the compressors' `results`. Returns the index keys."""
        assert cache.entries is not None
        self._store(None, results[0], self.get_buffer("entry_norm"), starts, cache.entries, slots)
        if cache.index_keys is None:
            return None
        keys = self._turned(None, results[1], self.get_buffer("index_norm"), starts)[1]
        _write_keys(keys, cache.index_keys, slots)
        return keys

    def _on_groups(
        self,
        q: Tensor,
        results: Sequence[Tensor],
        index: tuple[Tensor, Tensor] | None,
        tables: Tensor,
        step: PagedStep,
        cache: CompressedCache,
    ) -> Any:
        """Store the new entries, and give the output and the LSE over the entries. `index` is queries and weights."""
        assert cache.entries is not None
        (size, starts, slots), chosen = self._group_places(step), None
        self._store_groups(results, starts, slots, cache)
        if index is not None:
            batch = tables, step.cu_seqlens_q, step.seq_lens, step.max_seqlen_q
            chosen = _select(*index, cache.index_keys, *batch, self.index_top_k, group_size=size)
        return _on_entries(
            q, cache.entries, _batch_of_entries(step, tables, size), (step.positions + 1) // size, chosen
        )

    def _on_groups_in_tree(
        self,
        q: Tensor,
        results: Sequence[Tensor],
        index: tuple[Tensor, Tensor] | None,
        tables: Tensor,
        step: PagedStep,
        cache: CompressedCache,
    ) -> Any:
        """As `_on_groups`. The cached entries and those of each path's drafts are attended to apart, and merged."""
        assert cache.entries is not None and cache.draft_results is not None
        (size, starts, slots), paths = self._group_places(step), Paths.of(step)
        keys = self._store_groups(results, starts, slots.where(paths.is_in_place(), -1), cache)
        _write(None, cache.draft_results[:, None, None], None, step.draft_slots, k=torch.cat([*results], 1)[:, None])
        scratch = cache.entries.new_empty(q.shape[0], 1, 1, cache.entries.shape[3])
        self._store(None, results[0], self.get_buffer("entry_norm"), starts, scratch, paths.own_slots(size))

        cached, new_groups = (paths.prefix // size).int(), paths.new_groups(size)
        chosen, most = None, new_groups[0].shape[1]
        new = torch.arange(most, dtype=torch.int32, device=q.device).expand(q.shape[0], -1)
        if index is not None:
            assert keys is not None and cache.index_keys is not None and self.index_top_k is not None
            groups = select_groups(paths, *index, keys, cache.index_keys, tables, size, self.index_top_k)
            chosen, own = groups.where(groups < cached, -1), groups - cached
            # Each chosen new group takes its own column, and a spare one takes the others.
            new = own.new_full((q.shape[0], most + 1), -1).scatter_(1, own.where(own >= 0, most).long(), own)[:, :most]
        earlier = _on_entries(q, cache.entries, _batch_of_entries(step, tables, size), cached[:, 0], chosen)
        return _merge(*earlier, *_on_entries(q, scratch, new_groups, new_groups[2], new))

    def _steps(self, q: Tensor | None, norm: Tensor, positions: Tensor) -> dict[str, Any]:
        """What `write_paged_kv` does to the queries and the rows."""
        norms = {"q_norm": None if q is None else self._ones, "k_norm": norm, "norm_eps": self.norm_eps}
        return {**norms, **self.rope._arguments(positions), "rotate_last": True}

    def _turned(self, q: Tensor | None, rows: Tensor, norm: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The queries and the `rows [T, dim]`, normed and turned."""
        turned, slots = rows.new_empty(rows.shape), torch.arange(rows.shape[0], device=rows.device)
        return _write(q, turned[:, None, None], None, slots, k=rows[:, None], **self._steps(q, norm, positions)), turned

    def _store(
        self, q: Tensor | None, rows: Tensor, norm: Tensor, positions: Tensor, pages: Tensor, slots: Tensor
    ) -> Tensor:
        """As `_turned`, but the rows go to their slots."""
        if pages.dtype != torch.uint8:
            return _write(q, pages, None, slots, k=rows[:, None], **self._steps(q, norm, positions))
        queries, turned = self._turned(q, rows, norm, positions)
        _write_rows(turned, pages, slots)
        return queries

    def _in_window(self, q: Tensor, step: PagedStep, pages: Tensor, return_lse: bool) -> Any:
        batch = step.block_tables, step.cu_seqlens_q, step.seq_lens, step.max_seqlen_q
        options = {"sinks": self.sinks, "return_lse": return_lse}
        if pages.dtype != torch.uint8:
            options = with_step_options(options | {"window_left": self.window - 1}, step)
            return _paged_attention(q, pages, pages, *batch, **options)
        if step.tree_mask is None:
            latest = step.positions[:, None] - torch.arange(self.window, dtype=step.positions.dtype, device=q.device)
        else:
            latest = Paths.of(step).latest(self.window)
        return _sparse_attention(q, pages, None, *batch, latest, **options)

    def _turn(self, heads: Tensor, positions: Tensor, table: Tensor) -> None:
        _apply_rope(heads[..., -table.shape[1] :], None, positions, table, is_neox=self.rope.is_neox, inplace=True)

    def _turn_back(self, out: Tensor, positions: Tensor) -> None:
        """The values carry their keys' rotation. A position beyond the table has already made its query NaN."""
        table = self.rope.table
        angles = table[positions.clamp(0, table.shape[0] - 1)]
        angles[:, table.shape[1] // 2 :].neg_()
        self._turn(out, torch.arange(out.shape[0], device=out.device), angles)


def _check_rope(rope: Rope, narrowest: int) -> None:
    if not isinstance(rope, Rope):
        raise TypeError(f"rope: expected a Rope, got {type(rope).__name__}")
    if rope.mrope_section is not None or rope.llama_4_scaling is not None or rope.table.shape[1] > narrowest:
        raise ValueError(f"rope: expected a plain one that turns at most {narrowest} features")


def _move_rows(pages: Tensor, sources: Tensor, destinations: Tensor) -> None:
    if pages.dtype == torch.uint8:
        move_scaled_rows(pages[:, :, 0], _SCALE_BYTES, sources, destinations)
    else:
        _move(pages, None, sources, destinations)


def _batch_of_entries(step: PagedStep, tables: Tensor, group_size: int) -> tuple[Any, ...]:
    """A negative length stays negative, for the op to report."""
    return tables, step.cu_seqlens_q, step.seq_lens // group_size, step.max_seqlen_q


def _on_entries(q: Tensor, pages: Tensor, batch: Sequence[Any], complete: Tensor, chosen: Tensor | None) -> Any:
    """The output and the LSE over the `chosen` entries, or else over all the `complete` ones that each query has."""
    options, is_fp8 = {"causal": False, "return_lse": True}, pages.dtype == torch.uint8
    if chosen is None and not is_fp8:
        bounds = torch.stack([torch.zeros_like(complete), complete], 1)
        return _paged_attention(q, pages, pages, *batch, key_bounds=bounds, **options)
    if chosen is None:
        capacity = batch[0].shape[1] * pages.shape[1]
        chosen = torch.arange(capacity, dtype=torch.int32, device=q.device).expand(q.shape[0], -1)
    return _sparse_attention(q, pages, None if is_fp8 else pages, *batch, chosen, counts=complete, **options)
