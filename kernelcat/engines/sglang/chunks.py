"""Ending a prompt's chunks before images instead of inside them, where the first tokens would miss the last."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder


def image_spans(inputs: Any) -> Iterator[tuple[int, int]]:
    """The first and last position of each image of a request."""
    for item in inputs.mm_items if inputs is not None else ():
        if item.is_image():
            yield from item.offsets


def _image_cut_at(request: Any, end: int) -> int | None:
    """Where the image starts that a chunk ending at `end` would cut, if there is one."""
    return next((first for first, last in image_spans(request.multimodal_inputs) if first < end <= last), None)


@functools.cache
def keep_images_whole() -> None:
    """Join the scheduler's two questions: whether to end a chunk early, and whether a cut must wait for more room."""
    early_cut, must_wait = PrefillAdder._mamba_branch_cut, PrefillAdder._cuts_bidir_prompt

    def cut_before_an_image(adder: Any, req: Any, **chunk: Any) -> int | None:
        theirs, prefix = early_cut(adder, req, **chunk), chunk["prefix_len"]
        limit, unit = theirs or chunk["chunk_limit"], math.lcm(chunk["cut_alignment"], adder.page_size)
        if limit is None or req.multimodal_inputs is None or prefix + limit >= len(req.full_untruncated_fill_ids):
            return theirs
        length = limit // unit * unit
        while length > 0 and (start := _image_cut_at(req, prefix + length)) is not None:
            length = (start - prefix) // unit * unit
        return length if length > 0 else theirs

    def waits_for_an_image(adder: Any, req: Any, cut: int) -> bool:
        # The first request of a batch has all the room that there will ever be.
        return must_wait(req, cut) or (bool(adder.can_run_list) and _image_cut_at(req, cut) is not None)

    PrefillAdder._mamba_branch_cut, PrefillAdder._cuts_bidir_prompt = cut_before_an_image, waits_for_an_image
