"""Inputs for the ops that build RoPE tables."""

from __future__ import annotations

from typing import Any

import torch

from kernelcat.ops.common.cases import Cases, Cost, Inputs, Malformed
from kernelcat.ops.rope.config import read_settings
from kernelcat.registry.op import Arguments


def build_table(
    make: Inputs,
    length: int = 40,
    head_dim: int = 16,
    dtype: torch.dtype = torch.float32,
    base: float = 500.0,
    **scaling: Any,
) -> dict[str, Any]:
    config = {"head_dim": head_dim, "max_position_embeddings": 32, "rope_theta": base, "rope_scaling": scaling}
    return {"config": config, "length": length, "dtype": dtype, "device": make.device}


def build_freqs_cis(make: Inputs, **changes: float) -> dict[str, Any]:
    plain = {"dim": 64, "seqlen": 48, "original_seq_len": 0, "base": 10000}
    return {**plain, "factor": 16, "beta_fast": 32, "beta_slow": 1, **changes}


def cost_of_table(a: Arguments) -> Cost:
    rope = read_settings(a.config, a.layer_type, a.layer_index)
    return Cost((a.length or rope.max_length) * rope.dim * a.dtype.itemsize)


_ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 24}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}

TABLE = Cases(
    build_table,
    tests={
        "default": {},
        "linear_bfloat16": {"type": "linear", "factor": 2.5, "dtype": torch.bfloat16},
        "dynamic": {"type": "dynamic", "factor": 2.0},
        "yarn": {"rope_type": "yarn", **_ORIGINAL},
        "llama3": {**_LLAMA3, **_ORIGINAL},
        "longrope": {"type": "su", "short_factor": [1.0] * 8, "long_factor": list(range(1, 9)), **_ORIGINAL},
        "ntk": {"rope_type": "ntk", "factor": 2.0},
        "proportional": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
        "no_positions": {"length": 0},
    },
    benchmarks={
        "llama3_1": {
            **_LLAMA3,
            "factor": 8.0,
            "original_max_position_embeddings": 8192,
            "base": 500000.0,
            "head_dim": 128,
            "length": 131072,
        }
    },
    cost=cost_of_table,
    malformed=(
        Malformed("config", lambda a: 7),
        Malformed("config", lambda a: a.config | {"rope_scaling": {"type": "cubic"}}, blames="cubic"),
        Malformed("config", lambda a: a.config | {"rope_scaling": {"type": "linear"}}, blames="factor"),
        Malformed("config", lambda a: a.config | {"rope_scaling": {"factor": 2.0}}, blames="factor"),
        Malformed("config", lambda a: a.config | {"rope_ratio": 500}, blames="rope_ratio"),
        Malformed("config", lambda a: a.config | {"head_dim": 15}, blames="head_dim"),
        Malformed("config", lambda a: a.config | {"rope_local_base_freq": 100.0}, blames="layer_type"),
        Malformed("config", lambda a: a.config | {"layer_rope_theta": [100.0, 500.0]}, blames="layer_index"),
        Malformed("config", lambda a: a.config | {"rope_theta": None}, blames="rope_theta"),
        Malformed("config", lambda a: a.config | {"head_dim": 32}, case="longrope", blames="short_factor"),
        Malformed("length", lambda a: -1),
        Malformed("dtype", lambda a: torch.int32),
    ),
)

FREQS_CIS = Cases(
    build_freqs_cis,
    tests={
        "plain": {},
        "yarn": {"original_seq_len": 65536, "base": 40000},
        "ramp_of_no_width": {"dim": 8, "original_seq_len": 6},
        "no_positions": {"seqlen": 0},
    },
    benchmarks={"deepseek_v4": {"seqlen": 65536, "original_seq_len": 65536, "base": 40000}},
    cost=lambda a: Cost(4 * a.seqlen * a.dim),
    malformed=(
        Malformed("dim", lambda a: 63),
        Malformed("seqlen", lambda a: 4.5),
        Malformed("base", lambda a: 0),
        Malformed("factor", lambda a: 0, case="yarn"),
        Malformed("beta_slow", lambda a: None, case="yarn"),
    ),
)
