"""What a layer reads from a step, and the step of a call without a cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcat.guards.indices import report_outside
from kernelcat.layers.attention.parts import check_part
from kernelcat.layers.paged_step import PagedStep

# Neither a LoRA slot nor, added to a position, a row of a RoPE table. So a token that gets it comes out as NaN.
_INVALID = -(2**31)


def cacheless_step(tokens: int, cu_seqlens: Tensor | None, max_seqlen: int | None, device: torch.device) -> PagedStep:
    """Requests that have only their new tokens: one, or those that `cu_seqlens` packs."""
    if (cu_seqlens is None) != (max_seqlen is None):
        raise ValueError("cu_seqlens and max_seqlen: expected both or neither")
    check_part("cu_seqlens", cu_seqlens, Tensor)
    token = torch.arange(tokens, dtype=torch.int32, device=device)
    if cu_seqlens is None or max_seqlen is None:
        cu_seqlens, max_seqlen = torch.arange(2, dtype=torch.int32, device=device) * tokens, tokens
    integral = cu_seqlens.dtype in (torch.int32, torch.int64)
    if not integral or cu_seqlens.dim() != 1 or not cu_seqlens.shape[0] or cu_seqlens.device != device:
        got = f"{cu_seqlens.dtype} {list(cu_seqlens.shape)} on {cu_seqlens.device}"
        raise ValueError(f"cu_seqlens: expected int32 or int64 [requests + 1] on {device}, got {got}")
    live = token < cu_seqlens[-1]
    # Whatever the offsets hold, this search stays among the requests. The attention op reports bad ones.
    requests = torch.searchsorted(cu_seqlens[1:-1].contiguous(), token, right=True) * live
    return PagedStep(
        block_tables=token.new_empty(cu_seqlens.shape[0] - 1, 0),
        cu_seqlens_q=cu_seqlens,
        seq_lens=cu_seqlens.diff(),
        max_seqlen_q=max_seqlen,
        positions=(token - cu_seqlens[requests]) * live,
        slots=torch.where(live, token, -1),
        requests=requests,
        page_size=1,
        state_slots=torch.arange(cu_seqlens.shape[0] - 1, dtype=torch.int32, device=device),
    )


def requests_of(step: PagedStep) -> tuple[Tensor, Tensor]:
    """Each token's request, and which tokens name one that the step lacks. Those, and the padding, get request 0."""
    padding = step.slots < 0
    bad = report_outside("PagedStep", "requests", step.requests, step.seq_lens.shape[0], used=~padding)
    return step.requests.masked_fill(bad | padding, 0), bad


def per_token(name: str, given: Tensor | Sequence[int], step: PagedStep, padding: int) -> Tensor:
    """Give each token its request's entry."""
    values = torch.as_tensor(given, device=step.slots.device)
    if values.shape != step.seq_lens.shape or values.dtype not in (torch.int32, torch.int64):
        expected = f"an integer for each of the step's {step.seq_lens.shape[0]} requests, padding included"
        raise ValueError(f"{name}: expected {expected}, got {values.dtype} {list(values.shape)}")
    requests, bad = requests_of(step)
    return torch.where(step.slots >= 0, values[requests], padding).masked_fill(bad, _INVALID)


def with_step_options(options: dict[str, Any], step: PagedStep) -> dict[str, Any]:
    """`options`, and the keywords of `paged_attention` that describe a draft tree or a cyclic cache."""
    tree = {"position_offsets": step.position_offsets, "tree_mask": step.tree_mask}
    options = {**options, **{name: value for name, value in tree.items() if value is not None}}
    if step.cache_capacity:
        if (kept := options.get("sink_tokens", 0)) != step.sink_tokens:
            raise ValueError(f"sink_tokens: expected the {step.sink_tokens} that the step's cache keeps, got {kept}")
        options["cache_capacity"] = step.cache_capacity
    return options


def check_capacity(options: dict[str, Any], step: PagedStep) -> None:
    """The attention op checks this too, but by then the step's keys have overwritten some that are still in sight."""
    reaches = [reach for reach in (options.get("window_left", -1), options.get("chunk_size", 0) - 1) if reach >= 0]
    if not reaches:
        raise ValueError("window_left or chunk_size: expected one of them, since the step's cache is cyclic")
    if step.cache_capacity < (needed := step.sink_tokens + min(reaches) + step.max_seqlen_q):
        parts = "the sink tokens, the keys in a query's reach and the step's max_seqlen_q new ones"
        raise ValueError(f"cache_capacity: expected at least {needed}, for {parts}, got {step.cache_capacity}")
