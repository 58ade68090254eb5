"""The stored results of `compile` and `verify`: those that ship in the package, and the user's own.

A folder has one file for each card and command, such as `sm86.compile.json`, with one line for each spec.
"""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterable, Mapping
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, Literal, NamedTuple

from filelock import FileLock
from packaging.requirements import Requirement

from kernelcat.inventory.evidence.fingerprint import digest
from kernelcat.ops.slots import RELATIVE_BIAS
from kernelcat.registry.errors import cause
from kernelcat.registry.files import replacing
from kernelcat.registry.spec import KernelSpec

VERSION = 1
SHIPPED = Path(__file__).with_name("results")

Command = Literal["compile", "verify"]


class Evidence(NamedTuple):
    """How one spec fared on one card.

    Attributes:
        source: the spec's fingerprint at the time.
        cases: how many cases were compiled or run.
        setting: the versions, and the card's name if it was present.
        kernels: for `compile`, by each kernel's key: its name, shared bytes, registers, spills and tensor columns.
    """

    source: str
    ok: bool
    cases: int
    setting: str
    kernels: Mapping[str, list[Any]] | None = None


def name_of(spec: KernelSpec) -> str:
    return f"{spec.op} {spec.label}"


def code_of(spec: KernelSpec) -> list[str]:
    """The targets from which all the code that a spec runs is reached. A score mod comes as an argument."""
    return [target for target in (spec.target, spec.prepare, "score_mod" in spec.features and RELATIVE_BIAS) if target]


def fingerprint(spec: KernelSpec) -> str | None:
    """Changes with the code that the spec runs and with the calls that it takes. None if the code cannot be read."""
    signature = spec.format_signature
    roles = sorted((role, sorted(dtypes)) for role, dtypes in signature.roles.items())
    takes = sorted(signature.supported_dtypes), roles, sorted(spec.features), sorted(r.text for r in spec.can_use)
    return digest(code_of(spec), ascii(takes))


def versions(spec: KernelSpec) -> list[str]:
    """The installed packages that the spec requires, as "triton 3.6.0"."""
    names = (Requirement(text).name for text in spec.requires)
    return [f"{name} {found.version}" for name in names for found in list(distributions(name=name))[:1]]


def own_folder() -> Path:
    """Where `--record` writes."""
    if folder := os.environ.get("KERNELCAT_EVIDENCE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "kernelcat", "evidence").expanduser()


def _parse(path: Path) -> dict[str, Evidence]:
    """Raises ValueError if the file is damaged or from a later release. Unknown fields are ignored."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        if content["version"] != VERSION:
            raise ValueError(f"its version is {content['version']!r}, and this release reads {VERSION}")
        records = {
            name: Evidence(**{field: value for field, value in fields.items() if field in Evidence._fields})
            for name, fields in content["specs"].items()
        }
        for name, record in records.items():
            kernels = [list(map(type, kernel)) for kernel in (record.kernels or {}).values()]
            if list(map(type, record[:4])) != [str, bool, int, str] or any(k != [str, *[int] * 4] for k in kernels):
                raise ValueError(f"the entry of {name} has a field of the wrong type")
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} cannot be read as evidence: {cause(error)}") from None
    return records


def load(folders: Iterable[Path], command: Command) -> dict[str, dict[str, list[Evidence]]]:
    """By card and spec name, the records in their folders' order. An unreadable file is skipped, with a warning."""
    found: dict[str, dict[str, list[Evidence]]] = {}
    for path in (path for folder in folders for path in sorted(folder.glob(f"*.{command}.json"))):
        try:
            for name, record in _parse(path).items():
                found.setdefault(path.name.partition(".")[0], {}).setdefault(name, []).append(record)
        except ValueError as error:
            warnings.warn(str(error), stacklevel=2)
    return found


def save(command: Command, card: str, records: Mapping[str, Evidence]) -> Path:
    """Add records to the user's own, by spec name. Several processes may do so at once."""
    path = own_folder() / f"{card}.{command}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".lock")):
        merged = (_parse(path) if path.exists() else {}) | dict(records)
        lines = (
            json.dumps({name: {k: v for k, v in record._asdict().items() if v is not None}}, separators=(",", ":"))
            for name, record in sorted(merged.items())
        )
        body = ",\n".join(line[1:-1] for line in lines)
        with replacing(path) as file:
            file.write(f'{{"version":{VERSION},"specs":{{\n{body}\n}}}}\n'.encode())
    return path
