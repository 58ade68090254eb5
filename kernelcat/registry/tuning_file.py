"""The tuning file: JSON that `kernelcat tune` writes, and that people edit."""

from __future__ import annotations

import difflib
import json
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from kernelcat.registry.device import Device
from kernelcat.registry.files import replacing
from kernelcat.registry.op import BUILT_IN_PREFIX
from kernelcat.registry.tuning import Entry, Tuning

FORMAT, VERSION = "kernelcat tuning", 1
_REQUIRED, _OPTIONAL = ("op", "prefer"), ("dtypes", "features", "sizes")
# Comments and trailing commas, outside strings. No library that comes with PyTorch reads them, and a checkout must run
# without others.
_HAND_EDITS = [re.compile(rf'("(?:[^"\\\n]|\\.)*")|{extra}') for extra in (r"(?://|#)[^\r\n]*", r",(?=\s*[]}])")]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f'"{key}" appears twice in one object')
        fields[key] = value
    return fields


def _fields(value: Any, required: Collection[str], optional: Collection[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"expected an object in braces, got {json.dumps(value)[:40]}")
    for key in value:
        # Any other key is a note, but a misspelt one would silently change what the file says.
        close = difflib.get_close_matches(key.lower(), [*required, *optional], 1, 0.8)
        if close and close[0] != key and close[0] not in value:
            raise ValueError(f'unknown key "{key}"; did you mean "{close[0]}"?')
    for key in required:
        if value.get(key) is None:
            raise ValueError(f'"{key}" is missing')
    return value


def _field(fields: dict[str, Any], key: str, convert: Callable[[Any], Any], expected: str) -> Any:
    try:
        return None if fields.get(key) is None else convert(fields[key])
    except (ValueError, TypeError, AttributeError, OverflowError):
        raise ValueError(f'"{key}": expected {expected}, got {json.dumps(fields[key])[:60]}') from None


def _word(value: Any) -> str:
    return value.strip()


def _words(value: Any) -> list[str]:
    if not isinstance(value, (str, list)):
        raise TypeError
    return [_word(word) for word in ([value] if isinstance(value, str) else value)]


def _whole(value: Any) -> int:
    if isinstance(value, bool) or float(value) != int(float(value)) or float(value) < 0:
        raise ValueError
    return int(float(value))


def _sizes(value: Any) -> dict[str, list[int]]:
    return {name: [_whole(size) for size in shape.copy()] for name, shape in value.items()}


def _dtypes(value: Any) -> dict[str, str]:
    return {role: _word(dtype).lower().removeprefix("torch.") for role, dtype in value.items()}


def _card(value: Any) -> str:
    word = str(value).strip().lower()
    # A generation that this release cannot describe can still be tuned.
    return word if re.fullmatch(r"sm\d+|gfx\w+|cpu", word) else Device.named(word).card


def _entry(place: int, value: Any) -> Entry:
    try:
        fields = _fields(value, _REQUIRED, _OPTIONAL)
        op = _field(fields, "op", _word, "an op's name")
        return Entry(
            op if "." in op else BUILT_IN_PREFIX + op,
            _field(fields, "prefer", _words, 'labels such as ["triton/portable"]'),
            _field(fields, "dtypes", _dtypes, 'dtypes by role, such as {"q": "bfloat16"}'),
            _field(fields, "features", _words, "a list of names"),
            _field(fields, "sizes", _sizes, 'shapes by argument, such as {"q": [64, 32, 128]}'),
            {key: note for key, note in fields.items() if key not in _REQUIRED + _OPTIONAL},
        )
    except ValueError as error:
        raise ValueError(f"entry {place}: {error}") from None


def _tuning(path: str, content: Any) -> Tuning:
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f'it lacks "format": "{FORMAT}"')
    version = _field(content, "version", _whole, "a whole number")
    if version not in (None, VERSION):
        raise ValueError(f"it has version {version}, and this release of kernelcat reads version {VERSION}")
    fields = _fields(content, ("format", "version", "card", "entries"), ("card_name",))
    if not isinstance(fields["entries"], list):
        raise ValueError('"entries": expected a list')
    entries = tuple(_entry(place, entry) for place, entry in enumerate(fields["entries"], 1))
    card = _field(fields, "card", _card, '"sm90", "gfx942" or the like')
    return Tuning(path, card, _field(fields, "card_name", _word, "a name") or "", entries)


def read(path: str | os.PathLike[str]) -> Tuning:
    """Raises a ValueError that names the file and its fault."""
    try:
        data = Path(path).expanduser().read_bytes()
        text = data.decode(json.detect_encoding(data), errors="replace")
        for extra in _HAND_EDITS:
            text = extra.sub(lambda match: match[1] or " ", text)
        return _tuning(str(path), json.loads(text, object_pairs_hook=_without_repeats))
    except OSError as error:
        raise ValueError(f"cannot read the tuning file {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot use the tuning file {path}: {error}") from None


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def write(tuning: Tuning) -> None:
    entries = [_given({key: getattr(e, key) for key in _REQUIRED + _OPTIONAL} | dict(e.notes)) for e in tuning.entries]
    head = {"format": FORMAT, "version": VERSION, "card": tuning.card, "card_name": tuning.card_name or None}
    with replacing(Path(tuning.path).expanduser()) as file:
        file.write(f"{json.dumps(_given(head) | {'entries': entries}, indent=2)}\n".encode())
