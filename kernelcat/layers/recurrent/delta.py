"""The mixers that follow the delta rule: Gated DeltaNet and Kimi Delta Attention."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.layers.attention.weights import Checkpoint, Part, features
from kernelcat.layers.mixer import check_sizes
from kernelcat.layers.parallel.scheme import Scheme
from kernelcat.layers.recurrent.base import RecurrentMixer, StateCache, sections
from kernelcat.layers.recurrent.convolution import Convolution, PreciseConvolution

_gated_delta_rule = get_kernel("attention.gated_delta_rule")
_gated_rms_norm = get_kernel("attention.gated_rms_norm")


class _DeltaMixer(RecurrentMixer):
    """What lies between the projections: the convolution of q, k and v, the recurrence and the gated norm."""

    conv1d: Convolution
    A_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    eps: float
    gate_activation: str

    def _add_recurrence(self, conv1d: Convolution, key_dim: int, value_dim: int, gates_per_head: int) -> None:
        heads = len(self.heads)
        self.conv1d, self.key_dim, self.value_dim = conv1d, key_dim, value_dim
        self._conv_shape, self._state_shape = conv1d.state_shape, (heads, value_dim, key_dim)
        for name, size in (("A_log", heads), ("dt_bias", heads * gates_per_head), ("norm_weight", value_dim)):
            self._add_norm_weight(name, size)

    def _recur(self, projected: Sequence[Tensor], cache: StateCache, batch: dict[str, Any], **options: Any) -> Tensor:
        """`projected` holds q, k and v side by side, `a` and `b` as the op takes them, and the output's gate."""
        qkv, a, b, gate = projected
        values = len(self.heads) * self.value_dim
        keys = (qkv.shape[1] - values) // 2
        q, k, v = self.conv1d(qkv, cache.conv, batch).split([keys, keys, values], 1)
        q, k = (x.unflatten(1, (-1, self.key_dim)) for x in (q, k))
        v, gate = (x.unflatten(1, (-1, self.value_dim)) for x in (v, gate))
        out = _gated_delta_rule(
            q, k, v, a, b, self.A_log, self.dt_bias.view(a.shape[1:]), cache.state, **batch | options
        )
        return _gated_rms_norm(out, gate, self.norm_weight, self.eps, activation=self.gate_activation)


class GatedDeltaNet(_DeltaMixer):
    """Gated DeltaNet as in Qwen3-Next and its successors.

    The rows of `qkvz_proj` are q, k, v and the output's gate, and those of `ba_proj` are b and a, whatever their order
    in the checkpoint. That may be Qwen3.5's four matrices, or Qwen3-Next's two, which go key head by key head.

    Args:
        num_heads, head_dim: those of the values.
        num_key_heads, key_dim: those of the queries and keys, by default the same.
        conv_width: the tokens that the convolution sees.
        eps, gate_activation: those of the gated norm, whose activation is "silu" or "sigmoid".
        max_beta: beta is this times a sigmoid. It is at most 2.
    """

    module_name = "linear_attn"

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int,
        *,
        num_key_heads: int | None = None,
        key_dim: int | None = None,
        conv_width: int = 4,
        eps: float = 1e-6,
        gate_activation: str = "silu",
        max_beta: float = 1.0,
        state_dtype: torch.dtype | None = None,
        parallel: Scheme | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        common: dict[str, Any] = {"state_dtype": state_dtype, "parallel": parallel, "device": device, "dtype": dtype}
        super().__init__(hidden_size, num_heads, head_dim, **common)
        check_sizes(num_key_heads=num_key_heads, key_dim=key_dim, conv_width=conv_width)
        self.num_key_heads, key_dim = num_key_heads or num_heads, key_dim or head_dim
        if num_heads % self.num_key_heads:
            raise ValueError(f"num_key_heads: expected a divisor of the {num_heads} heads, got {num_key_heads}")
        if gate_activation not in ("silu", "sigmoid"):
            raise ValueError(f"gate_activation: expected 'silu' or 'sigmoid', got {gate_activation!r}")
        self.eps, self.gate_activation, self.max_beta = eps, gate_activation, max_beta
        self.key_heads = self.parallel._projected.of(self.num_key_heads, "num_key_heads", may_repeat=True)

        sizes = [self.num_key_heads * key_dim] * 2 + [num_heads * head_dim]
        shares = [features(self.key_heads, key_dim)] * 2 + [features(self.heads, head_dim)]
        gate = Part.of("in_proj_z", sizes[2], hidden_size, shares[2])
        self._add_projection("qkvz_proj", [*sections("in_proj_qkv", hidden_size, sizes, shares), gate], False)
        by_head = [Part.of(f"in_proj_{name}", num_heads, hidden_size, self.heads) for name in "ba"]
        self._add_projection("ba_proj", by_head, False)
        self._add_recurrence(
            Convolution(sections("conv1d", conv_width, sizes, shares), self._like), key_dim, head_dim, 1
        )

    def _parts_in(self, checkpoint: Checkpoint, name: str) -> Sequence[Part]:
        fused = f"in_proj_{name.removesuffix('_proj')}"
        if not any(stored.startswith(f"{fused}.") for stored in checkpoint.names):
            return self._parts[name]
        # Each key head has a block of rows. Its sections are (this rank's heads, heads in a block, rows of a head).
        group = self.num_heads // self.num_key_heads
        if name == "ba_proj":
            layout = [(self.heads, group, 1)] * 2
        else:
            layout = [(self.key_heads, 1, self.key_dim)] * 2 + [(self.heads, group, self.value_dim)] * 2
        block, start, parts = sum(count * dim for _, count, dim in layout), 0, []
        for heads, count, dim in layout:
            for head in heads:
                first = head // count * block + start + head % count * dim
                parts.append(Part.of(fused, self.num_key_heads * block, self.hidden_size, range(first, first + dim)))
            start += count * dim
        return parts

    def _plan(self, checkpoint: Checkpoint) -> None:
        super()._plan(checkpoint)
        self.conv1d.plan(checkpoint)
        for name in ("A_log", "dt_bias"):
            checkpoint.plan(self.get_buffer(name), checkpoint.read(name, (self.num_heads,), self.heads))
        checkpoint.plan(self.norm_weight, checkpoint.read("norm.weight", (self.value_dim,)))

    def _mix(self, hidden: Tensor, cache: StateCache, batch: dict[str, Any], adapters: Tensor | None) -> Tensor:
        widths = self._conv_shape[0], len(self.heads) * self.value_dim
        qkv, gate = self._project("qkvz_proj", hidden, adapters).split(widths, 1)
        b, a = self._project("ba_proj", hidden, adapters).chunk(2, 1)
        return self._recur((qkv, a, b, gate), cache, batch, max_beta=self.max_beta)


