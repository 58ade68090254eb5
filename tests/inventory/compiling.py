"""Checks of `kernelcat compile`, which need a process where Triton is not interpreted: `python -m` this with a name."""

import contextlib
import io
import json
import os
import sys
import tempfile
from unittest import mock

import triton
import triton.language as tl
from triton.compiler.compiler import ASTSource
from triton.runtime.errors import OutOfResources

from kernelcat import KernelSpec, list_kernels, register_kernel, register_op
from kernelcat.inventory.cli.main import main
from kernelcat.inventory.compile import ahead
from kernelcat.inventory.compile.cross_compile import gpu_like
from kernelcat.kernels.triton.runtime import aot
from kernelcat.registry.device import Device
from tests.absent_card import compiling_for
from tests.inventory import toy


def kernelcat(line):
    out = io.StringIO()
    with contextlib.redirect_stdout(out):
        try:
            main(line.split())
        except SystemExit as stop:
            return stop.code, json.loads(out.getvalue()) if "--json" in line else " ".join(out.getvalue().split())


@triton.jit
def gathers(x, out, SIZE: tl.constexpr):
    """Every thread needs all of the row, so it goes through shared memory."""
    place = tl.arange(0, 1024)
    tl.store(out + place, tl.gather(tl.load(x + tl.arange(0, SIZE)), place * 7 % SIZE, 0))


@triton.jit
def mistaken(x):
    tl.load(x + tl.arange(0, 3))


@triton.jit
def fatal(x):
    pass


def too_large(x, cache, out, bias=0.0):
    gathers[(1,)](x, out, 32768, num_warps=32)


def small(x, cache, out, bias=0.0):
    gathers[(1,)](x, out, 2048)


def shrinks(x, cache, out, bias=0.0):
    try:
        too_large(x, cache, out)
    except OutOfResources:
        small(x, cache, out)


def does_not_compile(x, cache, out, bias=0.0):
    mistaken[(1,)](x)


def kills_the_compiler(x, cache, out, bias=0.0):
    fatal[(1,)](x)


def plain_torch(x, cache, out, bias=0.0):
    toy.scale(x, cache, out, bias)


def make_ir(source, *args, plain=ASTSource.make_ir):
    if source.name == "fatal":
        os.write(2, b"LLVM ERROR: Cannot select\nStack dump\n")
        os._exit(3)
    return plain(source, *args)


def add(*launchers):
    register_op(toy.OP)
    for launcher in launchers:
        register_kernel(KernelSpec(toy.OP.name, "triton", f"{__name__}:{launcher.__name__}", name=launcher.__name__))


def each_kind_of_failure_is_reported_and_recorded():
    add(too_large, shrinks, does_not_compile, kills_the_compiler, plain_torch)
    with mock.patch.object(ASTSource, "make_ir", make_ir):
        status, results = kernelcat("compile toy.scale --sm 86 --json --record")
    found = {item["name"]: item for item in results}
    assert status == 1
    assert [kernel["shared_bytes"] for kernel in found["shrinks"]["kernels"]] == [4 * 2048]
    assert found["plain_torch"]["skipped"] == ["launches no Triton kernel"]
    for name, fault in {
        "too_large": "shared memory of gathers, Required: 131072, Hardware limit: 101376",
        "does_not_compile": "mistaken does not compile: ValueError: arange's range must be a power of 2 (in mistaken)",
        "kills_the_compiler": "the compiler died (exit status 3): LLVM ERROR: Cannot select",
    }.items():
        assert fault in "".join(found[name]["failed"].values()), found[name]
    grades = {item["name"]: item["grades"] for item in kernelcat("list toy.scale --sm 86 --json")[1]}
    assert [grades[name]["sm86"]["level"] for name in ("too_large", "shrinks")] == ["failed", "fits"]

    # With the compiler gone, only what is stored can be answered.
    with mock.patch.object(ASTSource, "hash", None):
        for flag, result in (("--reuse", "fits"), ("", "failed")):
            again = kernelcat(f"compile toy.scale --sm 86 --json {flag}")[1]
            assert [item["result"] for item in again if item["name"] == "shrinks"] == [result]


def verify_compiles_ahead_each_kernel_once_and_survives_the_compiler():
    add(kills_the_compiler, does_not_compile, small)
    specs = list_kernels(toy.OP.name, "triton")
    tasks = [ahead.Task(spec, toy.CASES, case) for spec in specs for case in ("plain", "no_bias", "bias")]
    with tempfile.NamedTemporaryFile("a+") as built:
        launcher_class = lambda source, _: print(source.name, file=built, flush=True)  # noqa: E731
        with mock.patch.object(ASTSource, "make_ir", make_ir), mock.patch.object(aot, "launcher_class") as driver:
            driver.return_value = launcher_class
            assert list(ahead.compile_ahead(tasks, Device.named("86"), workers=2)) == tasks
        built.seek(0)
        assert built.read() == "gathers\n"
    with mock.patch.object(ASTSource, "make_ir", None), compiling_for(gpu_like(Device.named("86"))) as kernels:
        small(**toy.CASES.make("plain", "cpu")[0])
    assert len(kernels) == 1


def a_sample_of_the_catalog_fits():
    for line in (
        "merge_state_triton --sm 75 --case float32_odd_dims",
        "context_attention_fwd --sm 86 --shape head_dim=256",
        "launch_reshape_and_cache_flash --sm 80,121 --case llama_fp8_decode",
    ):
        status, results = kernelcat(f"compile {line} --json")
        kernels = [(item["shared_limit"], kernel) for item in results for kernel in item["kernels"]]
        assert status == 0 and kernels, results
        assert all(used["shared_bytes"] <= limit and 0 < used["registers"] <= 255 for limit, used in kernels)
    status, table = kernelcat("compile --sm gfx90a merge_states")
    assert (status, "needs sm75+ or gfx942 or gfx950, but the device is gfx90a" in table) == (0, True), table

    add(small)
    status, (result,) = kernelcat("compile toy.scale --sm gfx942 --json")
    assert (status, result["shared_limit"], result["kernels"][0]["shared_bytes"]) == (0, 65536, 4 * 2048), result
    assert result["kernels"][0]["registers"] > 0


if __name__ == "__main__":
    globals()[sys.argv[1]]()
