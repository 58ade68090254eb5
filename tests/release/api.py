"""The public API as plain data, and what counts as breaking it.

`python -m tests.release.api` adds to the snapshot what the user docs newly show, which makes it permanent. It refuses
to record a break. Whatever the docs do not show may change.
"""

import contextlib
import dataclasses
import enum
import importlib
import importlib.util
import inspect
import io
import json
import re
import sys
from pathlib import Path

import typer

import kernelcat
from kernelcat.inventory.cli.main import app, main
from tests.support import ROOT

SNAPSHOT = Path(__file__).with_name("api.json")
MODULES = ("kernelcat", "kernelcat.ops", "kernelcat.layers", "kernelcat.flash_attn", "kernelcat.testing")
_FOR_CONTRIBUTORS = ("internals.md",)
_SPECIAL = ("__call__", "__getitem__", "__len__", "__enter__")
_KINDS = {"POSITIONAL_ONLY": "/", "KEYWORD_ONLY": "*", "VAR_POSITIONAL": "...", "VAR_KEYWORD": "**"}


def parameters(function):
    """Each as "name" or "name=default", behind the mark of its kind if that is not the ordinary one."""

    def word(p):
        default = "" if p.default is p.empty else "=" + re.sub(r" at 0x\w+", "", repr(p.default))
        return _KINDS.get(p.kind.name, "") + p.name + default

    return [word(p) for p in inspect.signature(function).parameters.values() if p.name != "self"]


def _members(name, kind):
    ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith("kernelcat.")]
    members = {key: value for base in ours for key, value in vars(base).items()}
    if issubclass(kind, (BaseException, str, tuple)) or hasattr(kind, "forward"):
        yield from ((f"{name} is a {base.__name__}", None) for base in kind.__mro__[1:-1] if base not in ours)
    if dataclasses.is_dataclass(kind):
        yield from ((f"{name}.{f.name}", None) for f in dataclasses.fields(kind) if not f.name.startswith("_"))
    if issubclass(kind, enum.Enum):
        yield from ((f"{name}.{member.name} = {member.value!r}", None) for member in kind)
        return
    for key in members:
        if key in _SPECIAL or not key.startswith(("_", "test_", "pytest_")):
            value = getattr(kind, key, None)
            yield f"{name}.{key}", parameters(value) if inspect.isroutine(value) and callable(value) else None


def _made_by_users(value):
    """Whether it is a class with a constructor of ours that takes nothing private."""
    if not inspect.isclass(value) or issubclass(value, enum.Enum):
        return False
    ours = inspect.isfunction(value.__init__) or issubclass(value, tuple)
    return ours and not any(word.startswith("_") for word in parameters(value))


def _python():
    for module in map(importlib.import_module, filter(importlib.util.find_spec, MODULES)):
        for key in vars(module).get("__all__") or dir(module):
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            yield name, parameters(value) if inspect.isroutine(value) or _made_by_users(value) else None
            if inspect.isclass(value):
                yield from _members(name, value)
    if hasattr(kernelcat, "__version__"):
        yield "kernelcat.__version__", None
    yield from _members("handle", type(kernelcat.get_kernel("attention.merge_states")))


def _catalog():
    for spec in kernelcat.list_kernels():
        yield f"op {spec.op}", parameters(kernelcat.get_kernel(spec.op).op.reference)
        yield f"op {spec.op} has the spec {spec.label}", None


def _command_line():
    program = typer.main.get_command(app)
    yield from ((f"$ kernelcat {flag}", None) for p in program.params for flag in p.opts)
    for name, command in program.commands.items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        required = [f"*{p.opts[0]}" for p in command.params if p.required and p not in arguments]
        yield f"$ kernelcat {name}", [f"/{p.name}{'' if p.required else '=None'}" for p in arguments] + required
        for p in command.params:
            for flag in () if p in arguments else (*p.opts, *p.secondary_opts):
                yield f"$ kernelcat {name} {flag}{'' if p.is_flag else ' VALUE'}", None
                if p.multiple:
                    yield f"$ kernelcat {name} {flag} repeats", None
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main(["list", "merge_states", "--json"])
    yield from ((f"$ kernelcat list --json has {key}", None) for key in json.loads(printed.getvalue())[0])


