"""attention.move_paged_kv: copying slots or pages within a cache."""

from __future__ import annotations

from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import INDICES
from kernelcat.ops.common.regions import NOWHERE, as_bits
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.paged.addressing import by_token
from kernelcat.ops.paged.pools import POOLS, check_pools
from kernelcat.registry.op import Arguments, Feature, Op


def move_paged_kv(
    k_cache: Tensor,
    v_cache: Tensor | None,
    sources: Tensor,
    destinations: Tensor,
    *,
    kv_layout: str = "NHD",
    whole_pages: bool = False,
    k_block_scales: Tensor | None = None,
    v_block_scales: Tensor | None = None,
) -> None:
    """Copy slot `sources[i]` to slot `destinations[i]`, bit for bit; or with `whole_pages`, page to page.

    Slot s is row `s % page` of the page `s // page`. The caches and their block scales are those of `paged_attention`,
    and may all have a leading axis of layers. `v_cache` may be None, as for MLA.

    Every source is read before any destination is written, so moves may overlap in any order, or swap. A pair with a
    negative member, or with equal ones, does nothing. Sources may repeat; the other pairs' destinations must not.
    """
    live = _is_move(sources, destinations)
    page_size = by_token(k_cache, kv_layout).shape[-3]

    def at(units: Tensor) -> tuple[slice | Tensor, ...]:
        units = units[live].long()
        return (slice(None), units) if whole_pages else (slice(None), units // page_size, units % page_size)

    given = (pool for pool in (k_cache, v_cache, k_block_scales, v_block_scales) if pool is not None)
    pools = [as_bits(by_token(pool if pool.dim() == 5 else pool[None], kv_layout)) for pool in given]
    # All are read first, since the values may be a view of the keys.
    for pool, rows in [(pool, pool[at(sources)]) for pool in pools]:
        pool[at(destinations)] = rows


def _is_move(sources: Tensor, destinations: Tensor) -> Tensor:
    return (sources >= 0) & (destinations >= 0) & (sources != destinations)


def _check(a: Arguments) -> None:
    c = Checker(a)
    c.flags("whole_pages")
    check_pools(c, "layers " if c.tensor("k_cache", None, None).dim() == 5 else "")
    c.tensor("sources", "N", INDICES)
    c.tensor("destinations", "N", INDICES)


def _check_values(a: Arguments) -> None:
    pages, page_size = by_token(a.k_cache, a.kv_layout).shape[-4:-2]
    live = _is_move(a.sources, a.destinations)
    for name in ("sources", "destinations"):
        check_range(name, getattr(a, name)[live], None, pages * (1 if a.whole_pages else page_size) - 1)
    written, times = a.destinations[live].unique(return_counts=True)
    if len(repeated := written[times > 1]):
        fail("destinations", "each at most once", f"{int(repeated[0])} more often")


MOVE_PAGED_KV = register_op(
    Op(
        "attention.move_paged_kv",
        move_paged_kv,
        check=_check,
        check_values=_check_values,
        writes=POOLS,
        in_place=lambda a: [("v_cache", "k_cache"), ("v_block_scales", "k_block_scales")],
        roles={"kv": "k_cache"},
        features=(Feature("whole_pages", lambda a: a.whole_pages, {"whole_pages": False}),),
        defined=lambda a: dict.fromkeys(POOLS, NOWHERE),
        cases="kernelcat.ops.paged.cases.move:CASES",
    )
)

register_triton(
    MOVE_PAGED_KV,
    "cache.move:move_paged_kv",
    features={"whole_pages"},
    description="All layers at once; only sources that are overwritten are copied twice",
    batch_invariant=True,
)
