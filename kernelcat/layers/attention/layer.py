"""The forward pass that `Attention` and `LatentAttention` share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.layers.attention import fp8
from kernelcat.layers.attention.call import AttentionCall
from kernelcat.layers.attention.parts import KVCache, Rope, check_part, storage
from kernelcat.layers.attention.steps import cacheless_step, check_capacity, per_token, with_step_options
from kernelcat.layers.attention.weights import Checkpoint, Part, features
from kernelcat.layers.mixer import Mixer
from kernelcat.layers.options import for_heads
from kernelcat.layers.paged_step import Accepted, Moves, PagedStep, check_accepted
from kernelcat.layers.parallel.scheme import Scheme

Hook = Callable[[AttentionCall], Any]

_write = get_kernel("attention.write_paged_kv")
_move = get_kernel("attention.move_paged_kv")


def _in_dtype_of(cache: KVCache | None, qkv: Sequence[Tensor]) -> Sequence[Tensor]:
    """Attention runs in the dtype of an unquantised cache, which need not be that of the projections."""
    if cache is None or cache.k.element_size() == 1 or cache.k.dtype == qkv[0].dtype:
        return qkv
    return [x.to(cache.k.dtype) for x in qkv]


class Layer(Mixer):
    """A subclass adds its input projections, and says how they lead to the attention step.

    Attributes:
        heads: the query heads that this rank's input projections compute.
        output_heads: those that its `o_proj` reads.
        k_scale: with `v_scale`, the checkpoint's scales for an fp8 cache, or None. A cache's own come first.
    """

    _cache_shapes: list[tuple[int, int]]  # heads and width of this rank's keys, then of its values if they are apart
    k_scale: Tensor | None
    v_scale: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        dims: tuple[int, int],
        *,
        out_bias: bool,
        q_scaling: float,
        rope: Rope | None,
        hook: Hook | None,
        parallel: Scheme | None,
        factory: Mapping[str, Any],
        options: dict[str, Any],
    ) -> None:
        super().__init__(factory)
        check_part("rope", rope, Rope)
        check_part("parallel", parallel, Scheme)
        if not 0 < q_scaling < math.inf:
            raise ValueError(f"q_scaling: expected a positive number, got {q_scaling}")
        self.hidden_size, self.num_heads, self.rope, self.hook = hidden_size, num_heads, rope, hook
        self.parallel = scheme = parallel or Scheme()
        self.heads, self.output_heads = scheme._projected.of(num_heads), scheme._output.of(num_heads)
        self._attended = scheme._attended.of(num_heads)

        # One rank adds the bias, so that the ranks' results simply add up.
        columns = features(self.output_heads, dims[1])
        part = Part("o_proj", (hidden_size, num_heads * dims[1]), range(hidden_size), columns, out_bias)
        self._add_projection("o_proj", [part], bias=out_bias and scheme._output.rank == 0)

        for name in fp8.KV_SCALES:
            self.register_buffer(name, None)
        self._cached_heads = 1, range(1)  # how many the whole layer's cache has, and which of them this rank's

        self._learns_sinks = options.get("sinks") is True
        if isinstance(options.get("sinks"), bool):
            options = {**options, "sinks": torch.zeros(num_heads, device="cpu") if self._learns_sinks else None}
        own = for_heads(options, self._attended, num_heads)
        scheme._admit(own)
        self._tensor_options = [name for name, value in own.items() if isinstance(value, Tensor)]
        for name in self._tensor_options:
            values = own.pop(name).detach().clone()
            if name == "sinks" and self._learns_sinks:
                self.register_buffer(name, values)
            else:
                self._add_constant(name, values, persistent=True)
        self._options = {**own, "sm_scale": 1 / (math.sqrt(dims[0]) * q_scaling)}
        self.to(self._like.device)

    def new_cache(
        self,
        pages: int,
        page_size: int,
        dtype: torch.dtype | None = None,
        *,
        state_slots: int | None = None,
        **form: Any,
    ) -> KVCache:
        if page_size < 1 or page_size % (ranks := self.parallel._keys.size):
            raise ValueError(f"page_size: expected a positive multiple of {self.parallel._keys.size}, got {page_size}")
        tensors: dict[str, Any] = {}
        for name, (heads, dim) in zip("kv", self._cache_shapes, strict=False):
            page = (heads, page_size // ranks) if form.get("kv_layout") == "HND" else (page_size // ranks, heads)
            stored = storage((pages, *page, dim), dtype or self._like.dtype, self._like.device)
            tensors[name], tensors[f"{name}_block_scales"] = stored
        all_heads, own = self._cached_heads
        for name in fp8.KV_SCALES:
            if isinstance(scale := form.get(name), Tensor) and scale.shape == (all_heads,) and len(own) < all_heads:
                form[name] = scale[own.start : own.stop]
        return self._with_scales(KVCache(**tensors, **form))

    def commit(self, accepted: Accepted, cache: KVCache) -> None:
        check_accepted(accepted)
        check_part("cache", cache, KVCache)
        if accepted.kv_moves is not None:
            self._move_tokens(cache, *accepted.kv_moves)

    def fork(self, moves: Moves, cache: KVCache) -> None:
        check_part("cache", cache, KVCache)
        # A token keeps its place in the page, so under Helix it stays on its rank.
        self._move_tokens(cache, *(self.parallel._own_slots(slots) for slots in moves))

    def _move_tokens(self, cache: KVCache, sources: Tensor, destinations: Tensor) -> None:
        """Copy all that the cache holds of the tokens in the slots `sources`."""
        form = {name: value for name, value in cache._format().items() if name not in ("k_scale", "v_scale")}
        _move(cache.k, cache.v, sources, destinations, **form)

    def forward(
        self,
        hidden: Tensor,
        step: PagedStep | None = None,
        cache: KVCache | None = None,
        *,
        positions: Tensor | None = None,
        position_deltas: Tensor | Sequence[int] | None = None,
        adapters: Tensor | Sequence[int] | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        token_counts: Sequence[int] | None = None,
        reduce: bool = True,
        **options: Any,
    ) -> Tensor:
        """Store the keys and values of the packed tokens `hidden [T, hidden_size]` in `cache`, attend, and project.

        Without a step and a cache, the tokens attend to each other: as one request, or as those that `cu_seqlens` and
        `max_seqlen` describe.

        Args:
            positions: `[T]`, or `[3, T]` for multimodal RoPE, in place of the step's. Only RoPE sees them.
            position_deltas: `[requests]`, added to each request's RoPE positions, as decoding after an image needs.
            adapters: `[requests]`, each request's LoRA slot, or -1 for none.
            token_counts: how many tokens each rank passes, where a scheme divides them; by default an even split.
            reduce: if False, return this rank's term of a sum over the ranks, and leave the sum to the caller.
            options: masks and biases for this call, which override the layer's. They describe all of its heads.
        """
        scheme = self.parallel
        self._check_hidden(hidden)
        check_part("positions", positions, Tensor)
        self._check_o_proj()
        self._check_cache(step, cache, cu_seqlens is not None or max_seqlen is not None)
        if cache is not None:
            cache = self._with_scales(cache)
        counts = scheme._counts(None if step is None else step.slots.shape[0], token_counts)
        tokens = hidden.shape[0] if counts is None else sum(counts)
        step = step or cacheless_step(tokens, cu_seqlens, max_seqlen, hidden.device)
        if step.slots.shape[0] != tokens:
            raise ValueError(f"hidden: expected the step's {step.slots.shape[0]} tokens, got {tokens}")
        fixed = {**self._options, **{name: getattr(self, name) for name in self._tensor_options}}
        options = scheme._admit(with_step_options(fixed | for_heads(options, self._attended, self.num_heads), step))
        if step.cache_capacity and self.hook is None:  # A hook may narrow the window.
            check_capacity(options, step)
        rope = self._rope_arguments(step, positions, position_deltas)
        slots = None
        if adapters is not None:
            slots = scheme._projected_rows(self._token_slots(adapters, step), counts)

        with torch.no_grad():
            entered = scheme._enter(hidden, counts)
            qkv, gate = self._project_inputs(entered, slots)
            dtype, qkv = qkv[0].dtype, scheme._to_attended(_in_dtype_of(cache, qkv), counts)
            alone = gate is None and slots is None and self.hook is None and not scheme._exchanges
            out, block_scales = self._attend(entered, qkv, step, cache, rope, options, may_quantize=alone)
            out = scheme._to_output(out, counts)
            if qkv[0].dtype != dtype and out.element_size() > 1:
                out = out.to(dtype)
            if gate is not None:
                out = out * gate.narrow(1, self.output_heads.start - self.heads.start, len(self.output_heads)).sigmoid()
            partial = self._project_output(out, block_scales, slots)
            result = scheme._reduce(partial, counts) if reduce else partial
        return self._without_backward(result, [hidden, *options.values()])

    def _with_scales(self, cache: KVCache) -> KVCache:
        """An fp8 cache takes the checkpoint's scales where it has none."""
        if cache.k.dtype not in fp8.FORMATS:
            return cache
        lacking = [name for name in fp8.KV_SCALES if getattr(cache, name) is None and getattr(self, name) is not None]
        return replace(cache, **{name: getattr(self, name) for name in lacking}) if lacking else cache

    def _add_gate(self, width: int) -> None:
        """`g_proj`, which gives `width` gates for each head."""
        rows = features(self.heads, width)
        self._add_projection("g_proj", [Part.of("g_proj", self.num_heads * width, self.hidden_size, rows)], bias=False)

    def _separate_gate(self, hidden: Tensor, adapters: Tensor | None) -> Tensor | None:
        if "g_proj" not in self._parts:
            return None
        width = len(self._parts["g_proj"][0].rows) // len(self.heads)
        return self._project("g_proj", hidden, adapters).unflatten(1, (len(self.heads), width))

    def _check_cache(self, step: PagedStep | None, cache: KVCache | None, packed: bool) -> None:
        check_part("step", step, PagedStep)
        check_part("cache", cache, KVCache)
        ranks = self.parallel._keys.size
        if step is None and cache is None:
            if ranks > 1:
                raise ValueError("step and cache: expected both under Helix, which shards a cache")
        elif step is None or cache is None or packed:
            raise ValueError("step and cache: expected both, or else neither and perhaps cu_seqlens and max_seqlen")
        elif cache._page_size() * ranks != step.page_size:
            expected = f"the step's pages of {step.page_size} tokens, shared by {ranks} rank(s)"
            raise ValueError(f"cache: expected {expected}, got pages of {cache._page_size()}")

    def _rope_arguments(self, step: PagedStep, positions: Tensor | None, deltas: Any) -> dict[str, Any]:
        if self.rope is None:
            if (positions is not None or deltas is not None) and not self._is_in_model:
                raise ValueError("positions and position_deltas: expected None, since the layer has no RoPE")
            return {}
        positions = step.positions if positions is None else positions
        if deltas is not None:
            positions = positions + per_token("position_deltas", deltas, step, 0)
        return self.rope._arguments(positions)

    def _store(
        self, q: Tensor | None, kv: Sequence[Tensor], step: PagedStep, cache: KVCache | None, **steps: Any
    ) -> tuple[Tensor, list[Any]]:
        """Normalise and rotate. Return the queries, and the keys and values: the cache's pages, or new tensors."""
        if cache is not None:
            stored, slots, steps = [cache.k, cache.v], self.parallel._own_slots(step.slots), cache._format() | steps
            pages = stored
        else:
            stored, slots = [x.new_empty(x.shape) for x in kv], torch.arange(kv[0].shape[0], device=kv[0].device)
            pages = [*(x[:, None] for x in stored if x is not None), None]
        if q is None:
            steps = {name: value for name, value in steps.items() if "temperature" not in name}
        return _write(q, pages[0], pages[1], slots, **dict(zip("kv", kv, strict=False)), **steps), stored

    def _run(self, call: AttentionCall) -> Any:
        if self.hook is None:
            return call.run()
        result = self.hook(call)
        with_lse = call.options.get("return_lse", False)
        if not isinstance(result, tuple if with_lse else Tensor):
            expected = "the output and the LSE" if with_lse else "a tensor"
            raise TypeError(f"hook: expected it to return {expected}, as call.run() does")
        out = result[0] if isinstance(result, tuple) else result
        if out.dim() != 3 or out.shape[:2] != call.q.shape[:2]:
            expected = f"[{call.q.shape[0]} tokens, {call.q.shape[1]} heads, dim]"
            raise ValueError(f"hook: expected it to return an output of {expected}, got {list(out.shape)}")
        return result

    def _plan(self, checkpoint: Checkpoint) -> None:
        for index, (name, spellings) in enumerate(fp8.KV_SCALES.items()):
            scale = fp8.kv_scale(checkpoint.take(*spellings), *self._cached_heads)
            # Values that are part of the keys' rows go by the keys' scale.
            kept = None if scale is None or index >= len(self._cache_shapes) else scale.to(self._like.device)
            checkpoint.plan_buffer(self, name, kept)
        super()._plan(checkpoint)
        if self._learns_sinks:
            name = "attention_sink_bias" if "attention_sink_bias" in checkpoint.names else "sinks"  # as MiMo saves them
            checkpoint.plan(self.get_buffer("sinks"), checkpoint.read(name, [self.num_heads], self._attended))

    def _project_inputs(self, hidden: Tensor, adapters: Tensor | None) -> tuple[Sequence[Tensor], Tensor | None]:
        """The queries and what the cache is made of, each `[T, heads, dim]`, and the gate or None."""
        raise NotImplementedError

    def _attend(
        self,
        hidden: Tensor,
        qkv: Sequence[Tensor],
        step: PagedStep,
        cache: KVCache | None,
        rope: dict[str, Any],
        options: dict[str, Any],
        may_quantize: bool,
    ) -> tuple[Any, Tensor | None]:
        """The attention op's result, and its block scales if it was asked for NVFP4."""
        raise NotImplementedError
