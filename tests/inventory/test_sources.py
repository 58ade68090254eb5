"""The digest of a kernel's source changes when its behaviour can, and only then."""

import itertools
import sys

import pytest

from kernelcat.inventory.evidence import fingerprint
from kernelcat.inventory.evidence.fingerprint import digest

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
        fingerprint._module.cache_clear()
        fingerprint._read.cache_clear()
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
