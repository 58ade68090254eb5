"""A program for mypy, which `make lint` runs on it. An ignore comment that is not needed is an error there."""

from torch import Tensor
from typing_extensions import assert_type

import kernelcat
from kernelcat.ops import can_use_merge_states, merge_states, paged_attention, relative_bias


def right(x: Tensor) -> None:
    assert_type(paged_attention(x, x, x, x, x, x, 1, causal=False), Tensor | tuple[Tensor, Tensor])
    assert_type(merge_states(x, x), tuple[Tensor, Tensor])
    assert_type(merge_states.bind(x, x)(x, x), tuple[Tensor, Tensor])
    assert_type(merge_states.select(x, x), kernelcat.KernelSpec)
    assert_type(can_use_merge_states(x, x), bool)
    assert_type(kernelcat.__version__, str)
    kernelcat.get_kernel("extend_attention_fwd")(x, score_mod=relative_bias)


def wrong(x: Tensor) -> None:
    paged_attention(x, x, x, x, x, x, 1, casual=False)  # type: ignore[call-arg]
    paged_attention(x, x, x, x, x, x, 1, window_left="none")  # type: ignore[arg-type]
    paged_attention(x, x, x)  # type: ignore[call-arg]
    merge_states.bind(x, x)(x, [x])  # type: ignore[arg-type]
    kernelcat.ops.paged_atention(x)  # type: ignore[attr-defined]
