"""Our patches of SGLang, for what its interface to attention backends leaves out."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.layers.attention.attention_registry import HYBRID_GDN_SM100_BACKENDS
from sglang.srt.managers import scheduler
from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer
from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder
from sglang.srt.model_executor.model_runner_components import attention_backend_setup
from sglang.srt.runtime_context import get_schedule
from sglang.srt.speculative.draft_utils import DraftBackendFactory

from kernelcat import check_indices
from kernelcat.engines.sglang import NAME
from kernelcat.engines.sglang.chunks import TOO_LARGE, can_stay_whole, chunk_length


@functools.cache
def check_each_step() -> None:
    """Ask for the kernels' reports before a step's tokens are streamed, so that none sampled from NaN reaches a client.

    SGLang tells a backend nothing when a step ends. By this point it has waited for the GPU.
    """
    stream_output = SchedulerOutputStreamer.stream_output

    @functools.wraps(stream_output)
    def checked(*args: Any, **kwargs: Any) -> None:
        check_indices()
        stream_output(*args, **kwargs)

    SchedulerOutputStreamer.stream_output = checked


def add_draft_backend(make: Callable[[Any, bool], Any]) -> None:
    """Add `make(factory, for_drafting)` to the draft backends, whose table SGLang builds anew for each call."""
    create = DraftBackendFactory._create_backend

    def with_kernelcat(
        factory: Any, flag: str, table: dict[str, Any], error: str, stamps_children: bool = False
    ) -> Any:
        ours = {NAME: lambda: (NAME, make(factory, stamps_children))}
        return create(factory, flag, table | ours, error, stamps_children)

    DraftBackendFactory._create_backend = with_kernelcat


def allow_draft_graphs(backend: type) -> None:
    """SGLang captures a draft model's extend step only for instances of its own backends."""
    from sglang.srt.layers.attention.triton_backend import TritonAttnBackend

    TritonAttnBackend.register(backend)


def allow_hybrids_on_blackwell() -> None:
    HYBRID_GDN_SM100_BACKENDS.add(NAME)


@functools.cache
def rewrap_backends(rewrap: Callable[[Any, Any], Any]) -> None:
    """Pass each backend, once SGLang has wrapped it for the model, through `rewrap(runner, backend)`.

    SGLang's own table of other backends for linear attention is only read on a platform from a plug-in.
    """
    wrap = attention_backend_setup.attn_backend_wrapper
    attention_backend_setup.attn_backend_wrapper = lambda runner, backend: rewrap(runner, wrap(runner, backend))


def skip_dense_masks(model: Any) -> None:
    """For a backend that is not SGLang's own, the model's method would only warn that attention stays causal."""
    model.prepare_attn_masks = lambda *args, **kwargs: None


@functools.cache
def keep_images_whole() -> None:
    """Shorten a request's first chunk and its later ones, once the scheduler has fitted them to its memory.

    A request with an image that no chunk can hold is answered with an error, like one that is too long.
    """
    check_budget, add_later_chunk = PrefillAdder._check_prefill_budget, PrefillAdder._add_chunked_req
    validate_length = scheduler.validate_input_length

    def validate(req: Any, *args: Any, **kwargs: Any) -> str | None:
        error, chunk = validate_length(req, *args, **kwargs), get_schedule().chunked_prefill_size or 0
        if error or req.multimodal_inputs is None or chunk <= 0:
            return error
        return None if can_stay_whole(req, chunk, get_schedule().page_size) else TOO_LARGE

    def first_chunk(adder: Any, req: Any, **chunk: Any) -> tuple[bool, int | None]:
        admitted, most = check_budget(adder, req, **chunk)
        if admitted and most is not None:
            prefix = len(req.full_untruncated_fill_ids) - chunk["extend_input_len"]
            if not adder.exact_chunk_fill:  # the scheduler then takes whole pages, also of a prompt's last chunk
                most -= most % adder.page_size
            most = chunk_length(adder, req, prefix, most, chunk.get("chunk_align"))
        return admitted, most

    def later_chunk(adder: Any, req: Any, alignment: int | None) -> Any:
        floor = adder.floor_chunked_tokens  # it has the last word on the length, but is not told the request
        adder.floor_chunked_tokens = lambda *sizes: chunk_length(adder, req, req.prefix_len, floor(*sizes), alignment)
        try:
            return add_later_chunk(adder, req, alignment)
        finally:
            del adder.floor_chunked_tokens

    PrefillAdder._check_prefill_budget, PrefillAdder._add_chunked_req = first_chunk, later_chunk
    scheduler.validate_input_length = validate
