"""The backends of an EAGLE draft model: one for each step of drafting, and one to extend by the accepted tokens."""

from __future__ import annotations

import functools
from typing import Any

from sglang.srt.speculative.eagle_utils import draft_step_writes
from sglang.srt.speculative.spec_utils import resolve_draft_decode_window

from kernelcat.engines.sglang import compat
from kernelcat.engines.sglang.backend import KernelcatBackend
from kernelcat.engines.sglang.steps import ForwardMetadata, StepShape, fill_slots, fill_tables
from kernelcat.engines.sglang.warming import warm_up_layers


class DraftExtendBackend(KernelcatBackend):
    """A class of its own, so that only this step passes for SGLang's Triton backend."""


class DraftStepBackend(KernelcatBackend):
    """Step `index` of `steps`, in which each of a request's `branches` decodes one token as a request of its own."""

    def __init__(self, runner: Any, index: int, steps: int, branches: int) -> None:
        super().__init__(runner)
        self._index, self._steps, self._branches = index, steps, branches
        window, sink_tokens = resolve_draft_decode_window(runner)
        # The window counts cached tokens, so it grows by those that are drafted.
        self.window = {"window_left": window + index, "sink_tokens": sink_tokens} if window else {}

    def _shape(self, batch: Any) -> StepShape:
        rows = batch.batch_size * self._branches
        return StepShape(rows, rows, 1)

    def _fill(self, step: ForwardMetadata, batch: Any, in_capture: bool = False) -> None:
        fill_tables(step, self.pools, batch, added=self._index + 1, branches=self._branches, draft_steps=self._steps)
        own_slots = any(pool.own_slots for pool in self.pools.sub_pools)
        with draft_step_writes(batch, self._index, topk=self._branches, num_steps=self._steps, enabled=own_slots):
            fill_slots(step, self.pools, batch, in_capture)
        step.options = self.window
        self.forward_metadata = step

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        super().init_cuda_graph_state(max_num_tokens, max_num_tokens)


class MultiStepDraftBackend:
    """SGLang plans all steps through this, and runs step `i` on `attn_backends[i]`. The last step runs no model."""

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any, branches: int, steps: int) -> None:
        self.runner_ids = runner.runner_ids
        self.attn_backends = [DraftStepBackend(runner, index, steps, branches) for index in range(steps - 1)]
        for backend in self.attn_backends:
            if backend.window:
                warm_up_layers(backend, runner, backend.window)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata(forward_batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        for backend in self.attn_backends:
            backend.init_cuda_graph_state(max_bs, max_num_tokens)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata_out_graph(forward_batch, in_capture)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """All is filled before the replay."""


def _make_backend(factory: Any, for_drafting: bool) -> Any:
    runner = factory.draft_model_runner
    if for_drafting:
        return MultiStepDraftBackend(runner, factory.topk, factory.speculative_num_steps)
    return DraftExtendBackend(runner)


@functools.cache
def register() -> None:
    compat.add_draft_backend(_make_backend)
    compat.allow_draft_graphs(DraftExtendBackend)
