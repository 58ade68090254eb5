"""Multi-head latent attention (MLA), as in DeepSeek-V2 and V3."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from kernelcat import get_kernel
from kernelcat.layers.attention.call import AttentionCall
from kernelcat.layers.attention.layer import Hook, Layer
from kernelcat.layers.attention.parts import NVFP4, NVFP4_BLOCK, KVCache, Rope
from kernelcat.layers.attention.weights import Checkpoint, Part, features
from kernelcat.layers.mixer import check_sizes
from kernelcat.layers.options import positional
from kernelcat.layers.paged_step import PagedStep
from kernelcat.layers.parallel.scheme import Scheme

_normalize = get_kernel("attention.rms_normalize_triton")
_merge = get_kernel("attention.merge_state_triton")


def _by_head(x: Tensor, weights: Tensor) -> Tensor:
    """`x [T, H, A]` times each head's `weights [H, A, B]`. It keeps the dtype of `x`, which is the cache's."""
    return torch.bmm(x.transpose(0, 1).to(weights.dtype), weights).transpose(0, 1).to(x.dtype)


class LatentAttention(Layer):
    """MLA. The cache holds one row a token, for all heads: `kv_lora_rank` latent features, then the rotary ones.

    In decode and verification, and over cached tokens, the projections from the latent rows to keys and values are
    absorbed into the queries and the output, so the rows are attended to as they are. A prefill's new tokens are
    expanded into heads, which takes fewer operations. A hook is always given the absorbed form.

    The sizes are named as in DeepSeek's config, and the other arguments are those of `Attention`. `qkv_proj` gives the
    compressed query (without `q_lora_rank`, this rank's query heads) and then the latent row. It, `q_b_proj` and
    `o_proj` may be replaced; the absorbed `kv_b_weight` may not.

    Args:
        bias: of the compressing projections and of `o_proj`.
        output_gate: the sigmoid of a further projection `g_proj` multiplies the heads' output, as in Kimi K3.
    """

    qkv_proj: nn.Module
    kv_b_weight: Tensor
    _always_absorbs = False

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        rope: Rope | None,
        bias: bool = False,
        q_scaling: float = 1.0,
        norm_eps: float = 1e-6,
        output_gate: bool = False,
        hook: Hook | None = None,
        parallel: Scheme | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        check_sizes(hidden_size=hidden_size, num_heads=num_heads, q_lora_rank=q_lora_rank, kv_lora_rank=kv_lora_rank)
        check_sizes(qk_nope_head_dim=qk_nope_head_dim, v_head_dim=v_head_dim)
        if rope is not None or qk_rope_head_dim != 0:
            check_sizes(qk_rope_head_dim=qk_rope_head_dim)
        if rope is not None and rope.table.shape[-1] != qk_rope_head_dim:
            raise ValueError(f"rope: expected a table of width {qk_rope_head_dim}, got {list(rope.table.shape)}")
        dim, row = qk_nope_head_dim + qk_rope_head_dim, kv_lora_rank + qk_rope_head_dim
        shared = {"out_bias": bias, "q_scaling": q_scaling, "rope": rope, "hook": hook, "parallel": parallel}
        factory = {"device": device, "dtype": dtype}
        super().__init__(hidden_size, num_heads, (dim, v_head_dim), **shared, factory=factory, options=options)  # type: ignore[arg-type]

        self.q_lora_rank, self.kv_lora_rank, self.norm_eps = q_lora_rank, kv_lora_rank, norm_eps
        self.qk_nope_head_dim, self.qk_rope_head_dim, self.v_head_dim = qk_nope_head_dim, qk_rope_head_dim, v_head_dim
        self._cache_shapes = [(1, row)]
        if q_lora_rank is None:
            query = Part.of("q_proj", num_heads * dim, hidden_size, features(self.heads, dim))
        else:
            query = Part.of("q_a_proj", q_lora_rank, hidden_size, bias=bias)
            self._add_norm_weight("q_a_layernorm", q_lora_rank)
            heads = Part.of("q_b_proj", num_heads * dim, q_lora_rank, features(self.heads, dim))
            self._add_projection("q_b_proj", [heads], bias=False)
        self._add_projection("qkv_proj", [query, Part.of("kv_a_proj_with_mqa", row, hidden_size, bias=bias)], bias)
        self._add_norm_weight("kv_a_layernorm", kv_lora_rank)
        weight = self._like.new_empty(len(self._attended), qk_nope_head_dim + v_head_dim, kv_lora_rank)
        self.kv_b_weight = nn.Parameter(weight.normal_(std=kv_lora_rank**-0.5), requires_grad=False)
        if output_gate:
            self._add_gate(v_head_dim)

    def _plan(self, checkpoint: Checkpoint) -> None:
        super()._plan(checkpoint)
        for name in ("kv_a_layernorm",) if self.q_lora_rank is None else ("kv_a_layernorm", "q_a_layernorm"):
            checkpoint.plan(self.get_buffer(name), checkpoint.read(f"{name}.weight", self.get_buffer(name).shape))
        _, dim, rank = self.kv_b_weight.shape
        weight = checkpoint.read("kv_b_proj.weight", [self.num_heads * dim, rank], features(self._attended, dim))
        checkpoint.plan(self.kv_b_weight, weight.unflatten(0, (-1, dim)))

    def _project_inputs(self, hidden: Tensor, adapters: Tensor | None) -> tuple[Sequence[Tensor], Tensor | None]:
        widths = [len(part.rows) for part in self._parts["qkv_proj"]]
        q, row = self._project("qkv_proj", hidden, adapters).split(widths, 1)
        further: Sequence[Tensor] = ()
        if self.q_lora_rank is not None:
            _normalize(q, self.norm_eps, self.q_a_layernorm)
            further = self._further_inputs(hidden, q, adapters)
            q = self._project("q_b_proj", q, adapters)
        q = q.unflatten(1, (len(self.heads), self.qk_nope_head_dim + self.qk_rope_head_dim))
        return (q, row[:, None], *further), self._separate_gate(hidden, adapters)

    def _further_inputs(self, hidden: Tensor, compressed: Tensor, adapters: Tensor | None) -> Sequence[Tensor]:
        """What a subclass makes of the layer's input and its compressed query. It follows the rows into `_attend`."""
        return ()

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
        if cache is not None and (cache.v is not None or cache.v_scale is not None):
            raise ValueError("cache: expected neither v nor v_scale, since the values are part of the latent rows")
        steps = {"k_norm": self.kv_a_layernorm, "norm_eps": self.norm_eps, **rope, "rotate_last": self.rope is not None}
        q, (rows, *_) = self._store(qkv[0], qkv[1:], step, cache, **steps)
        call = AttentionCall(hidden, q, rows, rows, step, options, self.parallel)
        if self.hook is None and cache is None:
            return self._expanded(call), None
        whole = self.hook is not None or "return_lse" in options or positional(options)
        if whole or self._always_absorbs or step.is_draft or step.max_seqlen_q == 1:
            return self._absorbed(call, cache), None

        new_rows = self._store(None, qkv[1:], step, None, **steps)[1][0]
        new = self._expanded(replace(call, k=new_rows, options=options | {"return_lse": True}))
        # A negative length stays negative, for the op to report.
        cached = (step.seq_lens - step.cu_seqlens_q.diff()).clamp_min(0).minimum(step.seq_lens)
        earlier = replace(step, seq_lens=cached)
        visible = options | {"causal": False, "sinks": None, "return_lse": True}
        return _merge(*new, *self._absorbed(replace(call, step=earlier, options=visible), cache))[0], None

    def _expanded(self, call: AttentionCall) -> Any:
        latent, rotary = call.k[:, 0].split([self.kv_lora_rank, self.qk_rope_head_dim], 1)
        weight = self.kv_b_weight
        heads = nn.functional.linear(latent.to(weight.dtype), weight.flatten(0, 1)).unflatten(1, weight.shape[:2])
        k, v = heads.to(latent.dtype).split([self.qk_nope_head_dim, self.v_head_dim], 2)
        return replace(call, k=torch.cat([k, rotary[:, None].expand(-1, k.shape[1], -1)], 2), v=v).run()

    def _absorbed(self, call: AttentionCall, cache: KVCache | None) -> Any:
        to_keys, to_values = self.kv_b_weight.split([self.qk_nope_head_dim, self.v_head_dim], 1)
        plain, rotary = call.q.split([self.qk_nope_head_dim, self.qk_rope_head_dim], 2)
        q, width, options = torch.cat([_by_head(plain, to_keys), rotary], 2), self.kv_lora_rank, call.options
        if cache is not None:
            options = options | cache._format() | {"v_scale": cache.k_scale}
            if cache.k.dtype == NVFP4 and cache.k_block_scales is not None:
                options["v_block_scales"], width = cache.k_block_scales[..., : width // NVFP4_BLOCK], width // 2
        result = self._run(replace(call, q=q, v=call.k[..., :width], options=options))
        if isinstance(result, Tensor):
            return _by_head(result, to_values.mT)
        return _by_head(result[0], to_values.mT), result[1]
