"""FlashMLA's three caches of fp8 rows, and attention.write_fp8_rows, which fills them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from kernelcat.ops.cache.packed_page import quantise_groups
from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import FLOATS, INDICES, KERNEL_FLOATS
from kernelcat.ops.common.regions import live_slots
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.sparse.packed import check_page_bytes, sections
from kernelcat.registry.op import Arguments, Op

VALUE_DIM = 512


class RowFormat(NamedTuple):
    """Of a row's `width` features, the first `codes` are e4m3 with a scale for each `group`, and the rest are bf16."""

    width: int
    codes: int
    group: int
    float_scales: bool  # fp32, and not a byte with a biased exponent


FORMATS = {
    656: RowFormat(576, 512, 128, True),
    584: RowFormat(512, 448, 64, False),
    528: RowFormat(512, 512, 32, False),
}
"""By the bytes of a row."""


def _parts(cache: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the bytes `[pages, page, _]` of the codes, the scales and the bf16 features."""
    form = FORMATS[cache.shape[3]]
    if cache.shape[3] == 584:
        rows, scales = sections(cache)
        return rows[..., : form.codes], scales[..., : form.codes // form.group], rows[..., form.codes :]
    codes, scales, plain = cache[:, :, 0].tensor_split([form.codes, form.codes + 16], 2)
    return codes, scales, plain


def read_rows(cache: Tensor, page: Tensor, row: Tensor, dtype: torch.dtype) -> Tensor:
    """The features `[n, width]` at `page [n]` and `row [n]`."""
    form = FORMATS[cache.shape[3]]
    codes, scales, plain = (part[page, row].contiguous() for part in _parts(cache))
    scales = scales.view(torch.float32).to(dtype) if form.float_scales else torch.exp2(scales.to(dtype) - 127)
    scaled = codes.view(torch.float8_e4m3fn).to(dtype) * scales.repeat_interleave(form.group, 1)
    return scaled if form.codes == form.width else torch.cat([scaled, plain.view(torch.bfloat16).to(dtype)], 1)


def check_cache(c: Checker, name: str, written: bool = False) -> RowFormat:
    cache = c.tensor(name, "pages page 1 bytes", torch.uint8, dense_rows=True, written=written)
    if c["bytes"] not in FORMATS:
        fail(name, "rows of 656, 584 or 528 bytes", c["bytes"])
    if c["page"] < 1 or (c["pages"] and c["page"] > 1 and cache.stride(1) != c["bytes"]):
        fail(name, "pages of one or more rows in consecutive bytes", f"{c['page']} rows, strides {cache.stride()}")
    check_page_bytes(name, cache)
    return FORMATS[c["bytes"]]


def write_fp8_rows(kv: Tensor, cache: Tensor, slot_mapping: Tensor) -> None:
    """Quantise the finite rows `kv [T, D]` into FlashMLA's uint8 `cache [pages, page, 1, bytes]`.

    Row `t` goes to row `slot % page` of the page `slot // page`, where `slot = slot_mapping[t]`. A negative slot is
    skipped, and the others must be distinct. `bytes` names the format, and `sparse_attention` reads all three:
    - 656 (DeepSeek-V3.2, `D` = 576): 512 e4m3 codes, an fp32 scale for each 128 of them, and 64 bf16 features.
    - 584 (DeepSeek-V4, `D` = 512): 448 codes and 64 bf16 features. After all its rows, a page has 8 bytes for each: an
      exponent for each 64 codes, and one that is unused.
    - 528 (DeepSeek-V4.1, `D` = 512): 512 codes, and an exponent for each 32.

    An exponent `e` stands for the scale `2^(e - 127)`. In every format, the scale written is the least power of two
    that brings the group, or 1e-8 if that is larger, within e4m3's 448. Every backend gives the same bits.
    """
    form, kept = FORMATS[cache.shape[3]], slot_mapping >= 0
    rows, slots = kv[kept], slot_mapping[kept].long()
    quantised, exponents = quantise_groups(rows[:, : form.codes], form.group)
    codes, scales, plain = _parts(cache)
    at = slots // cache.shape[1], slots % cache.shape[1]
    codes[at] = quantised
    scales[at] = (exponents.int() << 23).contiguous().view(torch.uint8) if form.float_scales else exponents
    if form.codes < form.width:
        plain[at] = rows[:, form.codes :].bfloat16().contiguous().view(torch.uint8)


def _check(a: Arguments) -> None:
    c = Checker(a)
    c.tensor("kv", f"T {check_cache(c, 'cache', written=True).width}", FLOATS)
    c.tensor("slot_mapping", "T", INDICES)


def _check_values(a: Arguments) -> None:
    check_range("slot_mapping", a.slot_mapping, None, a.cache.shape[0] * a.cache.shape[1] - 1)
    slots = live_slots(a.slot_mapping)
    if repeats := len(slots) - len(slots.unique()):
        fail("slot_mapping", "distinct slots", f"{repeats} repeated")


WRITE_FP8_ROWS = register_op(
    Op(
        "attention.write_fp8_rows",
        write_fp8_rows,
        check=_check,
        check_values=_check_values,
        writes=("cache",),
        roles={"kv": "kv"},
        cases="kernelcat.ops.sparse.cases.fp8_rows:CASES",
    )
)

register_triton(WRITE_FP8_ROWS, "cache.fp8_rows:write", KERNEL_FLOATS, description="One pass", batch_invariant=True)
