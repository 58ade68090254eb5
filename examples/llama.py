"""A transformers Llama model's forward pass over packed tokens, with attention left to the caller."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""`attend(layer, q [T, Hq, D], k [T, Hkv, D], v [T, Hkv, D])` returns `[T, Hq, D]`."""


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def forward(model: Any, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """The final hidden states `[T, hidden]` of `tokens [T]`, which may belong to several requests."""
    body = model.model
    x = body.embed_tokens(tokens)
    cos, sin = (table[0, :, None] for table in body.rotary_emb(x, positions[None]))
    for index, layer in enumerate(body.layers):
        attention, normed = layer.self_attn, layer.input_layernorm(x)
        q, k, v = (
            project(normed).unflatten(-1, (-1, attention.head_dim))
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        x = x + attention.o_proj(attend(index, _rotate(q, cos, sin), _rotate(k, cos, sin), v).flatten(1))
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    return body.norm(x)
