"""No module patches another library, or uses a private name of one, unless `kernelcat.compat.patches` says so."""

import ast
import functools
import re

import pytest

from kernelcat.compat.patches import PATCHES, PRIVATE_USES
from kernelcat.engines.versions import SERVED
from tests.release.packages import PACKAGES
from tests.support import ROOT

DECLARED = [*((p.home, p.changes) for p in PATCHES.values()), *((use.home, use.names) for use in PRIVATE_USES)]
KINDS = ast.Attribute, ast.Call, ast.FunctionDef, ast.Import, ast.ImportFrom, ast.Name
NAMED_TUPLES = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}


@functools.cache
def modules():
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    return {".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text()) for path in paths}


@functools.cache
def nodes_of(tree):
    return [node for node in ast.walk(tree) if isinstance(node, KINDS)]


def private(words):
    return {word for word in words if re.fullmatch(r"_[a-zA-Z]\w*", word)}


def root_of(node):
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return getattr(node, "id", None)


@functools.cache
def foreign_imports(tree):
    """The full name of what a module imports from other packages, by the name that it gets there."""
    found = {}
    for node in nodes_of(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            found |= {alias.asname or alias.name.partition(".")[0]: start + alias.name for alias in node.names}
    return {name: origin for name, origin in found.items() if not origin.startswith("kernelcat")}


def defined_in(tree):
    for node in nodes_of(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Store):
            yield from [node.id] if isinstance(node, ast.Name) else [node.attr] * (root_of(node) in ("self", "cls"))
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("__setattr__", "register_buffer"):
            yield from (word.value for word in node.args if isinstance(word, ast.Constant))


def private_names(tree, ours):
    """Those reached from an import, and those of other objects if kernelcat defines no such name itself."""
    imports = foreign_imports(tree)
    names = {part for origin in imports.values() for part in origin.split(".")}
    for node in nodes_of(tree):
        if isinstance(node, ast.Attribute) and (root_of(node) in imports or node.attr not in ours):
            names.add(node.attr)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr"):
            names |= {getattr(node.args[1], "value", None)} - ours if isinstance(node.args[1], ast.Constant) else set()
    return private(names)


def assigns_to_an_import(tree):
    imports = foreign_imports(tree).keys() - {"sys"}  # whose streams are there to be replaced
    stores = [node for node in nodes_of(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return any(root_of(node) in imports for node in stores)


def is_within(module, home):
    return f"{module}.".startswith(f"{home}.")


def test_every_private_name_is_declared_and_stays_at_home():
    ours = NAMED_TUPLES | {name for tree in modules().values() for name in defined_in(tree)}
    strays = {}
    for module, tree in modules().items():
        allowed = {word for home, text in DECLARED if is_within(module, home) for word in re.findall(r"\w+", text)}
        if names := private_names(tree, ours) - allowed:
            strays[module] = names
    assert strays == {}


def test_only_the_homes_of_patches_assign_to_another_library():
    patching = {module for module, tree in modules().items() if assigns_to_an_import(tree)}
    assert patching - {patch.home for patch in PATCHES.values()} == set()


def test_every_declared_name_is_still_in_use():
    @functools.cache
    def words_in(home):
        trees = [tree for name, tree in modules().items() if is_within(name, home) and not name.endswith(".patches")]
        assert trees, home
        return {word for tree in trees for word in re.findall(r"\w+", ast.unparse(tree))}

    assert [name for home, text in DECLARED for name in private(re.findall(r"\w+", text)) - words_in(home)] == []


@pytest.mark.parametrize(
    ("source", "names", "assigns"),
    [
        ("import torch\ntorch._C._own()", {"_C", "_own"}, False),
        ("from torch.utils._pytree import tree_map", {"_pytree"}, False),
        ("def f(x): return x._base, x._own, getattr(x, '_version')", {"_base", "_version"}, False),
        ("from triton import knobs\nknobs.runtime.debug = True", set(), True),
    ],
)
def test_the_search_finds_what_it_should(source, names, assigns):
    tree = ast.parse(source)
    assert (private_names(tree, {"_own"}), assigns_to_an_import(tree)) == (names, assigns)


@pytest.mark.parametrize("engine", SERVED)
def test_an_engines_patches_are_judged_again_for_each_version(engine):
    """On moving to a new version, tests/engines/test_patches.py says which of them are still needed."""
    series = SERVED[engine].rpartition(".")[0]
    assert {patch.versions for patch in PATCHES.values() if patch.library == engine.lower()} == {f"=={series}.*"}
