"""Ending a prompt's chunks before images instead of inside them, where the first tokens would miss the last."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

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


def can_stay_whole(request: Any, chunk: int, unit: int) -> bool:
    prefix = 0
    while prefix < len(request.origin_input_ids):
        if not (length := _longest_whole(request, prefix, chunk, unit)):
            return False
        prefix += length
    return True


def chunk_length(adder: Any, request: Any, prefix: int, most: int, alignment: int | None) -> int:
    """What to take of the `most` tokens for which the batch and the cache have room. 0 waits for more room."""
    if request.multimodal_inputs is None or adder.rem_chunk_tokens is None:
        return most
    unit = math.lcm(alignment or 1, adder.page_size)
    if length := _longest_whole(request, prefix, most, unit):
        return length
    # A request that is alone has the whole chunk size. If even that cannot hold the image, waiting would not end.
    has_company = adder.can_run_list or (adder.running_batch is not None and adder.running_batch.reqs)
    return 0 if has_company or _longest_whole(request, prefix, adder.rem_chunk_tokens, unit) else most