class KimiDeltaAttention(_DeltaMixer):
    """Kimi Delta Attention (KDA) as in Kimi Linear, Kimi K3 and GLM5-next, with a decay for each key channel.

    The rows of `in_proj` are `q_proj`, `k_proj`, `v_proj`, `f_a_proj`, and `g_a_proj` or `g_proj`. It loads the names
    of transformers' module, and those of the published checkpoints.

    Args:
        conv_width: the tokens that the convolution sees.
        eps: that of the gated norm.
        gate_lower_bound: the least logarithm of a decay, as in `attention.gated_delta_rule`.
        full_rank_gate: whether the output's gate comes from one matrix, `g_proj`, instead of two thin ones.
    """

    gate_activation = "sigmoid"

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int,
        *,
        conv_width: int = 4,
        eps: float = 1e-5,
        gate_lower_bound: float | None = None,
        full_rank_gate: bool = False,
        state_dtype: torch.dtype | None = None,
        parallel: Scheme | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        common: dict[str, Any] = {"state_dtype": state_dtype, "parallel": parallel, "device": device, "dtype": dtype}
        super().__init__(hidden_size, num_heads, head_dim, out_name="o_proj", **common)
        check_sizes(conv_width=conv_width)
        self.eps, self.gate_lower_bound, self.full_rank_gate = eps, gate_lower_bound, full_rank_gate
        size, share = num_heads * head_dim, features(self.heads, head_dim)

        q, k, v, gate = (Part.of(f"{name}_proj", size, hidden_size, share) for name in "qkvg")
        forget, thin_gate = (Part.of(f"{name}_a_proj", head_dim, hidden_size) for name in "fg")
        self._add_projection("in_proj", [q, k, v, forget, gate if full_rank_gate else thin_gate], False)
        self._add_projection("b_proj", [Part.of("b_proj", num_heads, hidden_size, self.heads)], False)
        for name in ("f_b_proj",) if full_rank_gate else ("f_b_proj", "g_b_proj"):
            self._add_projection(name, [Part.of(name, size, head_dim, share)], False)
        # GLM5-next keeps its convolution in fp32.
        conv1d = PreciseConvolution(sections("conv1d", conv_width, [size] * 3, [share] * 3), self._like)
        self._separate_convolutions = [Part.of(f"{name}_conv1d", size, conv_width, share) for name in "qkv"]
        self._add_recurrence(conv1d, head_dim, head_dim, head_dim)

    def _parts_in(self, checkpoint: Checkpoint, name: str) -> Sequence[Part]:
        return [replace(part, name=_stored_name(checkpoint, part.name)) for part in self._parts[name]]

    def _plan(self, checkpoint: Checkpoint) -> None:
        super()._plan(checkpoint)
        self.conv1d.plan(checkpoint, self._separate_convolutions if "q_conv1d.weight" in checkpoint.names else None)
        name, heads, dim = _stored_name(checkpoint, "A_log"), self.num_heads, self.key_dim
        # Kimi Linear gives it four axes, and Kimi K3 pads it to the head dim.
        known = [(heads,), (1, 1, heads, 1), (max(heads, dim),)]
        shape = next(
            (tuple(stored.shape) for stored in checkpoint.take(name).values() if stored.shape in known), known[0]
        )
        checkpoint.plan(self.A_log, checkpoint.read(name, shape).flatten()[self.heads.start : self.heads.stop])
        bias = checkpoint.read(_stored_name(checkpoint, "dt_bias"), (heads * dim,), features(self.heads, dim))
        checkpoint.plan(self.dt_bias, bias)
        checkpoint.plan(self.norm_weight, checkpoint.read("o_norm.weight", (dim,)))

    def _mix(self, hidden: Tensor, cache: StateCache, batch: dict[str, Any], adapters: Tensor | None) -> Tensor:
        channels, dim = self._conv_shape[0], self.key_dim
        qkv, forget, gate = self._project("in_proj", hidden, adapters).tensor_split([channels, channels + dim], 1)
        a = self._project("f_b_proj", forget, adapters).unflatten(1, (-1, dim))
        if not self.full_rank_gate:
            gate = self._project("g_b_proj", gate, adapters)
        b = self._project("b_proj", hidden, adapters)
        return self._recur((qkv, a, b, gate), cache, batch, gate_lower_bound=self.gate_lower_bound)


def _stored_name(checkpoint: Checkpoint, name: str) -> str:
    """transformers keeps the weights of KDA's decay in a submodule, which the published checkpoints lack."""
    nested = f"forget_gate.{name}"
    return nested if any(stored.startswith(nested) for stored in checkpoint.names) else name
