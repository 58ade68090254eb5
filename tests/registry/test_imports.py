"""What is imported when, by whom, and what happens when it is missing."""

import ast
import functools
import graphlib
import re
import sys

import pytest

import kernelcat
from tests.registry.toy import X
from tests.support import ROOT, python

PACKAGE = ROOT / "kernelcat"

CORE = "runtime", "common", "attention.core"
PLAN = *CORE, "attention.plan"


def triton_rule(*folders):
    return [
        "kernelcat.alarms",
        "torch",
        "triton",
        "numpy",
        *(f"kernelcat.kernels.triton.{name}" for name in ("INTERPRETED", *folders)),
    ]


# What each part may import, beside the standard library, `kernelcat.compat` and itself.
# A file follows the rule of its nearest folder.
MAY_IMPORT = {
    "compat": ["packaging", "torch", "transformers", "triton"],
    "alarms.py": ["torch"],
    "attention_options.py": ["torch"],
    "registry": ["packaging"],
    "guards": ["kernelcat.alarms", "kernelcat.registry", "torch", "numpy"],
    "compiler": ["kernelcat.guards", "kernelcat.registry", "torch", "numpy"],
    "ops": [
        "kernelcat.alarms",
        "kernelcat.attention_options",
        "kernelcat.compiler",
        "kernelcat.guards",
        "kernelcat.registry",
        "torch",
        "numpy",
    ],
    "verification": ["kernelcat.alarms", "kernelcat.ops", "kernelcat.registry", "torch"],
    "serving": [
        "kernelcat.alarms",
        "kernelcat.verification",
        "kernelcat.ops",
        "kernelcat.registry",
        "kernelcat.kernels.triton.runtime.aot",
        "torch",
        "rich",
    ],
    "warming.py": ["kernelcat.inventory.model_rehearsal", "kernelcat.serving", "kernelcat.registry", "torch"],
    "kernels/triton": triton_rule("compat", "runtime", "common", "rope", "cache"),
    "kernels/triton/compat": triton_rule(),
    "kernels/triton/runtime": triton_rule("compat"),
    "kernels/triton/common": triton_rule("runtime"),
    "kernels/triton/attention/core": triton_rule("runtime", "common"),
    "kernels/triton/attention/plan": triton_rule(*CORE),
    "kernels/triton/attention/gluon": triton_rule(*CORE, "compat"),
    "kernels/triton/attention/slots": triton_rule(*PLAN),
    "kernels/triton/attention/paged": [*triton_rule(*PLAN, "rope"), "kernelcat.attention_options"],
    "kernels/triton/attention/special": triton_rule(*PLAN, "attention.slots", "rope"),
    "kernels/triton/attention/sm90": triton_rule(*PLAN, "attention.gluon", "attention.slots", "attention.paged"),
    "kernels/triton/sparse": triton_rule(
        *PLAN, "attention.gluon", "attention.paged", "attention.sm90", "cache", "metadata"
    ),
    "kernels/triton/indexer": triton_rule("runtime", "common", "cache", "sparse"),
    "kernels/cuda": ["kernelcat.attention_options", "kernelcat.guards.indices", "torch", "flashinfer", "numpy"],
    "layers": [
        *(f"kernelcat.{name}" for name in ("alarms", "guards", "get_kernel", "compiler.live_settings")),
        "torch",
        "transformers",
    ],
    "flash_attn": ["kernelcat.guards.indices", "kernelcat.get_kernel", "torch"],
    "engines": [*(f"kernelcat.{name}" for name in kernelcat.__all__), "torch", "numpy", "packaging", "vllm", "sglang"],
    "inventory/cli": [
        *(f"kernelcat.{name}" for name in ("__version__", "inventory", "serving", "verification", "ops", "registry")),
        "kernelcat.layers",
        "kernelcat.warm_up",
        "torch",
        "typer",
        "rich",
    ],
    "inventory": [
        "kernelcat.layers",
        "kernelcat.serving",
        "kernelcat.verification",
        "kernelcat.ops",
        "kernelcat.registry",
        "kernelcat.kernels.triton.runtime.aot",
        "kernelcat.kernels.triton.runtime.hardware",
        "kernelcat.kernels.triton.compat.posing",
        "kernelcat.kernels.triton.INTERPRETED",
        "torch",
        "filelock",
        "packaging",
    ],
    "testing": [
        "kernelcat.verification",
        "kernelcat.ops",
        "kernelcat.registry",
        "torch",
        "pytest",
    ],
}


MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


@functools.cache
def imports_of(path):
    """Also those within functions, those for type checkers, and strings such as "kernelcat.module:function"."""
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names += (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"kernelcat(\.\w+)*:\w+", str(node.value)):
            # An op names its kernels and its cases by strings, which is what keeps them from being imported.
            declared = path.is_relative_to(PACKAGE / "ops") and re.search(r"\.(kernels|cases)\.", node.value)
            names += [] if declared else [node.value.replace(":", ".")]
    return names


