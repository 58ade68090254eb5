"""DeepSeek-V4's packed KV page: n tokens of 576 bytes (448 e4m3 codes, 64 bf16 values), then 8 scale bytes each."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcat.ops.common.dtypes import narrow, widen

CODES, ROTATED, GROUP = 448, 64, 64
TOKEN_BYTES, SCALE_BYTES = CODES + 2 * ROTATED, 8


def page_parts(cache: Tensor, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Views of a cache's bytes by `[page, place]`: the codes, the rotated features and the scales."""
    tokens = cache[:, : page_size * TOKEN_BYTES].unflatten(1, (page_size, TOKEN_BYTES))
    scales = cache[:, page_size * TOKEN_BYTES :][:, : page_size * SCALE_BYTES].unflatten(1, (page_size, SCALE_BYTES))
    return tokens[..., :CODES], tokens[..., CODES:], scales[..., : CODES // GROUP]


def quantise_groups(rows: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """The bytes of the e4m3 codes of `rows [N, D]`, and of a biased power-of-two scale for every `group` features."""
    groups = widen(rows).unflatten(1, (rows.shape[1] // group, group))
    # ceil(log2(largest / 448)) with no rounding: 448 is 0.875 · 2^9.
    mantissa, exponent = groups.abs().amax(2).clamp_min(1e-8).frexp()
    exponent = exponent - 9 + (mantissa > 0.875)
    quantised = narrow(groups.ldexp(-exponent[..., None]), torch.float8_e4m3fn)
    return quantised.flatten(1).view(torch.uint8), (exponent + 127).to(torch.uint8)


def write_packed(cache: Tensor, page_size: int, slots: Tensor, plain: Tensor, rotated: Tensor) -> None:
    """Quantise `plain [N, 448]` with a power-of-two scale for every 64, and store it with `rotated [N, 64]`."""
    codes, features, scales = page_parts(cache, page_size)
    index = slots // page_size, slots % page_size
    codes[index], scales[index] = quantise_groups(plain, GROUP)
    features[index] = rotated.to(torch.bfloat16).contiguous().view(torch.uint8)
