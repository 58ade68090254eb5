"""attention.fused_qk_norm_rope_swa_store: DeepSeek-V4's attention prologue."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.cache.packed_page import CODES, ROTATED, SCALE_BYTES, TOKEN_BYTES, write_packed
from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, check_range, fail
from kernelcat.ops.common.dtypes import FLOATS, INDICES, KERNEL_FLOATS, widen
from kernelcat.ops.common.regions import NOWHERE, live_slots
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.rope.contract import check_eps, check_positions, check_rotary_dim
from kernelcat.ops.rope.formula import rms, rotate
from kernelcat.registry.op import Arguments, Feature, Op
from kernelcat.registry.results import NewTensor, given_or
from kernelcat.registry.spec import Rule

_NAME = "attention.fused_qk_norm_rope_swa_store"
_NO_CACHE = dict.fromkeys(("swa_cache", "swa_loc"))


def fused_qk_norm_rope_swa_store(
    q: Tensor,
    kv: Tensor,
    q_norm_weight: Tensor | None,
    kv_norm_weight: Tensor | None,
    q_rms_eps: float,
    kv_rms_eps: float,
    rope_head_dim: int,
    cos_cache: Tensor,
    sin_cache: Tensor,
    positions: Tensor,
    swa_cache: Tensor | None = None,
    swa_loc: Tensor | None = None,
    swa_page_size: int = 128,
    q_out: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    bf16_store: bool = False,
    fp8_2buff: bool = False,
    swa_rope_cache: Tensor | None = None,
    k_nope_out: Tensor | None = None,
    k_rope_out: Tensor | None = None,
    q_rope_out: Tensor | None = None,
) -> Tensor:
    """Normalise and rotate Q and the one shared KV head, and optionally write KV to the sliding-window cache.

    `kv` is `[T, D]`. `q` is `[T, H * D]`, or `[S, T, H * D]` partial sums that are added first. Each head becomes
    rms(x) · weight, with its own eps and `[D]` weight (None for ones); then its last R = `rope_head_dim` features turn
    in adjacent pairs, by `cos_cache` and `sin_cache` (`[P, R/2]` or `[P, 1, 1, R/2]`) at `positions [T]`.
    KV's result overwrites `kv`. Q's is returned in `q_out [T, H, D]`, which if None is allocated in `dtype`.

    With `swa_cache` and `swa_loc [T]`, each token whose slot is not negative is also cached. Slots are distinct.

    - With `bf16_store` the cache is float `[slots, D]`.
    - Otherwise D is 512, R is 64, and the cache is uint8 `[pages, at least 584 n]` with n = `swa_page_size`. Place i of
      a page has 448 e4m3 codes and 64 bf16 rotated features from byte 576 i, and from byte 576 n + 8 i one byte
      e + 127 for each 64 codes, whose scale is 2^e with e = ceil(log2(max(max |v|, 1e-8) / 448)).

    `fp8_2buff`, the two-pool format, raises NotImplementedError. The last four arguments belong to it: leave them None.
    """
    tokens, dim = kv.shape
    cos, sin = (table[positions.long()].flatten(1) for table in (cos_cache, sin_cache))

    def prepared(x: Tensor, eps: float, weight: Tensor | None) -> Tensor:
        return rotate(rms(x, eps, weight), cos, sin, neox=False, first=dim - rope_head_dim)

    heads = q.shape[-1] // dim
    summed = widen(q).sum(0) if q.dim() == 3 else q
    queries = prepared(summed.unflatten(1, (heads, dim)), q_rms_eps, q_norm_weight)
    keys = prepared(kv[:, None], kv_rms_eps, kv_norm_weight)[:, 0]
    kv.copy_(keys)
    if swa_cache is not None and swa_loc is not None:
        live = swa_loc >= 0
        if bf16_store:
            swa_cache[swa_loc[live].long()] = keys[live].to(swa_cache.dtype)
        else:
            write_packed(swa_cache, swa_page_size, swa_loc[live].long(), kv[live, :CODES], keys[live, CODES:])
    return (q.new_empty(tokens, heads, dim, dtype=dtype) if q_out is None else q_out).copy_(queries)


def _stores(a: Arguments) -> bool:
    return a.swa_cache is not None and a.swa_loc is not None


def _check_cache(c: Checker, a: Arguments) -> None:
    c.tensor("swa_loc", "T", INDICES)
    if a.bf16_store:
        c.tensor("swa_cache", "slots D", FLOATS, written=True)
        return
    if c["D"] != CODES + ROTATED:
        fail("kv", f"{CODES + ROTATED} features, for the packed cache", c["D"])
    if c["R"] != ROTATED:
        fail("rope_head_dim", f"{ROTATED}, for the packed cache", c["R"])
    page_bytes = c.integer("swa_page_size", 1) * (TOKEN_BYTES + SCALE_BYTES)
    c.tensor("swa_cache", f"pages >={page_bytes}", torch.uint8, written=True)


def _check(a: Arguments) -> None:
    c = Checker(a)
    c.flags("bf16_store", "fp8_2buff")
    if a.fp8_2buff:
        raise NotImplementedError(f"{_NAME}: fp8_2buff: the two-pool format of AMD gfx95 is not implemented")
    c.unused("without fp8_2buff", "swa_rope_cache", "k_nope_out", "k_rope_out", "q_rope_out")
    c.together("swa_cache", "swa_loc")
    c.tensor("kv", "T D", FLOATS, written=True)
    q = c.tensor("q", "S T H*D" if c.tensor("q", None, FLOATS).dim() == 3 else "T H*D", FLOATS)
    if c["D"] < 1 or c["H*D"] < 1 or c["H*D"] % c["D"] or (q.dim() == 3 and c["S"] < 1):
        fail("q", f"at least one partial sum of whole heads of {c['D']}", f"shape {list(q.shape)}")
    c["H"] = c["H*D"] // c["D"]
    for side in ("q", "kv"):
        c.tensor(f"{side}_norm_weight", "D", FLOATS, optional=True)
        check_eps(c, f"{side}_rms_eps")
    check_rotary_dim(c, "rope_head_dim", c["D"])
    for name in ("cos_cache", "sin_cache"):
        c.tensor(name, "P 1 1 lanes" if c.tensor(name, None, FLOATS).dim() == 4 else "P lanes", FLOATS)
    c.tensor("positions", "T", INDICES)
    if c.tensor("q_out", "T H D", FLOATS, optional=True, written=True) is None and a.dtype not in FLOATS:
        fail("dtype", "a float dtype of at least 16 bits", a.dtype)
    if _stores(a):
        _check_cache(c, a)


def _check_values(a: Arguments) -> None:
    check_positions("positions", a.positions, a.cos_cache)
    if _stores(a):
        check_range("swa_loc", a.swa_loc, None, len(a.swa_cache) * (1 if a.bf16_store else a.swa_page_size) - 1)
        slots = a.swa_loc[a.swa_loc >= 0]
        if repeats := len(slots) - len(slots.unique()):
            fail("swa_loc", "distinct slots", f"{repeats} repeated")


def _returns(a: Arguments) -> Any:
    tokens, dim = a.kv.shape
    return given_or(a.q_out, NewTensor((tokens, a.q.shape[-1] // dim, dim), a.dtype))


SWA_STORE = register_op(
    Op(
        _NAME,
        fused_qk_norm_rope_swa_store,
        check=_check,
        check_values=_check_values,
        writes=("kv", "swa_cache", "q_out"),
        roles={"q": "q", "kv": "kv", "out": "q_out"},
        features=(
            Feature("packed_cache", lambda a: _stores(a) and not a.bf16_store, _NO_CACHE),
            Feature("row_cache", lambda a: _stores(a) and a.bf16_store, _NO_CACHE),
        ),
        returns=_returns,
        defined=lambda a: {"swa_cache": live_slots(a.swa_loc) if a.bf16_store and a.swa_loc is not None else NOWHERE},
        cases="kernelcat.ops.cache.cases.swa_store:CASES",
    )
)

register_triton(
    SWA_STORE,
    "cache.swa_store:swa_store",
    KERNEL_FLOATS,
    features={"packed_cache", "row_cache"},
    can_use=[
        Rule("a result narrower than float64", lambda a: a.q_out is not None or a.dtype in KERNEL_FLOATS),
        Rule("a cache narrower than float64", lambda a: not _stores(a) or a.swa_cache.dtype != torch.float64),
    ],
    description="Q, KV and the cache write in one launch, any strides",
    batch_invariant=True,
)
