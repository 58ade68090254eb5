"""attention.write_index_keys: store an indexer's keys in pages."""

from __future__ import annotations

from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import FLOATS, INDICES, KERNEL_FLOATS
from kernelcat.ops.common.regions import live_slots
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.indexer.formats import check_cache, encode_fp8, encode_mxfp4, format_of, sections
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.spec import Rule


def write_index_keys(k: Tensor, k_cache: Tensor, slots: Tensor, *, power_of_two_scales: bool = False) -> None:
    """Store the index keys `k [T, D]` in the distinct `slots [T]` of `k_cache`. A negative slot is skipped.

    Slot `s` is key `s % page` of the page `s // page`. The cache's dtype and shape name its format:
    - Unquantised: `[pages, page, D]` in the dtype of `k`.
    - fp8: uint8 `[pages, page, D + 4]`. A page's bytes hold D e4m3 codes for each key, then an fp32 scale for each key,
      as in vLLM and SGLang. The scale is `max(max|k|, 1e-4) / 448`. With `power_of_two_scales` it is rounded up to a
      power of two, as DeepSeek-V3.2 does.
    - MXFP4, for D = 128: uint8 `[pages, page, 68]`, with the bytes that `store_fp4_index_k_cache` gives a page.

    Pages may lie at any stride. A quantised key that held NaN or infinity reads back as NaN.
    """
    kept, page = slots >= 0, k_cache.shape[1]
    k, at = k[kept], (slots[kept].long() // page, slots[kept].long() % page)
    if (kind := format_of(k_cache, k.shape[1])) == "plain":
        k_cache[at] = k
        return
    encoded = encode_fp8(k, power_of_two_scales) if kind == "fp8" else encode_mxfp4(k)
    for section, data in zip(sections(k_cache), encoded, strict=True):
        section[at] = data


def _check(a: Arguments) -> None:
    c = Checker(a)
    c.tensor("k", "T D", FLOATS)
    c.shape("k", a.k, "T >=1")
    kind = check_cache(c, a.k.dtype, written=True)
    c.tensor("slots", "T", INDICES)
    c.flags("power_of_two_scales")
    if a.power_of_two_scales and kind == "plain":
        fail("power_of_two_scales", "False, since an unquantised cache has no scales", True)


def _written_keys(a: Arguments) -> dict[str, tuple[Tensor, Tensor]]:
    slots, page = live_slots(a.slots), a.k_cache.shape[1]
    return {"k_cache": (slots // page, slots % page)}


WRITE = register_op(
    Op(
        "attention.write_index_keys",
        write_index_keys,
        check=_check,
        check_values=lambda a: check_range("slots", a.slots, None, a.k_cache.shape[:2].numel() - 1),
        writes=("k_cache",),
        roles={"k": "k"},
        defined=_written_keys,
        features=[
            Feature("power_of_two_scales", lambda a: bool(a.power_of_two_scales), {"power_of_two_scales": False})
        ],
        cases="kernelcat.ops.indexer.cases.write:WRITE",
    )
)

register_triton(
    WRITE,
    "indexer.write:write_index_keys",
    KERNEL_FLOATS,
    description="One pass",
    features=WRITE.feature_names,
    can_use=[Rule("keys of at most 4,096 elements", lambda a: a.k.shape[1] <= 4096)],
    batch_invariant=True,
)
