"""Every constant that the attention kernels read is a declared field."""

import ast
import importlib
import re

import pytest

from kernelcat.kernels.triton.attention.core.config import Tile, Variant, flattened
from tests.support import ROOT

KERNELS = ROOT / "kernelcat/kernels/triton"
# The other sparse kernels are launched with constants of their own.
ON_THE_CORE = [
    *(KERNELS / "attention").rglob("*.py"),
    *(KERNELS / f"sparse/{name}.py" for name in ("mla", "mla_sm90", "pairs", "packed", "indexer", "common")),
    *(KERNELS / f"sparse/{name}.py" for name in ("paged", "paged_problem", "paged_sm90")),
]
RECORDS = re.compile(r"Shape|Tile|Buckets|Variant|Writer|Source|Launching|Loader|Buffering|CombineStep|\w+Constants")


def test_the_kernels_read_only_declared_constants_and_each_is_declared_once():
    declared, read = [], set()
    for path in ON_THE_CORE:
        module = importlib.import_module(
            ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        )
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef) and RECORDS.fullmatch(node.name):
                declared += getattr(module, node.name).__annotations__
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "C":
                read.add(node.attr)
    assert len(read) > 50
    assert read - set(declared) == set()
    assert len(declared) == len(set(declared))


def test_records_that_share_a_name_are_refused():
    assert flattened(Variant(causal=True), Tile(16, 64, 4, 1)).block_n == 64
    with pytest.raises(ValueError, match="same name"):
        flattened(Variant(), Variant(causal=True))