def current():
    """By name: a list of parameters, or None for what only has to exist."""
    return dict(sorted({**dict(_python()), **dict(_catalog()), **dict(_command_line())}.items()))


def user_docs():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *(ROOT / "examples/plugin").rglob("*.py")]
    return [page.read_text(encoding="utf-8") for page in pages if page.name not in _FOR_CONTRIBUTORS]


def is_shown(name, pages):
    """Whether one page has all the words of an entry: a class and its member, a command and its flag, or a name."""
    name = re.sub(r" (is a \w+|= .*|VALUE|repeats)$", "", name)
    if name.startswith(("$ ", "op ")):
        words = [word.removeprefix("attention.") for word in name.split()[1:] if word not in ("has", "the", "spec")]
        patterns = [rf"(?<![\w-]){re.escape(word)}(?![\w-])" for word in words]
    else:
        *_, owner, last = name.split(".")
        # The docs give the rule by which every op has a handle and a `can_use_` in kernelcat.ops.
        last = last.removeprefix("can_use_") if owner == "ops" else last
        if last in (*_SPECIAL, "forward"):
            patterns = [rf"\b{owner}\b"]
        elif owner[0].isupper():  # on a page with `kernel.bind`, `Op.bind` is not shown
            patterns = [rf"\b{owner}\b", rf"(?<!kernel)(?<!handle)[.`]{last}\b|\b{last}="]
        else:
            patterns = [rf"\b{last}\b"]
    return any(all(re.search(pattern, page) for pattern in patterns) for page in pages)


def _parsed(words):
    return [re.fullmatch(r"([/*.]*)([^=]+)(=.*)?", word).groups() for word in words]


def _broken_calls(old, new):
    old, new = _parsed(old), _parsed(new)
    kept = set()
    for place, (mark, name, default) in enumerate(old):
        if mark in ("...", "**"):
            matches = [p for p in new if p[0] == mark]
        elif mark == "*":
            matches = [p for p in new if p[0] in ("", "*") and p[1] == name]
        else:
            matches = [p for p in new[place : place + 1] if p[:2] == ("", name) or (mark == "/" and p[0] in ("", "/"))]
        kept.update(matches)
        if not matches:
            yield f"{name} is gone, renamed or moved"
        elif default and matches[0][2] != default:
            yield f"the default of {name} has changed"
    yield from (f"{p[1]} is new and required" for p in new if p not in kept and not p[2] and p[0] not in ("...", "**"))


def breaks(old, new):
    """Why programs written against `old` could fail on `new`."""
    found = [f"{name} is gone" for name in old if name not in new]
    for name in old:
        if old[name] is not None and name in new:
            # A command lists only its required options. One that is no longer required has its own entry.
            optional = [f"{w}=None" for w in old[name] if f"{name} {w[1:]} VALUE" in new and w not in new[name]]
            found += (f"{name}: {fault}" for fault in _broken_calls(old[name], (new[name] or []) + optional))
            before, after = ([p[1] for p in _parsed(words) if p[0] != "**"] for words in (old[name], new[name] or []))
            if name.startswith("op ") and after[: len(before)] != before:
                found.append(f"{name}: a keyword has moved, but programs saved by torch.export pass it by position")
    return found


def recorded():
    return json.loads(SNAPSHOT.read_text())["api"]


if __name__ == "__main__":
    old, new, pages = recorded(), current(), user_docs()
    if faults := breaks(old, new):
        sys.exit("\n".join(faults))
    api = {name: value for name, value in new.items() if name in old or is_shown(name, pages)}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in api.items())
    SNAPSHOT.write_text(f'{{"version": 1, "api": {{\n{lines}\n}}}}\n')
