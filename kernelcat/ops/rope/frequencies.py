"""The angle per position of each RoPE lane, under each way of stretching a model's context.

At position 100000 the last bit of an fp32 frequency is worth up to 0.01 rad, so each formula keeps the order of
operations that the models run with.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from kernelcat.ops.rope.config import RopeSettings


def inverse_frequencies(dim: int, base: float, dtype: torch.dtype) -> Tensor:
    """base^(2j / dim), the positions that lane j takes to turn by one radian."""
    return base ** (torch.arange(0, dim, 2, dtype=dtype, device="cpu") / dim)


def yarn_kept(
    dim: int, base: float, length: float, betas: tuple[float, float], truncate: bool, dtype: torch.dtype
) -> Tensor:
    """The share of its own frequency that YaRN leaves each lane.

    It falls from 1 to 0 between the lanes that make `betas` (fast, slow) whole turns in the original `length`.
    """
    low, high = (dim * math.log(length / (turns * 2 * math.pi)) / (2 * math.log(base)) for turns in betas)
    if truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dim - 1)
    span = (high + 0.001 if high == low else high) - low
    return 1 - ((torch.arange(dim // 2, dtype=dtype, device="cpu") - low) / span).clamp(0, 1)


def _stretch(rope: RopeSettings) -> float:
    return rope.parameters["factor"] if "factor" in rope.parameters else rope.max_length / rope.original_length


def _yarn(rope: RopeSettings, dtype: torch.dtype) -> tuple[Tensor, float]:
    given, factor = rope.parameters, _stretch(rope)
    betas = given.get("beta_fast", 32), given.get("beta_slow", 1)
    kept = yarn_kept(rope.dim, rope.base, rope.original_length, betas, given.get("truncate", True), dtype)
    slowness = inverse_frequencies(rope.dim, rope.base, dtype)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    # Plain YaRN heeds the two weights only as a pair. DeepSeek's variant heeds each.
    weighted = given.get("is_deepseek") or (given.get("mscale") and given.get("mscale_all_dim"))
    magnitude = gain(given.get("mscale", 1)) / gain(given.get("mscale_all_dim", 0)) if weighted else gain(1)
    return 1 / (factor * slowness) * (1 - kept) + 1 / slowness * kept, given.get("attention_factor", magnitude)


def _llama3(rope: RopeSettings, plain: Tensor) -> Tensor:
    factor, low, high = (rope.parameters[name] for name in ("factor", "low_freq_factor", "high_freq_factor"))
    turns = rope.original_length / (2 * math.pi / plain)
    kept = ((turns - low) / (high - low)).clamp(0, 1) if high > low else (turns >= high).to(plain.dtype)
    return (1 - kept) * plain / factor + kept * plain


def _longrope(rope: RopeSettings, length: int, dtype: torch.dtype) -> tuple[Tensor, float]:
    given, reach = rope.parameters, "long" if length > rope.original_length else "short"
    factors = given[f"{reach}_factor"]
    slowness = torch.tensor(factors, dtype=dtype, device="cpu") * inverse_frequencies(rope.dim, rope.base, dtype)
    magnitude = math.sqrt(1 + math.log(max(_stretch(rope), 1)) / math.log(rope.original_length))
    return 1 / slowness, given.get(f"{reach}_mscale", given.get("attention_factor", magnitude))


def _dynamic_base(rope: RopeSettings, length: int) -> float:
    given = rope.parameters
    if "alpha" in given:
        growth = given["alpha"]
    else:
        trained = given.get("max_trained_positions", rope.max_length)
        growth = given["factor"] * length / trained - (given["factor"] - 1) if length > trained else 1
    return rope.base * growth ** (rope.dim / (rope.dim - 2))


def _ntk(rope: RopeSettings, dtype: torch.dtype) -> Tensor:
    """Lane j is slowed by the factor to the power ((j + 1) / lanes) ** mixed_b, where `mixed_b` is 1 by default."""
    factor, lanes = rope.parameters["factor"], rope.dim // 2
    if (power := rope.parameters.get("mixed_b")) is None:
        return 1 / inverse_frequencies(rope.dim, rope.base * factor, dtype) / factor ** (1 / lanes)
    rate = torch.tensor(factor, dtype=dtype, device="cpu").log() / lanes**power
    slowing = (rate * torch.arange(1, lanes + 1, dtype=dtype, device="cpu") ** power).exp()
    return 1 / inverse_frequencies(rope.dim, rope.base, dtype) / slowing


def frequencies(rope: RopeSettings, length: int, dtype: torch.dtype) -> tuple[Tensor, float]:
    """Radians a position for each lane, on the CPU, and the factor on cos and sin, for a table of `length` rows."""
    if rope.kind == "yarn":
        return _yarn(rope, dtype)
    if rope.kind == "longrope":
        return _longrope(rope, length, dtype)
    if rope.kind == "ntk":
        return _ntk(rope, dtype), 1.0
    base = _dynamic_base(rope, length) if rope.kind == "dynamic" else rope.base
    plain = 1 / inverse_frequencies(rope.dim, base, dtype)
    if rope.kind == "llama3":
        return _llama3(rope, plain), 1.0
    if rope.kind == "proportional":
        plain[rope.parameters["turning"] :] = 0
    if rope.parameters.get("alternating"):  # Pixtral gives the even lanes to the rows, and the odd ones to the columns.
        plain = torch.cat([plain[0::2], plain[1::2]])
    return plain / rope.parameters.get("factor", 1) if rope.kind in ("linear", "proportional") else plain, 1.0
