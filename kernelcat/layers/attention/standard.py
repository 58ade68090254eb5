"""Multi-head, grouped-query and multi-query attention."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from kernelcat.layers.attention.call import AttentionCall
from kernelcat.layers.attention.layer import Hook, Layer
from kernelcat.layers.attention.parts import KVCache, QKNorm, Rope, check_part
from kernelcat.layers.attention.weights import Checkpoint, Part, features
from kernelcat.layers.mixer import check_sizes
from kernelcat.layers.paged_step import PagedStep
from kernelcat.layers.parallel.scheme import Scheme


class Attention(Layer):
    """An attention layer over packed tokens and a paged cache. Sizes are those of the whole layer, on any rank.

    `qkv_proj` gives this rank's query heads, then its key heads, then its value heads, and `o_proj` takes its share of
    the heads back to `hidden_size`. Either may be replaced, such as by a quantised module.

    Args:
        q_scaling: divides the usual scale of the scores, `head_dim ** -0.5`.
        output_gate: each query head is followed by a gate of its size, whose sigmoid multiplies the head's output.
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
        output_gate: bool = False,
        hook: Hook | None = None,
        parallel: Scheme | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        check_sizes(hidden_size=hidden_size, num_heads=num_heads, num_kv_heads=num_kv_heads, head_dim=head_dim)
        check_part("qk_norm", qk_norm, QKNorm)
        if num_heads % (kv_heads := num_kv_heads or num_heads):
            raise ValueError(f"num_kv_heads: expected a divisor of the {num_heads} query heads, got {num_kv_heads}")
        if head_dim is None and hidden_size % num_heads:
            raise ValueError(f"head_dim: expected a size, since {num_heads} heads do not divide {hidden_size}")
        dim = head_dim or hidden_size // num_heads
        shared = {"out_bias": out_bias, "q_scaling": q_scaling, "rope": rope, "hook": hook, "parallel": parallel}
        factory = {"device": device, "dtype": dtype}
        super().__init__(hidden_size, num_heads, (dim, dim), **shared, factory=factory, options=options)  # type: ignore[arg-type]

        self.num_kv_heads, self.head_dim, self.qk_norm, self.output_gate = kv_heads, dim, qk_norm, output_gate
        self.kv_heads, cached = (
            shard.of(kv_heads, "num_kv_heads", may_repeat=True)
            for shard in (self.parallel._projected, self.parallel._attended)
        )
        self._cache_shapes = [(len(cached), dim)] * 2
        q_dim = 2 * dim if output_gate else dim
        parts = [
            Part.of("q_proj", num_heads * q_dim, hidden_size, features(self.heads, q_dim), qkv_bias),
            Part.of("k_proj", kv_heads * dim, hidden_size, features(self.kv_heads, dim), qkv_bias),
            Part.of("v_proj", kv_heads * dim, hidden_size, features(self.kv_heads, dim), qkv_bias),
        ]
        self._add_projection("qkv_proj", parts, qkv_bias)
        if qk_norm is not None:
            self._add_norm_weight("q_norm", dim)
            self._add_norm_weight("k_norm", dim)

    def _parts_in(self, checkpoint: Checkpoint, name: str) -> Sequence[Part]:
        """Some checkpoints, such as Phi-3's, have the three parts in one tensor."""
        parts = self._parts[name]
        if name != "qkv_proj" or not any(key.startswith("qkv_proj.") for key in checkpoint.names):
            return parts
        starts = [sum(part.shape[0] for part in parts[:index]) for index in range(4)]
        return [
            replace(p, name=name, shape=(starts[3], p.shape[1]), rows=range(start + p.rows.start, start + p.rows.stop))
            for p, start in zip(parts, starts, strict=False)
        ]

    def _plan(self, checkpoint: Checkpoint) -> None:
        super()._plan(checkpoint)
        if self.qk_norm is not None:
            for name in ("q_norm", "k_norm"):
                weight = checkpoint.read(f"{name}.weight", [self.head_dim])
                checkpoint.plan(self.get_buffer(name), weight.double() + self.qk_norm.offset)

    def _project_inputs(self, hidden: Tensor, adapters: Tensor | None) -> tuple[Sequence[Tensor], Tensor | None]:
        heads, kv_heads = len(self.heads) * (2 if self.output_gate else 1), len(self.kv_heads)
        packed = self._project("qkv_proj", hidden, adapters).unflatten(1, (heads + 2 * kv_heads, self.head_dim))
        q, k, v = packed.split([heads, kv_heads, kv_heads], 1)
        return ((q[:, 0::2], k, v), q[:, 1::2]) if self.output_gate else ((q, k, v), None)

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
        norm = (
            {} if self.qk_norm is None else {"q_norm": self.q_norm, "k_norm": self.k_norm, "norm_eps": self.qk_norm.eps}
        )
        q, (k, v) = self._store(qkv[0], qkv[1:], step, cache, **rope, **norm)
        output = self._quantizing_options(q.shape) if may_quantize else {}
        options = options | output | (cache._format() if cache is not None else {})
        return self._run(AttentionCall(hidden, q, k, v, step, options, self.parallel)), output.get("out_block_scales")
