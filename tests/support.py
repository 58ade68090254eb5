"""Helpers for tests that hold every backend of an op to the same answer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kernelcat import get_kernel, list_kernels
from kernelcat.ops.common.cases import cases_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.verification.verify import differences, expected_results, refusal, results_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROOT = Path(__file__).parent.parent


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def ints(values, dtype=torch.int32):
    return tensor(list(values), dtype)


def case(op, name=None, device=DEVICE, **overrides):
    """The keyword arguments of one of an op's cases."""
    return cases_of(CATALOG.op(f"attention.{op}")).make(name, device, **overrides)[0]


def faults_of(op, call, returned, fresh):
    """How a finished call differs from the reference on `fresh`, an unused copy of its arguments."""
    declared = CATALOG.op(f"attention.{op}")
    cases = cases_of(declared)
    got, want = results_of(declared, cases, call, returned), expected_results(declared, cases, fresh)
    return differences(declared, cases, call, got, want)


def spec_of(op, name="portable"):
    return next(spec for spec in list_kernels(f"attention.{op}") if spec.name == name)


def pinned(spec):
    """Call one spec, or skip the test with the selector's reason if it declines the call."""
    op, kernel = CATALOG.op(spec.op), get_kernel(spec.op, spec.backend, name=spec.name)

    def run(*args, **kwargs):
        if reason := refusal(spec, dict(op.signature.bind_partial(*args).arguments, **kwargs)):
            pytest.skip(f"{spec.label} {reason}")
        return kernel(*args, **kwargs)

    run.spec = spec
    return run


def each_spec(op):
    """Parametrise a test over the specs of an op."""
    specs = list_kernels(f"attention.{op}")
    assert specs, f"no op is named {op}"
    return pytest.mark.parametrize("kernel", [pytest.param(pinned(spec), id=spec.label) for spec in specs])


def capture(run, /, **call):
    """A CUDA graph of the call, and what it returned there. An eager call comes first, which compiles its kernels."""
    run(**call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        returned = run(**call)
    return graph, returned


def python(*args, **environment):
    """Run a fresh interpreter in the checkout, with Triton's interpreter off unless `environment` turns it on."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    inherited["TRITON_CACHE_MANAGER"] = "tests.compiler_speed:SharedCache"
    inherited["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, *args], cwd=ROOT, env=inherited | environment, capture_output=True, text=True, check=False
    )


def run_program(source, path):
    """Run a program of the manual from the file `path`, as its reader would."""
    path.write_text(source, encoding="utf-8")
    runner = ("-m", "tests.compile_time") if DEVICE == "cuda" else ()
    run = python(*runner, path, PYTHONPATH=os.pathsep.join([str(ROOT), *sys.path]))
    assert run.returncode == 0, run.stderr


def in_a_new_process(function, *args):
    """Call a module's function where no kernel is loaded yet, and plans compile all of theirs at the first call."""
    done = python("-c", f"from {function.__module__} import {function.__name__} as run; run(*{args!r})")
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]


def needs_transformers_5_27(reason):
    """For a test whose oracle is missing or wrong in 5.17, the oldest release that is supported."""
    pytest.importorskip("transformers", "5.27", reason=f"transformers 5.17 {reason}")


def each_op(leaving_out=()):
    """Parametrise a test over the ops that have cases."""
    ops = [op for op in CATALOG.ops() if op.name not in leaving_out and cases_of(op)]
    return pytest.mark.parametrize("op", ops, ids=lambda op: op.name.removeprefix("attention."))
