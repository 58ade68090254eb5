"""What SGLang's backends for linear attention do apart from their layers: planning steps, and committing drafts."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.layers.attention.hybrid_linear_attn_backend import MambaAttnBackendBase
from sglang.srt.layers.attention.linear.utils import max_verify_batch_size
from sglang.srt.layers.attention.mamba.mamba2_metadata import Mamba2Metadata
from sglang.srt.runtime_context import get_exec, max_speculative_num_draft_tokens
from torch import Tensor

from kernelcat.engines.sglang.backend import KernelcatBackend
from kernelcat.engines.sglang.recurrent.layers import RecurrentLayer
from kernelcat.engines.sglang.recurrent.steps import (
    RecurrentStep,
    commit_step,
    fill_lengths,
    fill_saves,
    fill_state_slots,
    padding_step,
)
from kernelcat.engines.sizes import round_up


class RecurrentBackend(MambaAttnBackendBase):
    """A verification writes no state. Each layer keeps its inputs, and `commit` runs them again once it is known which
    drafts were accepted. That moves less memory than a state for each draft would, and needs none of SGLang's scratch.

    Attributes:
        attention: the backend of the other layers. SGLang plans it first, so its step has the drafts' tree.
        layers: by their ids.
        saves: whether the radix cache asks for states in the middle of a request.
    """

    needs_cpu_seq_lens = False
    supports_request_scratch = True
    audits_verify_scratch_maps = False

    def __init__(self, runner: Any, attention: KernelcatBackend) -> None:
        super().__init__(runner)
        self.attention, self.layers = attention, self.find_layers(runner.model)
        self.saves: bool = get_exec().mamba.enable_mamba_extra_buffer
        self._slot_ids = runner.runner_ids.state_ids(self.req_to_token_pool.state_sub_pool)
        self._row_ids = runner.runner_ids.request_ids()
        self._most_requests = max_verify_batch_size(self.req_to_token_pool.size)
        self._even_steps: dict[tuple[int, bool], RecurrentStep] = {}
        self._in_prefill_graph = False
        self.step = self._even_step(0, 1)
        self.verifies = not runner.spec_algorithm.is_none()
        if self.verifies:
            rows = self._most_requests * max(max_speculative_num_draft_tokens() or 0, attention.draft_tokens)
            for layer in self.layers.values():
                layer.drafts = torch.zeros(rows, sum(layer.widths), dtype=runner.dtype, device=self.device)

    def find_layers(self, model: torch.nn.Module) -> dict[int, RecurrentLayer]:
        raise NotImplementedError

    def layer(self, layer_id: int) -> RecurrentLayer:
        self.state_layer(layer_id)  # waits for states that are on their way from the host's cache
        return self.layers[layer_id]

    def _even_step(self, requests: int, count: int, drafts: bool = False) -> RecurrentStep:
        """A decode or a verification, in memory that never moves."""
        if (count, drafts) not in self._even_steps:
            saves = self.saves and not drafts
            self._even_steps[count, drafts] = padding_step(self._most_requests, count, self.device, saves, drafts)
        return self._even_steps[count, drafts].first(requests)

    def _decode_or_verify_step(self, batch: Any) -> RecurrentStep:
        if not batch.forward_mode.is_target_verify():
            return self._even_step(batch.batch_size, 1)
        attended = self.attention.forward_metadata
        step = self._even_step(batch.batch_size, attended.max_seqlen_q, drafts=True)
        return step._replace(tree_mask=attended.options.get("tree_mask"))

    def _fill(self, step: RecurrentStep, batch: Any) -> None:
        """Also gives SGLang the fields of its own metadata that it reads outside a backend."""
        rows, tracks = batch.req_pool_indices[: batch.batch_size], batch.mamba_track_indices
        tracks = None if tracks is None else self._slot_ids.ids(tracks)
        fill_state_slots(step, self._slot_ids.ids(self.req_to_token_pool.get_mamba_indices(rows)))
        fill_saves(step, batch, tracks)
        verifies, decodes = batch.forward_mode.is_target_verify(), batch.logical_forward_mode.is_decode_or_idle()
        prompts = not (verifies or decodes)
        self.step = step
        self.forward_metadata = Mamba2Metadata(
            query_start_loc=step.cu_seqlens_q,
            mamba_cache_indices=step.state_slots,
            mamba_track_indices=tracks,
            request_units=self._row_ids.ids(rows).int() if verifies else None,
            num_prefills=len(rows) * prompts,
            num_prefill_tokens=sum(batch.extend_seq_lens_cpu) if prompts else 0,
            num_decodes=0 if prompts else len(rows),
            is_target_verify=verifies,
            draft_token_num=1 if prompts else step.max_seqlen_q,
        )

    def init_forward_metadata(self, forward_batch: Any) -> None:
        batch, self._in_prefill_graph = forward_batch, False
        if batch.forward_mode.is_target_verify() or batch.logical_forward_mode.is_decode_or_idle():
            step = self._decode_or_verify_step(batch)
            step = step._replace(state_slots=torch.empty_like(step.state_slots))
        else:
            longest = round_up(max(batch.extend_seq_lens_cpu, default=1), bits=3)
            step = padding_step(batch.batch_size, 1, self.device, self.saves)._replace(max_seqlen_q=longest)
            fill_lengths(step, batch)
        self._fill(step, batch)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """SGLang fills the slots of a decode graph or a verify graph as our ops take them, with -1 for padding."""
        super().init_forward_metadata_out_graph(forward_batch, in_capture)
        slots, self._in_prefill_graph = self.forward_metadata.mamba_cache_indices, False
        if in_capture:
            slots.fill_(-1)
        self.step = self._decode_or_verify_step(forward_batch)._replace(state_slots=slots)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """This is captured. Only here does the batch say which states the radix cache wants."""
        fill_saves(self.step, forward_batch, self.state_tracking_indices)

    def prefill_graph_extend_active(self) -> bool:
        return self._in_prefill_graph

    def init_prefill_graph_metadata(self, forward_batch: Any) -> RecurrentStep:
        tokens = len(forward_batch.positions)
        step = padding_step(min(tokens, self.prefill_graph_max_seqs), 1, self.device, self.saves)
        step = step._replace(max_seqlen_q=tokens)
        self.refresh_prefill_graph_metadata(step, forward_batch)
        return step

    def refresh_prefill_graph_metadata(self, meta: RecurrentStep, forward_batch: Any) -> None:
        fill_lengths(meta, forward_batch)
        self._fill(meta, forward_batch)
        self._in_prefill_graph = True

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        """The attention backend fills the tree again, in the same memory."""

    @torch.no_grad()
    def commit(self, slots: Tensor, accepted: Tensor, tracked: tuple[Tensor, Tensor] | None) -> None:
        """SGLang may capture this for a chain, so it reads only its arguments and memory that never moves."""
        step = commit_step(self.step, slots, accepted, tracked)
        for layer in self.layers.values():
            layer.advance_drafts(step)
