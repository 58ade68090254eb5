"""The digest of a kernel's source changes when its behaviour can, and only then."""

import ast
import itertools
import sys
from pathlib import Path

import pytest

from kernelcat import get_kernel, list_kernels
from kernelcat.inventory.evidence import fingerprint, store
from kernelcat.inventory.evidence.fingerprint import digest, reached_by
from kernelcat.inventory.evidence.grades import Grade, Grader
from kernelcat.registry.device import Device
from tests.support import ROOT, case, spec_of

FILES = {
    "__init__.py": "raise SystemExit('imported')",
    "main.py": '''
"""A module."""
import math
from . import hooks, parts
from .relay import tile as chosen

LIMIT, SPARE = 4, 5
TABLE = {}
TABLE["a"] = 1
TABLE.update(b=21)
if math.e > 2:
    LIMIT += 1
if LIMIT:
    other()

def run(x: int):
    """A launcher."""
    from .late import finish
    return finish(parts.scale(x) + LIMIT, chosen(), hooks, TABLE, math.pi, f"{x!r:>{LIMIT}} é{x:.1f}")  # a comment

def other():
    return 7
''',
    "parts.py": "def scale(x):\n    return _twice(x)\n\ndef _twice(x):\n    return 2 * x\ndef idle(): return 0",
    "hooks.py": "def body():\n    return 11\n",
    "relay.py": "from .rules import tile\n",
    "rules.py": "def tile():\n    return 64\n",
    "late.py": "def finish(*_):\n    return 13\n",
}
_numbers = itertools.count()


def forget_the_files():
    fingerprint._module.cache_clear()
    fingerprint._read.cache_clear()


@pytest.fixture
def digest_after(tmp_path, monkeypatch):
    """The digest of `main.run` in a copy of the package, after one replacement."""

    def write(old="", new=""):
        folder = tmp_path / str(next(_numbers))
        (folder / "sample").mkdir(parents=True)
        assert sum(old in text for text in FILES.values()) in (1, len(FILES))
        for name, text in FILES.items():
            (folder / "sample" / name).write_text(text.replace(old, new, 1), encoding="utf-8")
        monkeypatch.syspath_prepend(folder)
        forget_the_files()
        return digest(["sample.main:run"])

    return write


def test_every_python_gives_the_same_digest_and_imports_nothing(digest_after):
    assert digest_after() == "0a25cb71432e"
    assert "sample" not in sys.modules


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# a comment", "# another"),
        ("A launcher.", "Another."),
        ('"""A module."""', "\n\n"),
        ("finish(parts.scale(x) +", "finish(\n        (parts.scale( x )) +"),
        ("return 7", "return 8"),
        ("return 0", "return 1"),
        ("    other()", "    other(3)"),
        ("import math", "import math, os"),
    ],
)
def test_prose_layout_and_unrelated_code_do_not_count(digest_after, old, new):
    assert digest_after(old, new) == digest_after()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+ LIMIT", "- LIMIT"),
        ("= 4, 5", "= 4.0, 5"),
        ("x: int", "x: float"),
        ("2 * x", "3 * x"),
        ("return 11", "return 12"),
        ("return 64", "return 32"),
        ("return 13", "return 14"),
        ('["a"] = 1', '["a"] = 2'),
        ("b=21", "b=22"),
        ("e > 2", "e > 3"),
        ("import math", "import cmath as math"),
    ],
)
def test_all_that_the_function_reaches_counts(digest_after, old, new):
    assert digest_after(old, new) not in (digest_after(), None)


def test_code_that_cannot_be_read_has_no_digest(digest_after):
    assert digest_after("return 64", "return (") is None
    assert digest(["no_such_package.kernels:run"]) is None
    assert digest(["math:sqrt"]) is None


@pytest.mark.parametrize(
    "launcher",
    [
        "import sys\ndef run(): return plan(sys.modules[__name__])",
        "def run(): return globals()['body']()",
        "def run(): return import_module('indirect.kernels').body()",
        "def run(): return resolve('indirect.kernels:body')()",
        "def __getattr__(name): return body",
        "run = singledispatch(print)\n@run.register(int)",
    ],
)
def test_code_that_is_reached_without_its_name_counts(tmp_path, monkeypatch, launcher):
    (folder := tmp_path / "indirect").mkdir()
    (folder / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    digests = set()
    for factor in (1, 2):
        (folder / "kernels.py").write_text(f"{launcher}\ndef body(): return {factor}\n")
        forget_the_files()
        digests.add(digest(["indirect.kernels:run"]))
    assert len(digests - {None}) == 2


def module_of(path):
    return ".".join(Path(path).relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def device_functions():
    """Each as its module, and the top-level definition that it is or that holds it."""
    for path in (ROOT / "kernelcat/kernels/triton").rglob("*.py"):
        for statement in ast.parse(path.read_text()).body:
            decorators = [ast.unparse(d) for node in ast.walk(statement) for d in getattr(node, "decorator_list", ())]
            if any("jit" in text or "constexpr_function" in text for text in decorators):
                definitions = (n for n in ast.walk(statement) if isinstance(n, (ast.FunctionDef, ast.ClassDef)))
                yield module_of(path), next(definitions).name


def test_every_device_function_and_the_alarms_are_in_some_specs_fingerprint():
    covered = {symbol for spec in list_kernels(backend="triton") for symbol in reached_by(store.code_of(spec))}
    functions = set(device_functions())
    assert len(functions) > 100
    assert sorted(functions - covered) == []
    assert {("kernelcat.alarms", name) for name in ("Alarm", "Board", "role_code", "ADDRESS_BITS")} <= covered


def test_editing_any_code_that_the_mtp_kernel_runs_makes_its_grade_stale(tmp_path, monkeypatch):
    spec, ran = spec_of("unified_attention_3d_mtp_func"), set()
    call, own_module = case("unified_attention_3d_mtp_func"), spec.target.partition(":")[0]
    launcher = get_kernel(spec.op, spec.backend, name=spec.name).bind(**call)
    # The interpreter runs device functions as Python. On a GPU only the launcher's side is seen.
    sys.setprofile(lambda frame, *_: ran.add((frame.f_code.co_filename, frame.f_code.co_name)))
    try:
        launcher(**call)
    finally:
        sys.setprofile(None)
    ran = {(module_of(path), name) for path, name in ran if path.startswith(str(ROOT / "kernelcat/kernels"))}
    assert sorted(ran & set(device_functions()) - reached_by(store.code_of(spec)).keys()) == []

    monkeypatch.setenv("KERNELCAT_EVIDENCE", str(tmp_path))
    store.save("verify", "sm90", {store.name_of(spec): store.Evidence(store.fingerprint(spec), True, 1, "any")})
    grader, path_of = Grader([tmp_path]), fingerprint._path_of
    assert grader.grades(spec, [Device.named("90")])["sm90"].level == "passed"

    tree = ast.parse(path_of(own_module).read_text())
    functions = [
        node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and (own_module, node.name) in ran
    ]
    assert functions
    edited = tmp_path / "edited.py"
    monkeypatch.setattr(fingerprint, "_path_of", lambda module: edited if module == own_module else path_of(module))
    try:
        for function in functions:
            function.body.append(ast.parse("out = 2 * out").body[0])
            edited.write_text(ast.unparse(tree))
            function.body.pop()
            forget_the_files()
            assert grader.grades(spec, [Device.named("90")]) == {"sm90": Grade(stale="passed")}, function.name
    finally:
        forget_the_files()
