"""The Mamba-2 mixer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.layers.attention.weights import Checkpoint, features
from kernelcat.layers.mixer import check_sizes
from kernelcat.layers.parallel.scheme import Scheme
from kernelcat.layers.recurrent.base import RecurrentMixer, StateCache, sections
from kernelcat.layers.recurrent.convolution import Convolution

_mamba2 = get_kernel("attention.mamba2")
_gated_rms_norm = get_kernel("attention.gated_rms_norm")

_BY_HEAD = ("A_log", "D", "dt_bias")


class Mamba2(RecurrentMixer):
    """Mamba-2 as in Nemotron-H: a projection, a convolution, the recurrence, a gated norm and a projection back.

    Args:
        state_dim: the columns of each head's state, which are the features of B and C.
        num_groups: how many runs of heads have a B, a C and a norm of their own. Tensor parallelism divides these.
        conv_width: the tokens that the convolution sees.
        bias, conv_bias: whether the two projections have biases, and whether the convolution has one.
        eps: that of the norm.
        dt_limit: the least and the greatest step size.
    """

    module_name = "mixer"

    A_log: Tensor
    D: Tensor
    dt_bias: Tensor
    norm_weight: Tensor

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int,
        state_dim: int,
        *,
        num_groups: int = 1,
        conv_width: int = 4,
        bias: bool = False,
        conv_bias: bool = True,
        eps: float = 1e-5,
        dt_limit: Sequence[float] = (0.0, math.inf),
        state_dtype: torch.dtype | None = None,
        parallel: Scheme | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        common: dict[str, Any] = {"state_dtype": state_dtype, "parallel": parallel, "device": device, "dtype": dtype}
        super().__init__(hidden_size, num_heads, head_dim, out_bias=bias, **common)
        check_sizes(state_dim=state_dim, num_groups=num_groups, conv_width=conv_width)
        if num_heads % num_groups:
            raise ValueError(f"num_groups: expected a divisor of the {num_heads} heads, got {num_groups}")
        if len(dt_limit) != 2 or not dt_limit[0] <= dt_limit[1]:
            raise ValueError(f"dt_limit: expected the least and the greatest step size, got {dt_limit}")
        self.head_dim, self.state_dim, self.eps = head_dim, state_dim, eps
        self.dt_limit = float(dt_limit[0]), float(dt_limit[1])
        self.groups = self.parallel._projected.of(num_groups, "num_groups")

        # The projection gives the gate, x, B, C and dt. The middle three go through the convolution.
        sizes = [num_heads * head_dim] * 2 + [num_groups * state_dim] * 2 + [num_heads]
        shares = [features(self.heads, head_dim)] * 2 + [features(self.groups, state_dim)] * 2 + [self.heads]
        self._widths = [len(share) for share in shares]
        self._add_projection("in_proj", sections("in_proj", hidden_size, sizes, shares, bias), bias)
        self.conv1d = Convolution(sections("conv1d", conv_width, sizes[1:4], shares[1:4], conv_bias), self._like)
        for name in _BY_HEAD:
            self._add_norm_weight(name, len(self.heads))
        self._add_norm_weight("norm_weight", self._widths[0])
        self._conv_shape, self._state_shape = self.conv1d.state_shape, (len(self.heads), head_dim, state_dim)

    def _plan(self, checkpoint: Checkpoint) -> None:
        super()._plan(checkpoint)
        self.conv1d.plan(checkpoint)
        for name in _BY_HEAD:
            checkpoint.plan(self.get_buffer(name), checkpoint.read(name, (self.num_heads,), self.heads))
        share = features(self.heads, self.head_dim)
        checkpoint.plan(self.norm_weight, checkpoint.read("norm.weight", (self.num_heads * self.head_dim,), share))

    def _mix(self, hidden: Tensor, cache: StateCache, batch: dict[str, Any], adapters: Tensor | None) -> Tensor:
        heads, groups, widths = len(self.heads), len(self.groups), self._widths
        gate, mixed, dt = self._project("in_proj", hidden, adapters).split([widths[0], sum(widths[1:4]), heads], 1)
        x, b, c = self.conv1d(mixed, cache.conv, batch).split(widths[1:4], 1)
        y = _mamba2(
            x.unflatten(1, (heads, -1)),
            dt,
            self.A_log,
            b.unflatten(1, (groups, -1)),
            c.unflatten(1, (groups, -1)),
            cache.state,
            D=self.D,
            dt_bias=self.dt_bias,
            dt_softplus=True,
            dt_min=self.dt_limit[0],
            dt_max=self.dt_limit[1],
            **batch,
        )
        y, gate, weight = (part.unflatten(-1, (groups, -1)) for part in (y.flatten(1), gate, self.norm_weight))
        return _gated_rms_norm(y, gate, weight, self.eps, gate_first=True).flatten(1).unflatten(1, (heads, -1))
