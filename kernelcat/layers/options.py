"""The keywords of the attention ops that a layer passes on, and what each needs of the heads and the positions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

# Those that depend on where a key stands in its request, with the value that turns each off.
_POSITIONAL = {
    "window_left": -1,
    "window_right": -1,
    "key_bounds": None,
    "chunk_size": 0,
    "sink_tokens": 0,
    "block_sparse": None,
    "custom_mask": None,
    "logn_length": 0,
    "alibi_slopes": None,
    "relative_bias": None,
    "relative_max_distance": 0,
    "cache_indirection": None,
}
_FROM_STEP = {"position_offsets": None, "tree_mask": None, "cache_capacity": 0}
_OFFERED = ("causal", "logit_cap", "sinks", *_POSITIONAL)
_BY_HEAD = ("sinks", "alibi_slopes", "relative_bias", "custom_mask")


def positional(options: Mapping[str, Any]) -> list[str]:
    """The names of the options in use that depend on the keys' positions."""
    given = [(name, options[name], off) for name, off in (_POSITIONAL | _FROM_STEP).items() if name in options]
    return [name for name, value, off in given if (value is not None if off is None else value != off)]


def refuse_positional(options: Mapping[str, Any], situation: str) -> None:
    if names := positional(options):
        raise ValueError(f"{', '.join(names)}: cannot be honoured {situation}")


def for_heads(options: Mapping[str, Any], heads: range, total: int) -> dict[str, Any]:
    """A user's options for a layer of `total` heads, cut down to `heads`."""
    own = dict(options)
    for name, value in options.items():
        if name not in _OFFERED:
            raise TypeError(f"unknown option {name!r}; the options are {', '.join(_OFFERED)}")
        if name in _BY_HEAD and isinstance(value, Tensor):
            if name == "custom_mask" and value.dim() != 4:
                expected = "shape [requests or 1, heads or 1, queries, keys]"
                raise ValueError(f"custom_mask: expected {expected}, got {list(value.shape)}")
            axis = 1 if value.dim() == 4 else 0
            if value.dim() and value.shape[axis] == total:
                own[name] = value.narrow(axis, heads.start, len(heads))
            elif not (axis and value.shape[axis] == 1):
                raise ValueError(f"{name}: expected all {total} heads on axis {axis}, got shape {list(value.shape)}")
        if name == "block_sparse" and value is not None and len(heads) != total and value[-1]:
            raise ValueError(f"block_sparse: expected a head_step of 0 where the heads are divided, got {value[-1]}")
    return own