def part_of(path):
    return max((part for part in MAY_IMPORT if path.is_relative_to(PACKAGE / part)), key=len, default=None)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_point_one_way(part):
    def within(name, parts):
        return f"{name}.".startswith(tuple(f"{other}." for other in parts))

    itself = f"kernelcat.{part.replace('/', '.')}"
    # A folder with a rule of its own is no part of its parent.
    inner = [f"kernelcat.{other.replace('/', '.')}" for other in MAY_IMPORT if other.startswith(f"{part}/")]
    files = [path for path in MODULES.values() if part_of(path) == part]
    strays = [
        f"{path.relative_to(ROOT)}: {name}"
        for path in files
        for name in imports_of(path)
        if not within(name, [*MAY_IMPORT[part], "kernelcat.compat", *sys.stdlib_module_names])
        and (not within(name, [itself]) or within(name, inner))
    ]
    assert files and strays == []


def test_every_file_has_its_import_rule():
    unruled = {name for name, path in MODULES.items() if part_of(path) is None}
    assert unruled == {"kernelcat", "kernelcat.__main__", "kernelcat.kernels"}


def test_no_modules_import_each_other_in_a_circle():
    """A name that the package's root passes on counts as the module that defines it."""
    exported = {f"kernelcat.{name.rpartition('.')[2]}": name for name in imports_of(MODULES["kernelcat"])}

    def module_of(name):
        name = name if name in MODULES else exported.get(name, name)
        return name if name in MODULES or not name else module_of(name.rpartition(".")[0])

    graph = {name: set(map(module_of, imports_of(path))) - {name, ""} for name, path in MODULES.items()}
    graphlib.TopologicalSorter(graph).prepare()  # raises, and names the circle


def test_importing_listing_and_a_cpu_call_load_no_backend_and_leave_cuda_alone():
    run = python(
        "-c",
        """
import sys, torch
before = set(sys.modules)
import kernelcat
assert all(kernelcat.get_kernel(spec.op) for spec in kernelcat.list_kernels())
assert not [name for name in sys.modules if name.startswith("kernelcat.ops.") and ".cases." in name]
part = torch.ones(1, 1, 8), torch.zeros(1, 1)
merge = kernelcat.get_kernel("attention.merge_state_triton")
merge(*part, *part), merge.explain(*part, *part), merge.can_use(*part, *part)
lazy = ("triton", "flashinfer", "kernelcat.kernels", "kernelcat.inventory", "typer", "rich", "torch._dynamo")
lazy += ("kernelcat.layers", "transformers")
print(sorted(name for name in set(sys.modules) - before if name.startswith(lazy)), torch.cuda.is_initialized())
""",
    )
    assert run.stdout == "[] False\n", run.stderr


def test_every_op_runs_on_the_cpu_without_triton_or_flashinfer():
    run = python(
        "-c",
        """
import sys
sys.modules["triton"] = sys.modules["flashinfer"] = None
import torch, kernelcat
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
for op in CATALOG.ops():
    kernelcat.get_kernel(op.name)(**cases_of(op).make(None, "cpu")[0])
part = torch.ones(1, 1, 8), torch.zeros(1, 1)
print(kernelcat.get_kernel("attention.merge_state_triton", "triton").explain(*part, *part))
""",
        TRITON_INTERPRET="1",
        CUDA_VISIBLE_DEVICES="",
    )
    assert run.returncode == 0, run.stderr
    assert "import of triton halted" in run.stdout or "triton>=3.6, which is not installed" in run.stdout


@pytest.mark.parametrize(
    ("version", "requirement", "reason"),
    [
        ("1.10.0", ">=1.9", None),
        ("1.10.0", ">=1.2,<1.9", "but 1.10.0 is installed"),
        ("2.1.0.dev3+git5", ">=2", None),
        ("2.0.0+cu130", "==2.0.0", None),
        ("1.0", ">=2; python_version < '3'", None),
        ("1.0", ">=2; python_version >= '3'", "but 1.0 is installed"),
        ("unknown", ">=1", "but unknown is installed"),
        (None, ">=1", "which is not installed"),
    ],
)
@pytest.mark.filterwarnings("ignore::kernelcat.FallbackWarning")
def test_requirements_are_read_from_metadata_alone(world, tmp_path, monkeypatch, version, requirement, reason):
    name = tmp_path.name
    (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    if version:
        (tmp_path / f"{name}-0.dist-info").mkdir()
        (tmp_path / f"{name}-0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    world.add(requires=[name + requirement])
    assert world.kernel()(X) == ("reference" if reason else "triton")
    assert reason is None or reason in world.kernel().explain(X)
