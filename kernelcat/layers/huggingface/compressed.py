"""DeepSeek-V4's layers whose keys are a window of tokens, followed by the compressed entries of all earlier groups.

A patch hands over the tokens' mask as the keyword `window_mask`, and gives the layer a mask without columns instead.
What the layer makes of that one is the `bias` here. It is 0 for an entry that a query sees, and -inf for the others.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.compiler import live_settings
from kernelcat.layers.huggingface.masks import StepMask
from kernelcat.layers.huggingface.ranges import Keywords
from kernelcat.layers.huggingface.visibility import is_either


def seen_entries(window: StepMask | Tensor, bias: Tensor, keys: int) -> Tensor:
    """`[batch, 1, queries, entries]`. Where all are seen, transformers 5.17 gives the bias the tokens' columns too."""
    entries = keys - window.shape[-1]
    if entries < 0 or not is_either(bias.shape[3], entries, keys):
        raise ValueError(f"a mask of {window.shape[-1]} tokens and {bias.shape[3]} entries does not fit {keys} keys")
    return bias[..., bias.shape[3] - entries :] == 0


def listed_call(module: Any, window: StepMask | Tensor, seen: Tensor) -> Keywords | None:
    """The options of `sparse_attention`, or None if the layer needs its `joined_mask`.

    Only the model's own mask bounds the tokens that a query sees, and no sparse kernel is batch-invariant.
    """
    if not isinstance(window, StepMask) or window.window_keys is None or window.table is not None:
        return None
    if not seen.shape[3] or live_settings.batch_invariant:
        return None
    tokens, ranks = window.window_keys.flatten(0, 1), seen.flatten(0, 2).cumsum(1, dtype=torch.int32)
    indexer = getattr(module.compressor, "indexer", None)
    most = seen.shape[3] if indexer is None else indexer.index_topk
    # The n-th entry that a query sees is the first whose rank reaches n.
    wanted = torch.arange(1, most + 1, dtype=torch.int32, device=seen.device).repeat(ranks.shape[0], 1)
    entries = torch.searchsorted(ranks, wanted, out_int32=True) + window.shape[3]
    return {"indices": torch.cat([tokens, entries], 1), "counts": ranks[:, -1] + tokens.shape[1], "causal": False}


def joined_mask(window: StepMask | Tensor, seen: Tensor) -> StepMask | Tensor:
    """The mask of all the layer's keys."""
    if not seen.shape[3]:
        return window
    table = window.as_tensor() if isinstance(window, StepMask) else window
    if table.is_floating_point():
        seen = torch.where(seen, 0.0, -torch.inf).to(table.dtype)
    return torch.cat([table, seen], -1)
