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


def rope_table(model: Any, length: int) -> Tensor:
    """`[length, D]` in float32: each position's cosines, then its sines."""
    positions = torch.arange(length, device=model.device)[None]
    return torch.cat(
        [table[0].chunk(2, dim=-1)[0] for table in model.model.rotary_emb(positions.float(), positions)], 1
    )


def forward(model: Any, tokens: Tensor, positions: Tensor | None, attend: Attend) -> Tensor:
    """The final hidden states `[T, hidden]` of `tokens [T]`, which may belong to several requests.

    Without `positions`, RoPE too is left to `attend`.
    """
    body = model.model
    x = body.embed_tokens(tokens)
    angles = [] if positions is None else [table[0, :, None] for table in body.rotary_emb(x, positions[None])]
    for index, layer in enumerate(body.layers):
        attention, normed = layer.self_attn, layer.input_layernorm(x)
        q, k, v = (
            project(normed).unflatten(-1, (-1, attention.head_dim))
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        if angles:
            q, k = _rotate(q, *angles), _rotate(k, *angles)
        x = x + attention.o_proj(attend(index, q, k, v).flatten(1))
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    return body.norm(x)
