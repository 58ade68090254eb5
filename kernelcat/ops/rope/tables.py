"""The ops that build RoPE tables. They run once for a model, so each has only its reference."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from kernelcat.ops.common.catalog import register_op
from kernelcat.ops.common.checks import Checker, fail
from kernelcat.ops.common.dtypes import FLOATS, widen, working_dtype
from kernelcat.ops.rope.config import read_settings
from kernelcat.ops.rope.contract import check_rotary_dim
from kernelcat.ops.rope.frequencies import frequencies, inverse_frequencies, yarn_kept
from kernelcat.registry.op import Arguments, Op


def _angles(length: int, per_position: Tensor, device: torch.device | str | None) -> Tensor:
    positions = torch.arange(length, device=device)
    return positions.to(per_position.dtype)[:, None] * per_position.to(positions.device)


def _table(
    length: int, per_position: Tensor, magnitude: float, dtype: torch.dtype, device: torch.device | str | None
) -> Tensor:
    angles = _angles(length, per_position, device)
    return torch.cat([angles.cos(), angles.sin()], 1).mul_(magnitude).to(dtype)


def build_rope_table(
    config: Any,
    *,
    length: int | None = None,
    layer_type: str | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
    layer_index: int | None = None,
) -> Tensor:
    """The `[length, R]` table of a Hugging Face model, for `apply_rope`: each row has R/2 cosines, then R/2 sines.

    It holds the values of transformers' or vLLM's rotary embedding, attention factor included, for the types default,
    linear, dynamic, ntk, yarn, llama3, longrope, proportional and axial. Any other type is an error, and so is a RoPE
    key that is unknown, misspelt, null or in conflict with another. What the config asks for and a table cannot hold,
    such as `llama_4_scaling_beta`, gives a `UserWarning`.

    Args:
        config: the path of a `config.json`, its parsed form or a config object, in old or new spellings. Of a
            multimodal one, the language model's part is read.
        length: positions in the table; by default the config's `max_position_embeddings`. It also fixes the base of
            dynamic scaling and LongRoPE's choice of factors, so keep one table for the life of a KV cache.
        layer_type: such as "sliding_attention", for a model whose types of layer have different tables.
        dtype: of the result. Angles are formed in fp32, or in float64 for a float64 table.
        device: by default PyTorch's default device. A table on "meta" has a method `remake(device)`, which gives its
            values; `kernelcat.layers.Rope` calls it in `to_empty`.
        layer_index: for a model whose tables differ from layer to layer.
    """
    # Checks are skipped for arguments that look like earlier ones, and one config object looks like another.
    layer = {"layer_type": layer_type, "layer_index": layer_index}
    BUILD_TABLE.enforce(_check_table, Arguments(config=config, length=length, dtype=dtype, **layer))
    rope = read_settings(config, layer_type, layer_index)
    for notice in rope.notices:
        warnings.warn(f"{BUILD_TABLE.name}: {notice}", UserWarning, stacklevel=2)
    length = rope.max_length if length is None else int(length)
    per_position, magnitude = frequencies(rope, length, working_dtype(torch.empty(0, dtype=dtype, device="cpu")))
    make = functools.partial(_table, length, per_position, magnitude, dtype)
    table = make(device)
    if table.is_meta:
        table.remake = make  # type: ignore[attr-defined]
    return table


def precompute_freqs_cis(
    dim: int, seqlen: int, original_seq_len: int, base: float, factor: float, beta_fast: float, beta_slow: float
) -> Tensor:
    """DeepSeek-V4's table: a new complex64 `[seqlen, dim / 2]` of exp(i · p · f_j), on the default device.

    f_j is base^(-2j / dim). If `original_seq_len` is positive, YaRN divides the slow frequencies by `factor`, with a
    ramp between the lanes that make `beta_fast` and `beta_slow` turns in that length; otherwise those three arguments
    are ignored. There is no attention factor. f_j and p · f_j are rounded to fp32, as in the model.
    """
    per_position = 1 / inverse_frequencies(dim, base, torch.float32)
    if original_seq_len > 0:
        kept = yarn_kept(dim, base, original_seq_len, (beta_fast, beta_slow), True, torch.float32)
        per_position = per_position / factor * (1 - kept) + per_position * kept
    angles = widen(_angles(seqlen, per_position, None))
    return torch.complex(angles.cos(), angles.sin()).to(torch.complex64)


def _check_table(a: Arguments) -> None:
    if not isinstance(a.layer_type, (str, type(None))):
        fail("layer_type", "a string or None", repr(a.layer_type))
    rope = read_settings(a.config, a.layer_type, Checker(a).integer("layer_index", 0, optional=True))
    if Checker(a).integer("length", 0, optional=True) is None and rope.max_length is None:
        fail("length", "an integer, since the config has no max_position_embeddings", None)
    if a.dtype not in FLOATS:
        fail("dtype", "a float dtype of at least 16 bits", a.dtype)


def _check_freqs_cis(a: Arguments) -> None:
    c = Checker(a)
    check_rotary_dim(c, "dim")
    c.integer("seqlen", 0)
    stretched = c.number("original_seq_len") > 0
    for name in ("base", "factor", "beta_fast", "beta_slow") if stretched else ("base",):
        if c.number(name) <= 0:
            fail(name, "a positive number", c.value(name))
    if stretched and a.base == 1:
        fail("base", "a number other than 1", a.base)


BUILD_TABLE = register_op(
    Op(
        "attention.build_rope_table",
        build_rope_table,
        check=_check_table,
        reference_batch_invariant=True,
        cases="kernelcat.ops.rope.cases.tables:TABLE",
    )
)

FREQS_CIS = register_op(
    Op(
        "attention.precompute_freqs_cis",
        precompute_freqs_cis,
        check=_check_freqs_cis,
        reference_batch_invariant=True,
        cases="kernelcat.ops.rope.cases.tables:FREQS_CIS",
    )
)
