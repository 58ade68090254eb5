"""One recurrent layer of a model, as a convolution and a recurrence on SGLang's pools.

Weights are read from the module in every call, since SGLang can update them while it serves.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcat import get_kernel
from kernelcat.engines.sglang import refuse
from kernelcat.engines.sglang.recurrent.steps import RecurrentStep

causal_conv1d = get_kernel("attention.causal_conv1d")
gated_delta_rule = get_kernel("attention.gated_delta_rule")
mamba2 = get_kernel("attention.mamba2")

OWN_KERNELS = "--linear-attn-decode-backend triton"


def _aligned_as_if_dense(x: Tensor) -> Tensor:
    """Triton compiles for each alignment of an address or a stride, and the warm-up covers those of dense inputs."""
    stride, width = x.stride(0), x.shape[1]
    alike = (stride % 16 == 0, stride == 1, x.stride(1)) == (width % 16 == 0, width == 1, 1)
    return x if alike and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


class RecurrentLayer(ABC):
    """A layer's inputs are matrices with a row for each token: that of the convolution, and then the gates'.

    Attributes:
        widths: those of the inputs.
        drafts: under speculation, the inputs of the latest verification, side by side.
    """

    widths: tuple[int, ...]
    drafts: Tensor

    def __init__(self, module: Any, conv_states: Tensor, states: Tensor) -> None:
        if module.activation not in ("silu", "swish"):
            refuse(f"a recurrent layer with the activation {module.activation}", OWN_KERNELS)
        self.module, self.conv_states, self.states = module, conv_states, states

    @abstractmethod
    def _run(self, inputs: Sequence[Tensor], batch: dict[str, Any], out: Tensor | None) -> Tensor: ...

    def advance(self, inputs: Sequence[Tensor], step: RecurrentStep, out: Tensor | None = None) -> Tensor:
        """Returns `[tokens, heads, head dim]`. `out` is only an offer."""
        if step.draft_slots is None:
            return self._run([_aligned_as_if_dense(x) for x in inputs], step._asdict(), out)
        tokens, spare = len(step.draft_slots), len(inputs[0]) - len(step.draft_slots)
        torch.cat([x[:tokens] for x in inputs], 1, out=self.drafts[:tokens])
        result = self.advance_drafts(step)
        return torch.nn.functional.pad(result, (0, 0, 0, 0, 0, spare)) if spare else result

    def advance_drafts(self, step: RecurrentStep) -> Tensor:
        tokens = len(step.state_slots) * step.max_seqlen_q
        return self._run(self.drafts[:tokens].split(self.widths, 1), step._asdict(), None)


class DeltaLayer(RecurrentLayer):
    """Gated DeltaNet or KDA. The module is a `RadixLinearAttention`, and the inputs are `mixed_qkv`, `a` and `b`."""

    def __init__(self, module: Any, cache: Any, is_kda: bool) -> None:
        super().__init__(module, cache.conv[0].mT if is_kda else cache.conv[0], cache.temporal)
        heads = module.num_v_heads
        self._decays = (heads, module.head_k_dim) if is_kda else (heads,)
        self.widths = module.q_dim + module.k_dim + module.v_dim, torch.Size(self._decays).numel(), heads

    def _run(self, inputs: Sequence[Tensor], batch: dict[str, Any], out: Tensor | None) -> Tensor:
        module, (x, a, b) = self.module, inputs
        x = causal_conv1d(x, module.conv_weights, self.conv_states, **batch, bias=module.bias, activation="silu")
        q, k, v = x.split((module.q_dim, module.k_dim, module.v_dim), 1)
        return gated_delta_rule(
            q.unflatten(1, (-1, module.head_q_dim)),
            k.unflatten(1, (-1, module.head_k_dim)),
            v.unflatten(1, (-1, module.head_v_dim)),
            a.unflatten(1, self._decays),
            b,
            module.A_log.view(-1),
            module.dt_bias.view(self._decays),
            self.states,
            **batch,
            gate_lower_bound=module.lower_bound,
            out=out,
        )


class Mamba2Layer(RecurrentLayer):
    """The module is a `MambaMixer2`, and the inputs are `x`, `B` and `C` as one matrix, and `dt`."""

    def __init__(self, module: Any, cache: Any) -> None:
        super().__init__(module, cache.conv[0], cache.temporal)
        self.widths = self.conv_states.shape[1], self.states.shape[1]

    def _run(self, inputs: Sequence[Tensor], batch: dict[str, Any], out: Tensor | None) -> Tensor:
        module, (x, dt), (_, heads, head_dim, state_dim) = self.module, inputs, self.states.shape
        weight, bias = module.conv1d.weight.squeeze(1), module.conv1d.bias
        x = causal_conv1d(x, weight, self.conv_states, **batch, bias=bias, activation="silu")
        B, C = x[:, heads * head_dim :].unflatten(1, (2, -1, state_dim)).unbind(1)
        x = x[:, : heads * head_dim].unflatten(1, (heads, head_dim))
        A_log = module.A.neg().log_()  # SGLang's loader keeps only -exp(A_log)
        return mamba2(x, dt, A_log, B, C, self.states, **batch, D=module.D, dt_bias=module.dt_bias, dt_softplus=True)
