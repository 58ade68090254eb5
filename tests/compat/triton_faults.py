"""Triton's faults, before and after our patches. `python -m` this prints which probes fail in each state.

A probe has the name of its patch, and asserts the right behaviour. It must not import `kernelcat.kernels`.
"""

import json
import operator
import os
import sys
import tempfile
import warnings
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.interpreter import InterpretedFunction

ARITHMETIC = [getattr(operator, f"__{name}__") for name in ("add", "sub", "mul", "truediv", "floordiv", "mod")]
BITWISE = [operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
FACTOR = tl.constexpr(2)


@triton.jit
def scaled(x):
    return x * FACTOR


@triton.jit
def calls_scaled(x):
    return scaled(x)


def _calls_both(x):
    return scaled(x) + scaled_otherwise(x)


def jitted_in(module, function, **names):
    """`function` as a kernel of another module, which has these globals."""
    return triton.jit(type(function)(function.__code__, {"__name__": module, "tl": tl, **names}))


scaled_otherwise = jitted_in("kernelcat.second", scaled.fn, FACTOR=tl.constexpr(3))


def key_of_last(*kernels):
    for kernel in kernels:
        kernel.hash, kernel.used_global_vals = None, {}
    return [kernel.cache_key for kernel in kernels][-1]


def cache_key_order():
    callee = jitted_in("kernelcat.first", scaled.fn, FACTOR=FACTOR)
    caller = jitted_in("kernelcat.first", calls_scaled.fn, scaled=callee)
    assert caller.cache_key == key_of_last(callee, caller)


def cache_key_addresses():
    callee = jitted_in("kernelcat.first", scaled.fn, FACTOR=FACTOR)
    caller = jitted_in("kernelcat.first", _calls_both, scaled=callee, scaled_otherwise=scaled_otherwise)
    key = key_of_last(callee, scaled_otherwise, caller)
    with mock.patch("builtins.id", lambda value, address=id: -address(value)):
        assert key_of_last(callee, scaled_otherwise, caller) == key


def gluon_leak():
    @gluon.jit
    def reshapes(out):
        gl.store(out + gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])).reshape([2, 64]), 1.0)

    with tempfile.TemporaryFile() as errors:
        if (child := os.fork()) == 0:
            os.dup2(errors.fileno(), 2)
            triton.knobs.compilation.always_compile = True
            source = GluonASTSource(reshapes, {"out": "*fp32"})
            triton.compile(source, GPUTarget("cuda", 90, 32), {"enable_fp_fusion": True})
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        errors.seek(0)
        assert b"leaked" not in errors.read()


def interpreted(kernel, out, *args):
    InterpretedFunction(kernel)[(1,)](out, *args)
    return out.tolist()


def _multiply_and_narrow(out, x, y):
    tl.store(out, (tl.load(x) * tl.load(x)).to(tl.float32))
    tl.store(out + 1, tl.load(y).to(tl.bfloat16).to(tl.float32))
    tl.store(out + 2, tl.load(y + 1).to(tl.float8e4nv).to(tl.float32))


def interpreter_floats():
    x, y = torch.tensor([1.5], dtype=torch.bfloat16), torch.tensor([1.007, 1000.0])
    assert interpreted(_multiply_and_narrow, torch.zeros(3), x, y) == [2.25, 1.0078125, 448.0]


def _bound(out):
    tl.store(out, tl.maximum(tl.load(out), 1.0))
    tl.store(out + 1, tl.minimum(tl.load(out + 1), 2.0))


def interpreter_maximum():
    assert interpreted(_bound, torch.full((2,), torch.nan)) == [1.0, 2.0]


def _combine(out, three, OPERATION: tl.constexpr, SEVEN: tl.constexpr):
    tl.store(out, OPERATION(SEVEN, three).to(tl.float32))
    tl.store(out + 1, OPERATION(three, SEVEN).to(tl.float32))
    tl.store(out + 2, OPERATION(3, SEVEN).value * 1.0)
    tl.store(out + 3, OPERATION(SEVEN, 3).value * 1.0)
    tl.store(out + 4, OPERATION(SEVEN, SEVEN).value * 1.0)


def interpreter_constants():
    for operation in (*ARITHMETIC, *BITWISE, *COMPARISONS):
        right = [operation(*pair) for pair in ((7, 3), (3, 7), (3, 7), (7, 3), (7, 7))]
        assert np.allclose(interpreted(_combine, torch.zeros(5), 3, operation, tl.constexpr(7)), right), operation


def _double(out, x):
    tl.store(out, x + x)


def interpreter_integers():
    assert interpreted(_double, torch.zeros(1, dtype=torch.int64), 2**31 + 1) == [2**32 + 2]


def _count(out, bound):
    for i in range(bound):
        tl.store(out + i, 1.0)


def interpreter_loops():
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # older versions of NumPy only warn
        assert interpreted(_count, torch.zeros(3), 2) == [1.0, 1.0, 0.0]


def _invert_where_positive(out):
    x = tl.load(out + tl.arange(0, 2))
    tl.store(out + tl.arange(0, 2), 1.0 / x, x > 0)


def interpreter_calls():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert interpreted(_invert_where_positive, torch.tensor([0.0, 2.0])) == [0.0, 0.5]


COMPILED = [cache_key_order, cache_key_addresses, gluon_leak]
INTERPRETED = [
    interpreter_floats,
    interpreter_maximum,
    interpreter_constants,
    interpreter_integers,
    interpreter_loops,
    interpreter_calls,
]


def failures(probes):
    found = {}
    for probe in probes:
        try:
            probe()
        except Exception as error:
            found[probe.__name__.replace("_", "-")] = repr(error)
    return found


def another_librarys_kernel_without_a_module_is_hashed():
    callee = jitted_in(None, scaled.fn, FACTOR=FACTOR)
    assert callee.__module__ is None
    assert jitted_in(None, calls_scaled.fn, scaled=callee).cache_key


def main():
    triton.runtime.cache.triton_key()  # once, for all forks
    before = failures(COMPILED + INTERPRETED)
    from kernelcat.kernels.triton import compat
    from kernelcat.kernels.triton.compat import gluon  # noqa: F401
    from tests.compat import launches

    before |= failures([launches.launch_interception, launches.older_cards])
    after = failures([*COMPILED, another_librarys_kernel_without_a_module_is_hashed, *launches.CHECKS])
    triton.knobs.runtime.interpret = True
    compat.apply()
    print(json.dumps({"version": triton.__version__, "before": before, "after": after | failures(INTERPRETED)}))


if __name__ == "__main__":
    main()
