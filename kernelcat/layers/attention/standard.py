"""Multi-head, grouped-query and multi-query attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from kernelcat import get_kernel
from kernelcat.layers.attention.call import AttentionCall
from kernelcat.layers.attention.layer import Hook, Layer
from kernelcat.layers.attention.parts import KVCache, QKNorm, Rope, check_part, check_temperature, temperature_arguments
from kernelcat.layers.attention.weights import Checkpoint, Part, features
from kernelcat.layers.handover import Handover
from kernelcat.layers.mixer import check_sizes
from kernelcat.layers.paged_step import PagedStep
from kernelcat.layers.parallel.scheme import Scheme

_normalize = get_kernel("attention.rms_normalize_triton")
_write = get_kernel("attention.write_paged_kv")

_GATES = (False, True, "head", "feature")


class Attention(Layer):
    """An attention layer over packed tokens and a paged cache. Sizes are those of the whole layer, on any rank.

    `qkv_proj` gives this rank's query heads, then its key heads, then its value heads, and `o_proj` takes its share of
    the heads back to `hidden_size`. Either may be replaced, such as by a quantised module.

    Args:
        q_scaling: divides the usual scale of the scores, `head_dim ** -0.5`.
        output_gate: each query head is followed by a gate of its size, whose sigmoid multiplies the head's output.
            With "head" or "feature", a further projection `g_proj` gives a gate for each of those instead.
        v_head_dim: the width of a value head, by default `head_dim`.
        value_scale: multiplies the values.
        k_eq_v: there is no `v_proj`, and the values are the keys as they are before their norm and RoPE.
        query_temperature: Llama 4's `(beta, length)` for a layer without RoPE. The query at position p is multiplied
            by `1 + beta * log(1 + (p + 1) // length)`.
        kv_to: a `Handover` through which later layers get this one's keys and values.
        kv_from: such a `Handover` of an earlier layer. This one then projects only queries, and its cache is empty.
        hook: called with an `AttentionCall` in place of the attention step.
        parallel: `TensorParallel`, `DataParallel`, `Helix` or `Ulysses`.
        options: the masks and biases of `attention.paged_attention`, under its names: `causal`, `window_left`,
            `window_right`, `key_bounds`, `chunk_size`, `sink_tokens`, `block_sparse`, `custom_mask`, `logit_cap`,
            `logn_length`, `alibi_slopes`, `relative_bias`, `relative_max_distance` and `sinks`. With `sinks=True` the
            sinks are among the weights.

    Attributes:
        kv_heads: the KV heads that this rank's `qkv_proj` computes.
    """

    qkv_proj: nn.Module

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        q_scaling: float = 1.0,
        qk_norm: QKNorm | None = None,
        rope: Rope | None = None,
        output_gate: bool | str = False,
        v_head_dim: int | None = None,
        value_scale: float = 1.0,
        k_eq_v: bool = False,
        query_temperature: tuple[float, int] | None = None,
        kv_to: Handover | None = None,
        kv_from: Handover | None = None,
        hook: Hook | None = None,
        parallel: Scheme | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        check_sizes(hidden_size=hidden_size, num_heads=num_heads, num_kv_heads=num_kv_heads, head_dim=head_dim)
        check_part("qk_norm", qk_norm, QKNorm)
        check_sizes(v_head_dim=v_head_dim)
        check_temperature("query_temperature", query_temperature)
        if query_temperature is not None and rope is not None:
            raise ValueError("query_temperature: expected None beside a rope, which has llama_4_scaling for that")
        if output_gate not in _GATES:
            raise ValueError(f"output_gate: expected one of {_GATES}, got {output_gate!r}")
        if not 0 < value_scale < math.inf:
            raise ValueError(f"value_scale: expected a positive number, got {value_scale}")
        if num_heads % (kv_heads := num_kv_heads or num_heads):
            raise ValueError(f"num_kv_heads: expected a divisor of the {num_heads} query heads, got {num_kv_heads}")
        if head_dim is None and hidden_size % num_heads:
            raise ValueError(f"head_dim: expected a size, since {num_heads} heads do not divide {hidden_size}")
        dim = head_dim or hidden_size // num_heads
        self._is_gate_packed = bool(output_gate) and not isinstance(output_gate, str)
        if (v_dim := v_head_dim or dim) != dim and (k_eq_v or self._is_gate_packed):
            raise ValueError(f"v_head_dim: expected the head_dim {dim} with k_eq_v or output_gate=True, got {v_dim}")
        shared = {"out_bias": out_bias, "q_scaling": q_scaling, "rope": rope, "hook": hook, "parallel": parallel}
        factory = {"device": device, "dtype": dtype}
        super().__init__(hidden_size, num_heads, (dim, v_dim), **shared, factory=factory, options=options)  # type: ignore[arg-type]

        self.num_kv_heads, self.head_dim, self.qk_norm, self.output_gate = kv_heads, dim, qk_norm, output_gate
        self.kv_heads, cached = (
            shard.of(kv_heads, "num_kv_heads", may_repeat=True)
            for shard in (self.parallel._projected, self.parallel._attended)
        )
        self.v_head_dim, self.value_scale, self.query_temperature = v_dim, value_scale, query_temperature
        self.kv_to, self.kv_from = kv_to, kv_from
        self._cache_shapes, self._cached_heads = [(len(cached), dim), (len(cached), v_dim)], (kv_heads, cached)
        q_dim = 2 * dim if self._is_gate_packed else dim
        parts = [
            Part.of("q_proj", num_heads * q_dim, hidden_size, features(self.heads, q_dim), qkv_bias),
            Part.of("k_proj", kv_heads * dim, hidden_size, features(self.kv_heads, dim), qkv_bias),
            Part.of("v_proj", kv_heads * v_dim, hidden_size, features(self.kv_heads, v_dim), qkv_bias),
        ]
        self._add_projection("qkv_proj", parts[: 1 if kv_from else 2 if k_eq_v else 3], qkv_bias)
        if isinstance(output_gate, str):
            self._add_gate(1 if output_gate == "head" else v_dim)

        # Each norm's length in the checkpoint, and this rank's part of it.
        self._norms: dict[str, tuple[int, range]] = {}
        if qk_norm is not None:
            self._norms = dict.fromkeys(("q_norm", "k_norm"), (dim, range(dim)))
            if qk_norm.across_heads:
                self._norms["q_norm"] = num_heads * dim, features(self.heads, dim)
                self._norms["k_norm"] = kv_heads * dim, features(self.kv_heads, dim)
            if qk_norm.values:
                self._norms["v_norm"] = v_dim, range(v_dim)
            if kv_from:
                self._norms = {"q_norm": self._norms["q_norm"]}
        for name, (_, own) in self._norms.items():
            self._add_norm_weight(name, len(own))

    def new_cache(
        self,
        pages: int,
        page_size: int,
        dtype: torch.dtype | None = None,
        *,
        state_slots: int | None = None,
        **form: Any,
    ) -> KVCache:
        return super().new_cache(0 if self.kv_from else pages, page_size, dtype, **form)

    def _move_tokens(self, cache: KVCache, sources: Tensor, destinations: Tensor) -> None:
        if self.kv_from is None:
            super()._move_tokens(cache, sources, destinations)

    def _parts_in(self, checkpoint: Checkpoint, name: str) -> Sequence[Part]:
        """Some checkpoints, such as Phi-3's, have the three parts in one tensor."""
        parts = self._parts[name]
        if name != "qkv_proj" or not any(key.startswith("qkv_proj.") for key in checkpoint.names):
            return parts
        starts = [sum(part.shape[0] for part in parts[:index]) for index in range(len(parts) + 1)]
        return [
            replace(p, name=name, shape=(starts[-1], p.shape[1]), rows=range(start + p.rows.start, start + p.rows.stop))
            for p, start in zip(parts, starts, strict=False)
        ]

    def _plan(self, checkpoint: Checkpoint) -> None:
        super()._plan(checkpoint)
        for name, (size, own) in self._norms.items():
            weight = torch.ones((), device="cpu")
            if self.qk_norm is not None and self.qk_norm.weighted and name != "v_norm":
                weight = checkpoint.read(f"{name}.weight", [size], own).double() + self.qk_norm.offset
            checkpoint.plan(self.get_buffer(name), weight)
        if self.kv_from is not None:  # Gemma 4's checkpoints have these tensors, which the model never uses.
            for name in ("k_proj", "v_proj", "k_norm"):
                checkpoint.pass_over(name)

    def _project_inputs(self, hidden: Tensor, adapters: Tensor | None) -> tuple[Sequence[Tensor], Tensor | None]:
        widths = [len(part.rows) for part in self._parts["qkv_proj"]]
        packed = self._project("qkv_proj", hidden, adapters).split(widths, 1)
        dims = self.head_dim, self.head_dim, self.v_head_dim
        qkv = [x.unflatten(1, (width // dim, dim)) for x, width, dim in zip(packed, widths, dims, strict=False)]
        if self._is_gate_packed:
            qkv[0], gate = qkv[0][:, 0::2], qkv[0][:, 1::2]
        else:
            gate = self._separate_gate(hidden, adapters)
        across_heads = self.qk_norm is not None and self.qk_norm.across_heads
        if len(qkv) == 2:
            qkv.append(qkv[1].clone() if across_heads else qkv[1])
        if across_heads:
            qkv[:2] = self._normed_across_heads(qkv[:2])
        return qkv, gate

    def _normed_across_heads(self, qk: Sequence[Tensor]) -> list[Tensor]:
        assert self.qk_norm is not None
        rows, eps = [x.flatten(1) for x in qk], self.qk_norm.eps
        weights = [self.get_buffer(name) for name in ("q_norm", "k_norm")[: len(qk)]]
        if self.parallel._projected.size == 1:
            normed = [_normalize(x, eps, weight) for x, weight in zip(rows, weights, strict=True)]
        else:
            # Every head is on equally many ranks, so the mean of the ranks' means is that of all heads.
            squares = torch.stack([x.to(weights[0].dtype).square().mean(1, keepdim=True) for x in rows])
            scales = (self.parallel._mean_over_heads(squares) + eps).rsqrt()
            normed = [(x * scale * weight).to(x.dtype) for x, scale, weight in zip(rows, scales, weights, strict=True)]
        return [x.unflatten(1, heads.shape[1:]) for x, heads in zip(normed, qk, strict=True)]

    def _head_steps(self, step: PagedStep, cache: KVCache | None) -> dict[str, Any]:
        """What `write_paged_kv` does to each head, other than RoPE."""
        steps: dict[str, Any] = {}
        if self.qk_norm is not None:
            fused = [name for name in self._norms if name == "v_norm" or not self.qk_norm.across_heads]
            steps = {name: getattr(self, name) for name in fused} | {"norm_eps": self.qk_norm.eps}
        if self.query_temperature is not None and self.query_temperature[0]:
            steps |= temperature_arguments(*self.query_temperature, offset=1) | {"positions": step.positions}
        if self.value_scale != 1 and self.kv_from is None:
            steps["v_scale"] = (1.0 if cache is None or cache.v_scale is None else cache.v_scale) / self.value_scale
        return steps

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
        steps = rope | self._head_steps(step, cache)
        if self.kv_from is None:
            q, (k, v) = self._store(qkv[0], qkv[1:], step, cache, **steps)
        else:
            # The op wants keys, so it is given a query head and no slot to store it in.
            q = _write(qkv[0], qkv[0].new_empty(1, 1, 1, self.head_dim), None, step.slots[:0], k=qkv[0][:, :1], **steps)
            k, v, source = self.kv_from.take(step)
            if cache is not None and cache.k.shape[0] and cache.k is not k:
                raise ValueError(f"cache: expected that of layer {self.kv_from.source}, or the empty one of new_cache")
            cache = source
        if self.kv_to is not None:
            self.kv_to.give(step, (k, v, cache))
        output = self._quantizing_options(q.shape) if may_quantize else {}
        options = options | output | (cache._format() if cache is not None else {})
        return self._run(AttentionCall(hidden, q, k, v, step, options, self.parallel)), output.get("out_block_scales")
