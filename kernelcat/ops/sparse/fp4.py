"""DeepSeek-V4's MXFP4 indexer vectors: attention.quantize_fp4_indexer_tensor and attention.store_fp4_index_k_cache."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_range
from kernelcat.ops.common.dtypes import FLOATS, INDICES, KERNEL_FLOATS, widen
from kernelcat.ops.common.specs import register_triton
from kernelcat.registry.op import Arguments, Op
from kernelcat.registry.results import NewTensor

WIDTH, GROUP = 128, 32
CODE_BYTES, SLOT_BYTES = 64, 68
_THRESHOLDS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def _quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes of the codes `[n, 64]` and of the exponents `[n, 4]`."""
    groups = widen(x).reshape(-1, WIDTH // GROUP, GROUP)
    # With max|x| = fraction * 2^power and 6 = 0.75 * 2^3, the ceiling needs no division and no logarithm.
    fraction, power = torch.frexp(groups.abs().amax(-1).clamp_min(6e-4))
    exponent = power - 3 + (fraction > 0.75) + 127
    y = groups / (exponent << 23).view(torch.float32)[..., None]
    size = y.abs()
    magnitude = torch.stack([size > threshold for threshold in _THRESHOLDS]).sum(0, dtype=torch.uint8)
    codes = torch.where((y < 0) & (magnitude > 0), magnitude + 8, magnitude).flatten(1)
    return (codes[:, 0::2] | codes[:, 1::2] << 4).contiguous(), exponent.to(torch.uint8).contiguous()


def quantize_fp4_indexer_tensor(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise the `n` rows of finite `x [..., 128]` to E2M1, with a power-of-two scale for each 32 elements.

    A group's exponent is `e = ceil(log2(max(max|x| / 6, 1e-4))) + 127`. Its elements, divided by `2^(e - 127)`, go to
    the nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with ties toward zero. Bit 3 of a code is the sign, never set on 0.

    Returns int8 `[n, 64]`, with the even elements in the low nibbles, and int32 `[n]`, with group `g`'s exponent in
    byte `g`. Every backend gives the same bits.
    """
    codes, exponents = _quantise(x)
    return codes.view(torch.int8), exponents.flatten().view(torch.int32)


def store_fp4_index_k_cache(input: Tensor, cache: Tensor, loc: Tensor, *, page_size: int) -> None:
    """Quantise the rows of `input [..., 128]` like `quantize_fp4_indexer_tensor`, into the distinct slots `loc [n]`.

    A page of uint8 `cache [pages, 68 * page_size]` holds 64 bytes of codes for each slot, then 4 bytes of exponents
    for each slot. A row whose slot is negative is skipped.
    """
    kept = loc >= 0
    page, offset = loc[kept].long() // page_size, loc[kept].long() % page_size
    sections = cache.split([CODE_BYTES * page_size, (SLOT_BYTES - CODE_BYTES) * page_size], 1)
    for section, data in zip(sections, _quantise(input), strict=True):
        section.unflatten(1, (page_size, data.shape[1]))[page, offset] = data[kept]


def _check_rows(c: Checker, name: str) -> None:
    rows = c.tensor(name, None, FLOATS)
    c.shape(name, rows, "_ " * (rows.dim() - 1) + str(WIDTH))
    c["n"] = rows.numel() // WIDTH


def _check_store(a: Arguments) -> None:
    c = Checker(a)
    _check_rows(c, "input")
    c.tensor("cache", f"pages {SLOT_BYTES * c.integer('page_size', 1)}", torch.uint8, dense_rows=True, written=True)
    c.tensor("loc", "n", INDICES)


def _quantised_returns(a: Arguments) -> Any:
    rows = a.x.numel() // WIDTH
    return NewTensor((rows, CODE_BYTES), torch.int8), NewTensor((rows,), torch.int32)


QUANTIZE = register_op(
    Op(
        "attention.quantize_fp4_indexer_tensor",
        quantize_fp4_indexer_tensor,
        check=lambda a: _check_rows(Checker(a), "x"),
        reference_graph_safe=True,
        returns=_quantised_returns,
        cases="kernelcat.ops.sparse.cases.fp4:QUANTIZE",
    )
)

STORE = register_op(
    Op(
        "attention.store_fp4_index_k_cache",
        store_fp4_index_k_cache,
        check=_check_store,
        check_values=lambda a: check_range("loc", a.loc, None, len(a.cache) * a.page_size - 1),
        writes=("cache",),
        cases="kernelcat.ops.sparse.cases.fp4:STORE",
    )
)

register_triton(QUANTIZE, "sparse.fp4:quantize", KERNEL_FLOATS, description="One pass", batch_invariant=True)
register_triton(STORE, "sparse.fp4:store", KERNEL_FLOATS, description="One pass", batch_invariant=True)
