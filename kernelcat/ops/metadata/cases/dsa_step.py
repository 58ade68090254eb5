"""Inputs for the metadata of DSA steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed
from kernelcat.ops.metadata.cases.batches import (
    cycled,
    output,
    pool,
)
from kernelcat.registry.op import Arguments

_LENGTHS = (200, 64, 0, 31)


def _step(
    make: Inputs,
    lengths: Sequence[int],
    queries: int,
    added: int = 0,
    width: int = 210,
    topk: int = 62,
    page_size: int = 64,
    slots: bool = True,
) -> dict[str, Any]:
    """What the three calls share. The width of their tables is under "max_seqlen_k"."""
    req_to_token, rows = pool(make, [length + added for length in lengths], width + 2)
    page_table = output(make, queries + 1, width + 1) if slots else None
    return {
        "seq_lens": make.ints([*lengths, 7]),
        "req_pool_indices": make.ints([*rows, 0]),
        "req_to_token": req_to_token,
        "cache_seqlens": output(make, len(lengths) + 1),
        "cu_seqlens_k": output(make, len(lengths) + 2),
        "page_table_1": page_table,
        "seqlens_expanded": output(make, queries + 1),
        "dsa_cache_seqlens": output(make, queries + 1),
        "dsa_cu_seqlens_k": output(make, queries + 2),
        "real_page_table": output(make, queries + 1, width // page_size + 2) if page_size > 1 else page_table,
        "bs": len(lengths),
        "max_seqlen_k": width,
        "dsa_index_topk": topk,
        "real_page_size": page_size,
    }


def build_decode(
    make: Inputs, lengths: Sequence[int] = _LENGTHS, batch: int | None = None, **step: Any
) -> dict[str, Any]:
    lengths = cycled(lengths, batch)
    call = _step(make, lengths, len(lengths), **step)
    del call["seqlens_expanded"]
    call["max_len"] = call.pop("max_seqlen_k")
    return call


def build_verify(
    make: Inputs,
    lengths: Sequence[int] = _LENGTHS,
    batch: int | None = None,
    drafts: int = 3,
    context_lens: bool = False,
    **step: Any,
) -> dict[str, Any]:
    lengths = cycled(lengths, batch)
    return _step(make, lengths, len(lengths) * drafts, drafts, **step) | {
        "next_n": drafts,
        "paged_mqa_ctx_lens_2d": output(make, len(lengths), drafts) if context_lens else None,
    }


def build_extend(
    make: Inputs,
    lengths: Sequence[int] = _LENGTHS,
    batch: int | None = None,
    new: Sequence[int] = (2, 3, 2, 0),
    hint: int | None = None,
    **step: Any,
) -> dict[str, Any]:
    lengths = cycled(lengths, batch)
    new = cycled(new, len(lengths))
    return _step(make, lengths, sum(new), **step) | {
        "extend_seq_lens": make.ints([*new, 5], torch.int32),
        "total_len": sum(new),
        "max_extend_len": hint or max(new, default=0),
        "max_total_len": sum(new),
        "static_extend_len": len(set(new)) == 1,
    }


def _cost(a: Arguments, width: int, queries: torch.Tensor | int, added: int = 0) -> Cost:
    """A request's slots are read once, and written for each of its `queries`."""
    slots = (a.seq_lens[: a.bs] + added).clamp_max(width)
    pages = -(-slots // a.real_page_size) * (a.real_page_size > 1)
    read, written = (pages, pages) if a.page_table_1 is None else (slots, slots + pages)
    return Cost(4 * int((read + 4 + queries * (written + 2)).sum()))


_TESTS: dict[str, dict[str, Any]] = {
    "both_tables": {},
    "pages_only": {"slots": False},
    "single_slot_pages": {"page_size": 1},
    "longer_than_the_tables": {"width": 70},
    "long_rows": {"lengths": (9000,), "width": 9100},
    "no_requests": {"batch": 0},
}
_MODEL = {"lengths": (8192,), "width": 163840, "topk": 2048}
_MALFORMED = (
    Malformed("seq_lens", lambda a: a.seq_lens[:2]),
    Malformed("seq_lens", lambda a: a.seq_lens - 1, by_value=True),
    Malformed("req_pool_indices", lambda a: a.req_pool_indices + 6, by_value=True),
    Malformed("cu_seqlens_k", lambda a: a.cu_seqlens_k[: a.bs]),
    Malformed("dsa_cu_seqlens_k", lambda a: a.dsa_cu_seqlens_k[:-2]),
    Malformed("page_table_1", lambda a: a.page_table_1[:, :100]),
    Malformed("page_table_1", lambda a: None, case="single_slot_pages"),
    Malformed("real_page_table", lambda a: None),
    Malformed("real_page_table", lambda a: a.real_page_table[:, :3]),
)

FUSED_DSA_DECODE_METADATA = Cases(
    build_decode,
    tests=_TESTS | {"many_requests": {"lengths": (2, 0, 1), "batch": 257, "width": 4, "slots": False}},
    benchmarks={
        "deepseek_v32": {"batch": 64, **_MODEL},
        "deepseek_v32_pages_only": {"batch": 64, "slots": False, **_MODEL},
    },
    cost=lambda a: _cost(a, a.max_len, 1),
    malformed=(*_MALFORMED, Malformed("max_len", lambda a: a.req_to_token.shape[1] + 1)),
)

FUSED_DSA_TARGET_VERIFY_METADATA = Cases(
    build_verify,
    tests={"context_lens": {"context_lens": True}, **_TESTS},
    # The requests are 8192 long with their drafts.
    benchmarks={"deepseek_v32": _MODEL | {"batch": 32, "drafts": 4, "lengths": (8188,)}},
    cost=lambda a: _cost(a, a.max_seqlen_k, a.next_n, a.next_n),
    malformed=(
        *_MALFORMED,
        Malformed("next_n", lambda a: 0),
        Malformed("paged_mqa_ctx_lens_2d", lambda a: a.paged_mqa_ctx_lens_2d.T),
    ),
)

FUSED_DSA_DRAFT_EXTEND_METADATA = Cases(
    build_extend,
    tests=_TESTS
    | {
        "static": {"new": (4,)},
        "hint_too_small": {"hint": 1},
        "no_queries": {"new": (0,)},
        "many_requests": {"batch": 600, "new": (1,) + (0,) * 28 + (2,), "width": 65},
    },
    benchmarks={"deepseek_v32": {"batch": 32, "new": (4,), **_MODEL}},
    cost=lambda a: _cost(a, a.max_seqlen_k, a.extend_seq_lens[: a.bs]),
    malformed=(
        *_MALFORMED,
        Malformed("seqlens_expanded", lambda a: a.seqlens_expanded[:2]),
        Malformed("total_len", lambda a: a.total_len - 1, blames="extend_seq_lens", by_value=True),
    ),
)
