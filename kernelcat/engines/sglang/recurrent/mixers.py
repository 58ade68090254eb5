"""The backends that SGLang's models call, for each kind of recurrent layer."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention.hybrid_linear_attn_backend import Mamba2AttnBackend
from sglang.srt.layers.attention.mamba.mamba import MambaMixer2
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.runtime_context import get_memory
from torch import Tensor

from kernelcat.engines.sglang.recurrent import layers
from kernelcat.engines.sglang.recurrent.backend import RecurrentBackend


class GatedDeltaBackend(RecurrentBackend):
    """The model keeps its projections and its norm."""

    is_kda = False

    def find_layers(self, model: torch.nn.Module) -> dict[int, layers.RecurrentLayer]:
        modules: list[Any] = [module for module in model.modules() if isinstance(module, RadixLinearAttention)]
        return {m.layer_id: layers.DeltaLayer(m, self.state_layer_cache(m.layer_id), self.is_kda) for m in modules}

    @property
    def prefill_graph_max_seqs(self) -> int:
        most = envs.SGLANG_KDA_PREFILL_GRAPH_MAX_SEQS if self.is_kda else envs.SGLANG_GDN_PREFILL_GRAPH_MAX_SEQS
        return min(most.get(), self.req_to_token_pool.size)

    def supports_prefill_graph_extend(self) -> bool:
        """Otherwise the layers run between the pieces of the graph, where they can wait for states from the host."""
        memory, wanted = get_memory(), envs.SGLANG_ENABLE_GDN_PREFILL_GRAPH_EXTEND
        if memory.enable_hierarchical_cache or memory.enable_unified_cache_external_linker:
            return False
        if self.is_kda:
            return not envs.SGLANG_DISABLE_KDA_PREFILL_GRAPH_EXTEND.get()
        return wanted.get() or not wanted.is_set()

    @torch.compiler.disable
    def forward_extend(
        self,
        *,
        layer: Any,
        mixed_qkv: Tensor | tuple[Tensor, Tensor],
        a: Tensor,
        b: Tensor,
        linear_attn_output: Tensor | None = None,
        **_: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        ours, gate = self.layer(layer.layer_id), None
        channels, decays, heads = ours.widths
        if isinstance(mixed_qkv, tuple):  # Qwen3.5 decodes hand over both whole projections, and want the gate back
            projected, b_and_a = mixed_qkv
            mixed_qkv, gate = projected[:, :channels], projected[:, channels:].unflatten(1, (heads, -1))
            b, a = b_and_a[:, :heads], b_and_a[:, heads : 2 * heads]
        inputs = mixed_qkv, a.reshape(-1, decays), b.reshape(-1, heads)
        out = ours.advance(inputs, self.step, None if linear_attn_output is None else linear_attn_output[0])[None]
        return out if gate is None else (out, gate)

    forward_decode = forward_extend


class KimiDeltaBackend(GatedDeltaBackend):
    is_kda = True


class Mamba2Backend(RecurrentBackend, Mamba2AttnBackend):
    """The model asserts the second base class, and leaves the whole mixer to the backend."""

    def find_layers(self, model: torch.nn.Module) -> dict[int, layers.RecurrentLayer]:
        blocks: list[Any] = [m for m in model.modules() if isinstance(getattr(m, "mixer", None), MambaMixer2)]
        return {b.layer_id: layers.Mamba2Layer(b.mixer, self.state_layer_cache(b.layer_id)) for b in blocks}

    @torch.compiler.disable
    def forward(
        self,
        *,
        mixer: Any,
        layer_id: int,
        hidden_states: Tensor,
        output: Tensor | None,
        forward_batch: Any,
        use_triton_causal_conv: bool = False,
    ) -> Tensor:
        ours, projected = self.layer(layer_id), mixer.in_proj(hidden_states)[0]
        gate, *inputs = projected.split((projected.shape[1] - sum(ours.widths), *ours.widths), 1)
        result = mixer.out_proj(mixer.norm(ours.advance(inputs, self.step).flatten(1), gate))[0]
        if output is not None:
            output[: len(result)] = result
        return result
