"""Table rows that join two runs of slots. Several programs share each row."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelcat.alarms import Alarm
from kernelcat.kernels.triton.common.checks import fault_if, first_of, report
from kernelcat.kernels.triton.common.scans import cells, read, row_splits, write
from kernelcat.kernels.triton.common.tensors import Table, Vector, table, vector
from kernelcat.kernels.triton.metadata.pages import copy_pages, tile_for
from kernelcat.kernels.triton.metadata.requests import beyond, check_request, checked_length
from kernelcat.kernels.triton.runtime.launch import cdiv, launch

_TILE = tile_for(1)
_DRAFTS = Alarm("attention.prepare_swa_spec_page_table_triton", "seq_len_a", "seq_len_b", room="seq_len_a + seq_len_b")
_PROMPTS = Alarm(
    "attention.build_pa_page_table", pool_rows="req_pool_indices (where seq_lens is not 0)", lengths="seq_lens"
)


@triton.jit(do_not_specialize=["drafts", "width", "context_width", "ancestor_width"])
def _context_and_draft(
    out: Table,
    contexts: Table,
    ancestors: Table,
    context_lens: Vector,
    ancestor_lens: Vector,
    drafts: tl.tensor,
    width: tl.tensor,
    context_width: tl.tensor,
    ancestor_width: tl.tensor,
    alarm: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    request = row // drafts
    context, draft = read(context_lens, request), read(ancestor_lens, row)
    fault = tl.maximum(
        fault_if(beyond(context, context_width), "seq_len_a"), fault_if(beyond(draft, ancestor_width), "seq_len_b")
    )
    fault = first_of(fault, fault_if(context + draft > width, "room"))
    report(alarm, fault)
    bad = fault != 0
    copy_pages(out, row, 0, contexts, request, 0, tl.where(bad, width, context), bad, 1, TILE)
    copy_pages(out, row, context, ancestors, row, 0, tl.where(bad, 0, draft), bad, 1, 128, LAST_FIRST=True)


def prepare_swa_spec_page_table_triton(
    page_table_dst: Tensor,
    page_table_a: Tensor,
    page_table_b: Tensor,
    seq_len_a: Tensor,
    seq_len_b: Tensor,
    speculative_num_draft_tokens: int,
) -> None:
    device, rows, width = page_table_dst.device, seq_len_b.shape[0], page_table_dst.shape[1]
    launch(
        _context_and_draft,
        (rows, row_splits(device, rows, cdiv(width, _TILE))),
        device,
        table(page_table_dst),
        table(page_table_a),
        table(page_table_b),
        vector(seq_len_a),
        vector(seq_len_b),
        int(speculative_num_draft_tokens),
        width,
        page_table_a.shape[1],
        page_table_b.shape[1],
        _DRAFTS.on(device),
        _TILE,
    )


@triton.jit(do_not_specialize=["window", "width", "rows", "longest"])
def _prompt_and_window(
    out: Table,
    kept_lens: Vector,
    req_to_token: Table,
    pool_rows: Vector,
    seq_lens: Vector,
    prompt_lens: Vector,
    window: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    longest: tl.tensor,
    alarm: tl.tensor,
    PAD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    pool_row, length = read(pool_rows, request), checked_length(read(seq_lens, request), 0, longest)
    bad = check_request(alarm, length, pool_row, rows)
    # A bad request is all prompt, as long as the table is wide.
    length = tl.where(bad, width, length)
    prompt = tl.minimum(tl.maximum(read(prompt_lens, pool_row, (length > 0) & ~bad), 0), length)
    prompt = tl.where(bad, length, prompt)
    recent = tl.minimum(length - prompt, window)
    if tl.program_id(1) == 0:
        write(kept_lens, request, tl.where(bad, -1, prompt + recent))
    copy_pages(out, request, 0, req_to_token, pool_row, 0, tl.minimum(prompt, width), bad, 1, TILE)
    fitting = tl.minimum(recent, width - prompt)
    copy_pages(out, request, prompt, req_to_token, pool_row, length - recent, fitting, bad, 1, TILE, LAST_FIRST=True)
    if PAD:
        for first in range(prompt + recent + tl.program_id(1) * TILE, width, tl.num_programs(1) * TILE):
            column = first + tl.arange(0, TILE)
            tl.store(cells(out, request, column), 0, column < width)


def build_pa_page_table(
    req_to_token: Tensor,
    req_pool_indices: Tensor,
    seq_lens: Tensor,
    prefill_lens: Tensor,
    window_size: int,
    bs: int,
    pa_max_len: int,
    device: torch.device | str | None,
    dst_page_table: Tensor | None = None,
    dst_kv_lens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    device, bs = req_to_token.device, int(bs)
    out = torch.empty(bs, pa_max_len, dtype=torch.int32, device=device) if dst_page_table is None else dst_page_table
    kept_lens = torch.empty(bs, dtype=torch.int32, device=device) if dst_kv_lens is None else dst_kv_lens
    launch(
        _prompt_and_window,
        (bs, row_splits(device, bs, cdiv(out.shape[1], _TILE) + 1)),
        device,
        table(out),
        vector(kept_lens),
        table(req_to_token),
        vector(req_pool_indices),
        vector(seq_lens),
        vector(prefill_lens),
        int(window_size),
        out.shape[1],
        *req_to_token.shape,
        _PROMPTS.on(device),
        dst_page_table is None,
        _TILE,
    )
    return out, kept_lens
