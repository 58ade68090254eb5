"""Sizes that steps share.

A handle checks and records a call with new sizes, which takes about a millisecond, and replays one that it knows. So
the backends round up the sizes that are only bounds.
"""

from __future__ import annotations


def round_up(size: int, bits: int) -> int:
    """To a positive number with `bits` significant bits: 1 gives a power of 2, and 3 adds at most a quarter."""
    unit = 1 << max(int(size).bit_length() - bits, 0)
    return max(-(-size // unit) * unit, 1)
