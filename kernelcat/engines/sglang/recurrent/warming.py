"""Compiling and checking at start-up all that the recurrent layers will launch. Every request here is padding."""

from __future__ import annotations

import torch

from kernelcat import warming_up
from kernelcat.engines.sglang.recurrent.backend import RecurrentBackend
from kernelcat.engines.sglang.recurrent.steps import padding_step

# A decode and a prompt. A launcher compiles for other lengths by itself.
_NEW_TOKENS = (1, 160)


@torch.no_grad()
def warm_up_recurrent_layers(backend: RecurrentBackend, dtype: torch.dtype) -> None:
    device, attention = backend.device, backend.attention
    steps = [padding_step(1, count, device, backend.saves) for count in _NEW_TOKENS]
    verifications = []
    if backend.verifies:
        count = attention.draft_tokens
        tree = torch.zeros(count, -(-count // 32), dtype=torch.int32, device=device)
        for saves in {False, backend.saves}:  # only a commit saves
            step = padding_step(1, count, device, saves, drafts=True)
            verifications.append(step._replace(tree_mask=tree if attention.verifies_trees else None))
    # Each layer has its own part of the pools, whose alignment may need other kernels.
    with warming_up():
        for layer in backend.layers.values():
            for step in steps:
                inputs = [torch.zeros(step.max_seqlen_q, n, dtype=dtype, device=device) for n in layer.widths]
                layer.advance(inputs, step)
            for step in verifications:
                layer.advance_drafts(step)
