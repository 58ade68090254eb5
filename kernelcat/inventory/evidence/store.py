"""The stored results of `compile` and `verify`: those that ship in the package, and the user's own.

A folder has one file for each card and command, such as `sm86.compile.json`, with one line for each spec and each
version of its compiler or library.
"""

from __future__ import annotations

import json
import os
import sys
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
from kernelcat.registry.spec import KernelBackend, KernelSpec

VERSION = 2
SHIPPED = Path(__file__).with_name("results")

Command = Literal["compile", "verify", "stand-in"]
"""The last is `verify --as`, whose results are filed under the card that it names."""


class Evidence(NamedTuple):
    """How one spec fared on one card, with one version of what it needs.

    Attributes:
        source: the spec's fingerprint at the time.
        cases: how many cases were compiled or run.
        setting: the versions, and the name of the card that really ran it.
        kernels: for `compile`, by each kernel's key: its name, shared bytes, registers, spills and tensor columns.
        versions: such as "triton 3.6.0". A new result replaces only the one that has the same.
    """

    source: str
    ok: bool
    cases: int
    setting: str
    kernels: Mapping[str, list[Any]] | None = None
    versions: str = ""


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


def versions(spec: KernelSpec) -> str:
    """The installed packages that the spec requires, as "triton 3.6.0". Of a Triton kernel, only Triton counts."""
    if spec.backend is KernelBackend.TRITON and (triton := sys.modules.get("triton")):
        return f"triton {triton.__version__}"  # the one that ran, if there are several
    names = (Requirement(text).name for text in spec.requires)
    return ", ".join(f"{name} {found.version}" for name in names for found in list(distributions(name=name))[:1])


def own_folder() -> Path:
    """Where `--record` writes."""
    if folder := os.environ.get("KERNELCAT_EVIDENCE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "kernelcat", "evidence").expanduser()


def _from_version_1(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """It kept one result for each spec, with a setting such as "Triton 3.6.0" or "CARD, torch 2.11.0, triton 3.6.0"."""
    parts = fields["setting"].replace("Triton ", "triton ").split(", ")
    packages = parts[next((place + 1 for place, part in enumerate(parts) if part.startswith("torch ")), 0) :]
    triton = [package for package in packages if package.startswith("triton ")]
    return [fields | {"versions": ", ".join(triton or packages)}]


def _record(name: str, fields: dict[str, Any]) -> Evidence:
    record = Evidence(**{field: value for field, value in fields.items() if field in Evidence._fields})
    kernels = [list(map(type, kernel)) for kernel in (record.kernels or {}).values()]
    plain = list(map(type, (*record[:4], record.versions)))
    if plain != [str, bool, int, str, str] or any(kernel != [str, *[int] * 4] for kernel in kernels):
        raise ValueError(f"the entry of {name} has a field of the wrong type")
    return record


def _parse(path: Path) -> dict[str, list[Evidence]]:
    """Raises ValueError if the file is damaged or from a later release. Unknown fields are ignored."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        if content["version"] not in (1, VERSION):
            raise ValueError(f"its version is {content['version']!r}, and this release reads 1 and {VERSION}")
        specs = content["specs"]
        if content["version"] == 1:
            specs = {name: _from_version_1(fields) for name, fields in specs.items()}
        return {name: [_record(name, fields) for fields in entries] for name, entries in specs.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} cannot be read as evidence: {cause(error)}") from None


def load(folders: Iterable[Path], command: Command) -> dict[str, dict[str, list[Evidence]]]:
    """By card and spec name, the records in their folders' order. An unreadable file is skipped, with a warning."""
    found: dict[str, dict[str, list[Evidence]]] = {}
    for path in (path for folder in folders for path in sorted(folder.glob(f"*.{command}.json"))):
        try:
            for name, records in _parse(path).items():
                found.setdefault(path.name.partition(".")[0], {}).setdefault(name, []).extend(records)
        except ValueError as error:
            warnings.warn(str(error), stacklevel=2)
    return found


def _lines(name: str, records: Iterable[Evidence]) -> str:
    ordered = sorted(records, key=lambda record: record.versions)
    entries = ({field: value for field, value in record._asdict().items() if value is not None} for record in ordered)
    return f"{json.dumps(name)}:[" + ",\n ".join(json.dumps(entry, separators=(",", ":")) for entry in entries) + "]"


def save(command: Command, card: str, records: Mapping[str, Evidence]) -> Path:
    """Add records to the user's own, by spec name, beside those of other versions. Processes may do so at once."""
    path = own_folder() / f"{card}.{command}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".lock")):
        merged = _parse(path) if path.exists() else {}
        for name, record in records.items():
            merged[name] = [*(old for old in merged.get(name, ()) if old.versions != record.versions), record]
        body = ",\n".join(_lines(name, merged[name]) for name in sorted(merged))
        with replacing(path) as file:
            file.write(f'{{"version":{VERSION},"specs":{{\n{body}\n}}}}\n'.encode())
    return path
