"""The arguments that commands share, and how their words become ops, specs and devices."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, TypeVar

import torch
import typer

from kernelcat.inventory.evidence import store
from kernelcat.ops.common.catalog import CATALOG, describe
from kernelcat.registry.device import Device
from kernelcat.registry.op import Op
from kernelcat.registry.spec import KernelBackend, KernelSpec
from kernelcat.verification.machine import local_device

_T = TypeVar("_T")

PatternArgument = Annotated[
    str | None,
    typer.Argument(metavar="[PATTERN]", help="An op's name, part of one, or a glob. By default, every op."),
]
Backend = Annotated[str | None, typer.Option("--backend", metavar="NAME", help="Only triton, cuda or reference.")]
Sm = Annotated[
    str | None, typer.Option("--sm", metavar="SM", help="Answer for another device: 86, 90, h100, gfx942, cpu, ...")
]
CaseNames = Annotated[list[str] | None, typer.Option("--case", metavar="NAME", help="Only this case. Repeatable.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
RecordFlag = Annotated[bool, typer.Option("--record", help="Store the results, from which `list` grades the kernels.")]
Workers = Annotated[
    int | None,
    typer.Option(
        "--workers", "--jobs", "-j", min=1, metavar="N", help="Compilations at a time. By default, one a core."
    ),
]


class UsageError(Exception):
    """The command cannot do what was asked. Its message is all that the user sees."""


def parsed(parse: Callable[..., _T], *words: Any) -> _T:
    """`parse(*words)`, with a refusal blamed on the user's input."""
    try:
        return parse(*words)
    except (ValueError, LookupError) as error:
        raise UsageError(str(error)) from None


def unknown(what: str, word: str, known: Iterable[str]) -> UsageError:
    choices = ", ".join(dict.fromkeys(known))
    return UsageError(f"unknown {what} {word!r}; " + (f"use one of {choices}" if choices else "there are none"))


def backend_named(word: str | None) -> KernelBackend | None:
    return None if word is None else parsed(KernelBackend, word)


def matching_ops(pattern: str | None) -> list[Op]:
    return CATALOG.ops(pattern) or [parsed(CATALOG.op, pattern)]


def matching_specs(pattern: str | None, backend: str | None) -> dict[Op, list[KernelSpec]]:
    """Each matching op's specs, in the order tried."""
    wanted = backend_named(backend)
    found = {op: specs for op in matching_ops(pattern) if (specs := CATALOG.list_kernels(op.name, wanted))}
    if not found:
        raise UsageError(f"no op {f'that matches {pattern!r} ' if pattern else ''}has a {wanted} kernel")
    return found


def chosen_cases(available: dict[Op, list[str]], wanted: list[str] | None) -> dict[Op, list[str]]:
    """Narrow each op's case names to those that `--case` gives, leaving out the ops that have none of them."""
    if not wanted:
        return available
    known = [name for names in available.values() for name in names]
    for name in wanted:
        if name not in known:
            raise unknown("case", name, known)
    return {op: kept for op, names in available.items() if (kept := [name for name in names if name in wanted])}


def record(command: store.Command, card: str, records: Mapping[str, store.Evidence]) -> None:
    try:
        path = store.save(command, card, records)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot record: {error}; KERNELCAT_EVIDENCE names another folder") from None
    print(f"Recorded {len(records)} in {path}", file=sys.stderr)


def device_named(word: str | None) -> Device:
    """The device that `--sm` names, or this machine's."""
    return describe(torch.device(local_device())) if word is None else parsed(Device.named, word)
