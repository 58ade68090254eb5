"""A digest of the source that a function depends on. It reads files and imports nothing.

Only the top-level definitions that the function reaches count, and only their syntax trees: comments, docstrings,
formatting, unrelated code in the same files and the version of Python make no difference. A module counts whole when
it is used as a value or looks itself up, since any of its definitions may then run.
"""

from __future__ import annotations

import ast
import collections
import functools
import hashlib
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

_WHOLE = "*"
# With these names, code can reach definitions of its own module that it does not spell out.
_REFLECTIVE = frozenset({"__name__", "__spec__", "__file__", "globals", "eval", "exec"})
_NAMES_CODE = re.compile(r"\w+([.:]\w+)+")

_Symbol = tuple[str, str]
"""A module, and one of its top-level names or `_WHOLE`."""


def _is_text(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _canonical(node: Any) -> Any:
    """The tree as plain data, without the empty fields and empty f-string parts in which Python's versions differ."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return ["f", [_canonical(part) for part in node.values if getattr(part, "value", None) != ""]]
    if isinstance(node, list):
        return [_canonical(item) for item in node if not _is_text(item)]
    if isinstance(node, ast.AST):
        fields = {name: _canonical(value) for name, value in ast.iter_fields(node)}
        return [type(node).__name__, [item for item in sorted(fields.items()) if item[1] not in (None, [])]]
    return node


def _dotted_names(node: ast.AST) -> Iterator[list[str]]:
    """Each name that the code reads, with the attributes that follow it."""
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        yield [node.id, *attributes]
    for child in ast.iter_child_nodes(node):
        yield from _dotted_names(child)


def _quoted_names(node: ast.AST) -> Iterator[list[str]]:
    """The parts of each string such as "package.module" or "package.module:attribute"."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and _NAMES_CODE.fullmatch(node.value):
        yield re.split("[.:]", node.value)
    for child in ast.iter_child_nodes(node):
        if not _is_text(child):
            yield from _quoted_names(child)


def _changed_by(node: ast.AST) -> Iterator[str]:
    """The names that top-level code binds or may alter, also under a condition, or as in `TABLE.update(...)`."""
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.alias)):
        yield getattr(node, "asname", None) or node.name
    elif isinstance(getattr(node, "ctx", None), ast.Store) or isinstance(node, ast.Expr):
        yield from (parts[0] for parts in _dotted_names(node))
    else:
        for child in ast.iter_child_nodes(node):
            yield from _changed_by(child)


class _Module:
    def __init__(self, name: str, path: Path) -> None:
        tree = ast.parse(path.read_bytes())
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        self.statements: dict[str, list[ast.stmt]] = collections.defaultdict(list)
        self.imports: dict[str, list[list[str]]] = collections.defaultdict(list)
        for statement in tree.body:
            if not isinstance(statement, (ast.Import, ast.ImportFrom)) and not _is_text(statement):
                for changed in set(_changed_by(statement)):
                    self.statements[changed].append(statement)
            # A decorator of the module's own, such as `@dispatch.register`, may keep the function for later.
            for decorator in getattr(statement, "decorator_list", ()):
                if (owner := next(_dotted_names(decorator), [""])[0]) in self.statements:
                    self.statements[owner].append(statement)
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    parts = alias.name.split(".")
                    self.imports[alias.asname or parts[0]].append(parts if alias.asname else parts[:1])
            elif isinstance(node, ast.ImportFrom):
                origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                for alias in node.names:
                    self.imports[alias.asname or alias.name].append([*origin.split("."), alias.name])


def _path_of(module: str) -> Path | None:
    top, *parts = module.split(".")
    loaded = sys.modules.get(top)
    spec = loaded.__spec__ if loaded else importlib.util.find_spec(top)
    if parts:
        folders = [Path(folder, *parts) for folder in (spec and spec.submodule_search_locations) or ()]
        paths = [path for folder in folders for path in (folder / "__init__.py", folder.with_suffix(".py"))]
    else:
        paths = [Path((spec.origin if spec else getattr(loaded, "__file__", None)) or "")]
    return next((path for path in paths if path.suffix == ".py" and path.is_file()), None)


@functools.cache
def _module(name: str) -> _Module | None:
    path = _path_of(name)
    return _Module(name, path) if path else None


def _symbol_at(parts: list[str], packages: frozenset[str]) -> _Symbol:
    """What a dotted name means. Of another package only the name counts, and the module is given as ""."""
    for cut in range(len(parts), 0, -1) if parts[0] in packages else ():
        if _module(module := ".".join(parts[:cut])):
            return module, [*parts[cut:], _WHOLE][0]
    return "", ".".join(parts)


@functools.cache
def _read(symbol: _Symbol, packages: frozenset[str]) -> tuple[str, frozenset[_Symbol]]:
    """A symbol's own text, and the symbols that it refers to."""
    place, name = symbol
    if not place or (module := _module(place)) is None:
        return "", frozenset()
    statements = module.statements.get(name, [])
    quoted = (parts for statement in statements for parts in _quoted_names(statement))
    reached = {_symbol_at(parts, packages) for parts in quoted if parts[0] in packages}
    if not statements and name not in module.imports:  # made at run time, as by a module's `__getattr__`
        reached.add((place, _WHOLE))
    names = [parts for statement in statements for parts in _dotted_names(statement)] + [[_WHOLE]]
    names += [[defined] for defined in (*module.statements, *module.imports)] if name == _WHOLE else [[name]]
    for first, *attributes in names:
        if first in module.statements:
            reached.add((place, first))
        if first in _REFLECTIVE:
            reached.add((place, _WHOLE))
        for origin in module.imports.get(first, ()):
            reached.add(_symbol_at([*origin, *attributes], packages))
    return ascii(_canonical(statements)), frozenset(reached)


def reached_by(targets: Iterable[str]) -> dict[_Symbol, str] | None:
    """The text of all that "module:attribute" targets reach in their packages and kernelcat. None without source."""
    todo = [(module, name.partition(".")[0]) for module, _, name in (target.partition(":") for target in targets)]
    packages = frozenset({"kernelcat", *(module.partition(".")[0] for module, _ in todo)})
    texts: dict[_Symbol, str] = {}
    try:
        if not all(_module(module) for module, _ in todo):
            return None
        while todo:
            if (symbol := todo.pop()) not in texts:
                texts[symbol], reached = _read(symbol, packages)
                todo += reached
    except (SyntaxError, ImportError, OSError):
        return None
    return texts


def digest(targets: Iterable[str], extra: str = "") -> str | None:
    """Covers `extra` and all that the targets reach. None if one has no source."""
    texts = reached_by(targets)
    return None if texts is None else hashlib.sha256(ascii([extra, sorted(texts.items())]).encode()).hexdigest()[:12]
