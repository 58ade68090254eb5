"""A Mamba-2 layer, with our convolution and scan between vLLM's projections and its gated norm."""

from __future__ import annotations

from torch import Tensor
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

from kernelcat.engines.vllm import kernels
from kernelcat.engines.vllm.convolution import convolve
from kernelcat.engines.vllm.states import KernelcatStateBackend


class KernelcatMamba2(MambaMixer2):
    def get_attn_backend(self) -> type[KernelcatStateBackend]:
        return KernelcatStateBackend

    @kernels.warmed_up_at_start
    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None:
        """vLLM calls this from a custom op, at which it cuts its piecewise graphs. A row may begin with the gate."""
        heads, width = self.tped_dt_size, self.tped_intermediate_size
        convolved, batch = convolve(self, projected_states[:, -self.tped_conv_size - heads : -heads])
        x, out = (rows.unflatten(1, (heads, -1)) for rows in (convolved[:, :width], output))
        B, C = convolved[:, width:].unflatten(1, (-1, self.ssm_state_size)).chunk(2, 1)
        # vLLM keeps only -exp(A_log). A stored logarithm would go stale when weights are updated in place.
        dt, A_log = projected_states[:, -heads:], self.A.abs().log()
        kernels.mamba2(x, dt, A_log, B, C, **batch, D=self.D, dt_bias=self.dt_bias, dt_softplus=True, out=out)
