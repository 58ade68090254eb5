"""The sentences under a table, which say what did not run, what differed, and why."""

from __future__ import annotations

import re
from collections.abc import Sequence

from benchmarks.results import INVARIANT, NO_RESULT, NOT_BUILT, NOT_COMPARED, OURS, Measurement

_NOT_FOUND, _NOT_BUILT = "ModuleNotFoundError: ", f"RuntimeError: {NOT_BUILT}"
# How a note starts if the peer's kernel was not on the machine, which is no fault of the peer's.
ABSENT = _NOT_FOUND, _NOT_BUILT
# More cases are only counted, if they are all that the op has in the table.
_MOST_NAMED = 3


def _event(m: Measurement) -> tuple[str, str] | None:
    """The words before and after the cases, or None if all went well."""
    note = m.note.rstrip(".")
    if not note:
        return ("ran the PyTorch reference", "") if m.kernel == "reference" else None
    if note.startswith(_NOT_BUILT):
        return "did not run", ", because its module was not built and compiling was turned off"
    if note.startswith(_NOT_FOUND):
        return "did not run", f", because it is not installed: {note.removeprefix(_NOT_FOUND)}"
    if not m.seconds:
        return "failed", f": {note}"
    if note == NO_RESULT:
        return "was timed", ", but has no result to compare with ours"
    if note.startswith(NOT_COMPARED):
        return "was timed", f", but {note}"
    return "is wrong" if m.peer == OURS else "disagrees with us", ": " + re.sub(r"\breturn ", "the result ", note)


def _places(some: Sequence[Measurement], every: Sequence[Measurement]) -> str:
    places = []
    for op in dict.fromkeys(m.op for m in some):
        cases = [m.case for m in some if m.op == op]
        is_whole = len(cases) > _MOST_NAMED and set(cases) == {m.case for m in every if m.op == op}
        named = f"all {len(cases)} cases" if is_whole else ", ".join(cases)
        places.append(f"`{op.removeprefix('attention.')}` ({named})")
    return " and ".join(filter(None, (", ".join(places[:-1]), places[-1])))


def sentences(measurements: Sequence[Measurement]) -> list[str]:
    """One for each peer and cause. Those about our own calls come first."""
    groups: dict[tuple[str, str, str, str], list[Measurement]] = {}
    for m in sorted(measurements, key=lambda m: (m.peer != OURS, m.peer != INVARIANT, m.peer)):
        if event := _event(m):
            groups.setdefault((m.peer, m.variant, *event), []).append(m)
    lines = []
    for (peer, variant, verb, sequel), group in groups.items():
        who = (f"The {peer} mode" if peer == INVARIANT else peer) + (f" ({variant})" if variant else "")
        lines.append(f"{who} {verb} on {_places(group, measurements)}{sequel}.")
    return lines
