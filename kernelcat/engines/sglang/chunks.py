"""Ending a prompt's chunks before images instead of inside them, where the first tokens would miss the last."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

from sglang.srt.managers import scheduler
from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder
from sglang.srt.runtime_context import get_schedule

TOO_LARGE = "An image does not fit in a chunk, so its first tokens would miss its last. Raise --chunked-prefill-size."


def image_spans(inputs: Any) -> Iterator[tuple[int, int]]:
    """The first and last position of each image of a request."""
    for item in inputs.mm_items if inputs is not None else ():
        if item.is_image():
            yield from item.offsets


def _image_cut_at(request: Any, end: int) -> int | None:
    """Where the image starts that a chunk ending at `end` would cut, if there is one."""
    return next((first for first, last in image_spans(request.multimodal_inputs) if first < end <= last), None)


def _longest_whole(request: Any, prefix: int, most: int, unit: int) -> int:
    """The longest chunk of at most `most` tokens that cuts no image, or 0. Unless it is the last, `unit` divides it."""
    if prefix + most >= max(len(request.full_untruncated_fill_ids), len(request.origin_input_ids)):
        return most
    length = most // unit * unit
    while length > 0 and (start := _image_cut_at(request, prefix + length)) is not None:
        length = (start - prefix) // unit * unit
    return max(length, 0)


def _can_stay_whole(request: Any, chunk: int, unit: int) -> bool:
    prefix = 0
    while prefix < len(request.origin_input_ids):
        if not (length := _longest_whole(request, prefix, chunk, unit)):
            return False
        prefix += length
    return True


def _chunk_length(adder: Any, request: Any, prefix: int, most: int, alignment: int | None) -> int:
    """What to take of the `most` tokens for which the batch and the cache have room. 0 waits for more room."""
    if request.multimodal_inputs is None or adder.rem_chunk_tokens is None:
        return most
    unit = math.lcm(alignment or 1, adder.page_size)
    if length := _longest_whole(request, prefix, most, unit):
        return length
    # A request that is alone has the whole chunk size. If even that cannot hold the image, waiting would not end.
    has_company = adder.can_run_list or (adder.running_batch is not None and adder.running_batch.reqs)
    return 0 if has_company or _longest_whole(request, prefix, adder.rem_chunk_tokens, unit) else most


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
        return None if _can_stay_whole(req, chunk, get_schedule().page_size) else TOO_LARGE

    def first_chunk(adder: Any, req: Any, **chunk: Any) -> tuple[bool, int | None]:
        admitted, most = check_budget(adder, req, **chunk)
        if admitted and most is not None:
            prefix = len(req.full_untruncated_fill_ids) - chunk["extend_input_len"]
            if not adder.exact_chunk_fill:  # the scheduler then takes whole pages, also of a prompt's last chunk
                most -= most % adder.page_size
            most = _chunk_length(adder, req, prefix, most, chunk.get("chunk_align"))
        return admitted, most

    def later_chunk(adder: Any, req: Any, alignment: int | None) -> Any:
        floor = adder.floor_chunked_tokens  # it has the last word on the length, but is not told the request
        adder.floor_chunked_tokens = lambda *sizes: _chunk_length(adder, req, req.prefix_len, floor(*sizes), alignment)
        try:
            return add_later_chunk(adder, req, alignment)
        finally:
            del adder.floor_chunked_tokens

    PrefillAdder._check_prefill_budget, PrefillAdder._add_chunked_req = first_chunk, later_chunk
    scheduler.validate_input_length = validate
