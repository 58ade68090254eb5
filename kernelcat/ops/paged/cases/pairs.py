"""A small set of cases in which every two options that can meet do."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from kernelcat.ops.paged.cases.options import ALTERNATIVES, MASKS, MEANINGLESS, NEEDS

_MOST_MASKS = 4
_APART = {frozenset(pair) for group in (*ALTERNATIVES, *MEANINGLESS) for pair in itertools.combinations(group, 2)}


def _with(chosen: Sequence[str], name: str) -> list[str] | None:
    """`chosen`, `name` and what that needs; None if they cannot meet, or have too many masks."""
    if name in chosen:
        return list(chosen)
    if any(frozenset((name, other)) in _APART for other in chosen):
        return None
    joined, needs = [*chosen, name], NEEDS.get(name, ())
    if sum(option in MASKS for option in joined) > _MOST_MASKS:
        return None
    if not needs or set(needs) & set(chosen):
        return joined
    return next(filter(None, (_with(joined, needed) for needed in needs)), None)


def covering(options: Collection[str], most: int) -> list[list[str]]:
    """Greedily, groups of at most `most` options. More at once would leave few keys visible."""
    unmet = {a: [b for b in options if a != b and frozenset((a, b)) not in _APART] for a in options}

    def gain(group: list[str]) -> int:
        return sum(b in unmet[a] for a, b in itertools.combinations(group, 2))

    groups = []
    while unmet[first := max(options, key=lambda name: len(unmet[name]))]:
        pair = sorted((first, unmet[first][0]), key=lambda name: name in NEEDS)
        group = _with(_with([], pair[0]) or [], pair[1])
        assert group is not None
        while True:
            larger = (_with(group, name) for name in options if any(other in unmet[name] for other in group))
            best = max((g for g in larger if g and len(group) < len(g) <= most), key=gain, default=None)
            if best is None:
                break
            group = best
        groups.append(group)
        for name in group:
            unmet[name] = [other for other in unmet[name] if other not in group]
    return groups


def parameters(options: Mapping[str, Mapping[str, Any]], group: Collection[str]) -> dict[str, Any]:
    """The parameters of a case with the options `group`."""
    chosen = [option for name, option in options.items() if name in group]
    merged = {name: value for option in chosen for name, value in option.items()}
    return merged | {"uses": tuple(name for option in chosen for name in option.get("uses", ()))}


def _requests(group: Collection[str]) -> tuple[tuple[int, int], ...]:
    """(keys, queries) of drafts, a decode, an empty request, a chunk of prefill, a graph's padding, and a prompt.

    Where it may, the last has more queries than keys.
    """
    return (75, 7), (51, 1), (20, 0), (23, 14), (0, 1), (5 if "position_offsets" in group else 3, 5)


def cases(options: Mapping[str, Mapping[str, Any]], most: int, turns: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The covering cases by name, each with the next of `turns` for the parameters that are no options."""
    found = {}
    for number, (group, turn) in enumerate(zip(covering(options, most), itertools.cycle(turns))):
        if "swizzled_nvfp4" in group and "layout" in turn:  # such an output is a matrix of tokens
            turn = {**turn, "layout": "NHD"}
        found[f"pairs_{number:02}"] = {
            "requests": _requests(group),
            "spare_rows": 1,
            **turn,
            **parameters(options, group),
        }
    return found
