"""The caches and their block scales, as the ops that write them take them."""

from __future__ import annotations

from kernelcat.ops.common.checks import Checker, fail
from kernelcat.ops.common.dtypes import FLOATS
from kernelcat.ops.paged.contract import check_block_scales, check_layout
from kernelcat.ops.paged.quantised import FORMATS, NVFP4
from kernelcat.ops.paged.results import value_dim

POOLS = ("k_cache", "v_cache", "k_block_scales", "v_block_scales")


def check_pools(c: Checker, leading: str = "") -> None:
    """It sets the axes pages, page, Hkv, D and Dv, which is 0 without `v_cache`. `leading` names axes before those."""
    rows = leading + ("pages Hkv page" if check_layout(c, "kv_layout") else "pages page Hkv")
    keys = c.tensor("k_cache", f"{rows} >=1", (*FLOATS, *FORMATS), written=True)
    if c["page"] < 1 or c["Hkv"] < 1:
        fail("k_cache", "pages of at least one token and one head", list(keys.shape))
    values = c.tensor("v_cache", f"{rows} >=1", keys.dtype, optional=True, written=True)
    c["D"], c["Dv"] = value_dim(keys), 0 if values is None else value_dim(values)
    check_block_scales(c, "k_block_scales", rows, "D", keys.dtype == NVFP4, written=True)
    check_block_scales(c, "v_block_scales", rows, "Dv", keys.dtype == NVFP4 and values is not None, written=True)
