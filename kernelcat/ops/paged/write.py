"""attention.write_paged_kv: everything between the QKV projection and paged attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.dtypes import KERNEL_FLOATS, widen
from kernelcat.ops.common.regions import as_bits, live_slots
from kernelcat.ops.common.specs import register_triton
from kernelcat.ops.paged.addressing import by_token
from kernelcat.ops.paged.pools import POOLS
from kernelcat.ops.paged.quantised import FORMATS, Scale, encode
from kernelcat.ops.paged.results import value_dim
from kernelcat.ops.paged.write_contract import FEATURES, check, check_values
from kernelcat.ops.rope import formula
from kernelcat.registry.op import Arguments, Op
from kernelcat.registry.results import NewTensor


def write_paged_kv(
    qkv: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    kv_layout: str = "NHD",
    bias: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    norm_eps: float = 1e-6,
    positions: Tensor | None = None,
    cos_sin: Tensor | None = None,
    is_neox: bool = True,
    rotate_last: bool = False,
    mrope_section: Sequence[int] | None = None,
    mrope_interleaved: bool = False,
    mrope_axis_map: Tensor | None = None,
    q_scale: float | Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    k_block_scales: Tensor | None = None,
    v_block_scales: Tensor | None = None,
    v_norm: Tensor | None = None,
    q_temperature: float = 0.0,
    temperature_length: int = 1,
    temperature_offset: int = 0,
) -> Tensor:
    """Prepare T tokens' queries, keys and values, store the keys and values, and return new queries `[T, Hq, D]`.

    `qkv [T, (Hq + Hkv) * D + Hkv * Dv]` holds each token's query heads, then its keys, then its values; Hq may be 0. If
    `k [T, Hkv, D]` and `v [T, Hkv, Dv]` are given, `qkv` is the queries alone, `[T, Hq, any width]`, or None. All
    strides are free. The caches, their formats and their scales are those of `paged_attention`. Where the values are a
    view of the keys, as in MLA, `v_cache` is None and there are no values to pass.

    Each head goes through these steps in fp32, and is rounded once:
    1. `bias`, laid out like a row of the packed `qkv`, is added.
    2. With `q_norm`, `k_norm` or `v_norm [N]`, its first N features become
       `x / sqrt(mean(x * x) + norm_eps) * weight`. `norm_eps` does nothing without those weights.
    3. With `cos_sin [rows, R]`, a table as for `apply_rope`, the first R features of queries and keys turn by the row
       `positions [T]`. `rotate_last` turns the last R instead.
       Multimodal positions are `[3, T]`. Pair j then follows the row `mrope_axis_map[j]`, or the one that
       `mrope_section` and `mrope_interleaved` give it, as in `triton_mrope_fused`.
    4. With a `q_temperature`, the query at position p of `positions [T]` is multiplied by
       `1 + q_temperature * log(1 + (p + temperature_offset) // temperature_length)`. Llama 4's offset is 1, and
       Mistral's 0. It needs no `cos_sin`.
    5. It is divided by `q_scale`, `k_scale` or `v_scale`, which an int8 cache needs. A `q_scale` also makes the
       queries e4m3.

    Token t goes to row `slots[t] % page` of the page `slots[t] // page`. A negative slot stores nothing, though the
    token's queries are still returned and its position must be valid. `slots` may have fewer than T entries, and the
    further tokens are then such padding. Where tokens share a slot, its contents are unspecified.
    """
    a = Arguments(**locals())
    queries, keys, values = _split(a)
    stored = slots >= 0
    page_size = by_token(k_cache, kv_layout).shape[1]
    at = slots[stored].long() // page_size, slots[stored].long() % page_size

    def store(x: Tensor, cache: Tensor, scale: Scale, block_scales: Tensor | None) -> None:
        encoded = _encoded(x[: len(slots)][stored], cache.dtype, scale, dtype)
        for pool, rows in zip((cache, block_scales), encoded, strict=True):
            if pool is not None and rows is not None:
                as_bits(by_token(pool, kv_layout))[at] = as_bits(rows)

    dtype = (a.qkv if k is None else k).dtype
    keys = _normed(keys, k_norm, norm_eps)
    store(_rotated(a, keys), k_cache, k_scale, k_block_scales)
    if v_cache is not None:
        store(_normed(values, v_norm, norm_eps), v_cache, v_scale, v_block_scales)
    queries = _rotated(a, _normed(queries, q_norm, norm_eps))
    if q_temperature and positions is not None:
        laps = (positions.long() + temperature_offset) // temperature_length
        queries = queries * (1 + q_temperature * laps.to(queries.dtype).log1p())[:, None, None]
    return _encoded(queries, dtype if q_scale is None else torch.float8_e4m3fn, q_scale, dtype)[0].contiguous()


def _shapes(a: Arguments) -> tuple[Any, ...]:
    """The heads and the width of the queries, the keys and the values."""
    kv_heads, k_dim = a.k_cache.shape[1 if a.kv_layout == "HND" else 2], value_dim(a.k_cache)
    v_dim = 0 if a.v_cache is None else value_dim(a.v_cache)
    if a.k is None:
        q_shape = (a.qkv.shape[1] - kv_heads * v_dim) // k_dim - kv_heads, k_dim
    else:
        q_shape = (0, k_dim) if a.qkv is None else a.qkv.shape[1:]
    return q_shape, (kv_heads, k_dim), (kv_heads, v_dim)


def _returns(a: Arguments) -> NewTensor:
    given = a.qkv if a.k is None else a.k
    return NewTensor((given.shape[0], *_shapes(a)[0]), given.dtype if a.q_scale is None else torch.float8_e4m3fn)


def _split(a: Arguments) -> list[Tensor]:
    """The queries, keys and values with their bias, `[T, heads, width]` in the working dtype."""
    packed = a.qkv if a.k is None else torch.cat([x.flatten(1) for x in (a.qkv, a.k, a.v) if x is not None], 1)
    packed = widen(packed).clone()
    if a.bias is not None:
        packed += a.bias
    shapes = _shapes(a)
    parts = packed.split([heads * dim for heads, dim in shapes], 1)
    return [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]


def _normed(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if weight is None:
        return x
    return torch.cat([formula.rms(x[..., : len(weight)], eps, weight), x[..., len(weight) :]], -1)


def _rotated(a: Arguments, x: Tensor) -> Tensor:
    if a.cos_sin is None:
        return x
    axes, turning = a.mrope_axis_map, a.cos_sin.shape[1]
    if a.mrope_section is not None:
        axes = formula.sectioned_axes(a.mrope_section, a.mrope_interleaved, turning // 2, x.device)
    first = x.shape[2] - turning if a.rotate_last else 0
    return formula.rotate(x, *formula.cos_sin(a.cos_sin, a.positions, axes), a.is_neox, first)


def _encoded(x: Tensor, dtype: torch.dtype, scale: Scale, given: torch.dtype) -> tuple[Tensor, Tensor | None]:
    if scale is not None:
        # Divided in the precision of the data even as the oracle, since the quotient's rounding settles ties in fp8.
        x = x.to(torch.promote_types(given, torch.float32))
        x = x / (scale.to(x.dtype).reshape(-1, 1) if isinstance(scale, Tensor) else x.new_full((1,), scale))
    return encode(x, dtype)


def _written_rows(a: Arguments) -> dict[str, Any]:
    slots, page_size = live_slots(a.slots), by_token(a.k_cache, a.kv_layout).shape[1]
    heads = (slice(None),) if a.kv_layout == "HND" else ()
    return dict.fromkeys(POOLS, (slots // page_size, *heads, slots % page_size))


WRITE_PAGED_KV = register_op(
    Op(
        "attention.write_paged_kv",
        write_paged_kv,
        check=check,
        check_values=check_values,
        writes=POOLS,
        roles={"q": "qkv", "k": "k", "kv": "k_cache"},
        features=FEATURES,
        returns=_returns,
        defined=_written_rows,
        cases="kernelcat.ops.paged.cases.write:CASES",
    )
)

register_triton(
    WRITE_PAGED_KV,
    "cache.write_qkv:write_paged_kv",
    KERNEL_FLOATS,
    {"kv": (*KERNEL_FLOATS, *FORMATS)},
    features={"bias", "qk_norm", "v_norm", "rope", "adjacent_pairs", "rotate_last", "mrope", "temperature"}
    | {"fp8_queries", "kv_scales"},
    description="Every step in one launch, any strides",
    batch_invariant=True,
)
