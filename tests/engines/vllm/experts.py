"""Experts in PyTorch, in place of vLLM's, whose native kernels are absent."""

import torch
from torch import nn


class Experts(nn.Module):
    """`gpt_oss.MLPBlock`, with the names of its parameters, on one rank."""

    def __init__(self, vllm_config, layer_idx, prefix=""):
        super().__init__()
        config = vllm_config.model_config.hf_config
        count, hidden, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
        assert config.num_experts_per_tok == count, "every token must take every expert"
        shapes = {"w13_weight": (2 * inner, hidden), "w13_bias": (2 * inner,), "w2_weight": (hidden, inner)}
        shapes["w2_bias"] = (hidden,)
        weights = {name: nn.Parameter(torch.empty(count, *shape), False) for name, shape in shapes.items()}
        self.router = nn.Linear(hidden, count).requires_grad_(False)
        self.experts = nn.ModuleDict({"routed_experts": nn.ParameterDict(weights)})
        self.limit = config.swiglu_limit

    def forward(self, x):
        w = self.experts.routed_experts
        both = x @ w.w13_weight.mT + w.w13_bias[:, None]
        gate, up = both[..., ::2].clamp(max=self.limit), both[..., 1::2].clamp(-self.limit, self.limit)
        outputs = ((up + 1) * gate * torch.sigmoid(1.702 * gate)) @ w.w2_weight.mT + w.w2_bias[:, None]
        return (outputs * self.router(x).softmax(-1).T[..., None]).sum(0)


def install():
    from vllm.model_executor.models import gpt_oss

    gpt_oss.TransformerBlock.mlp_cls = Experts


def replace_fused():
    """Keep vLLM's module of experts and its weights. Every token takes every expert, so nothing is sorted."""
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter

    def route(router, hidden_states, router_logits, **_):
        assert router.top_k == router_logits.shape[1], "every token must take every expert"
        return router_logits.float().softmax(-1), None

    def mix(layer, x, topk_weights, **_):
        gate, up = (x @ layer.w13_weight.mT).chunk(2, -1)
        outputs = (nn.functional.silu(gate) * up) @ layer.w2_weight.mT
        return (outputs * topk_weights.T[..., None]).sum(0).to(x.dtype)

    FusedTopKRouter.select_experts, RoutedExperts.forward_modular = route, mix


def do_without():
    """vLLM's Qwen3-Next objects to a checkpoint whose layers are all dense."""
    from vllm.model_executor.models import qwen3_next

    qwen3_next.QwenNextMixtureOfExperts.set_moe_parameters = lambda self: None
