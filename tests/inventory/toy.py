"""An op with one right kernel and many wrong ones."""

import torch

from kernelcat import Feature, KernelSpec, Op, register_kernel
from kernelcat.alarms import BOARD, Alarm, role_code
from kernelcat.ops.common.cases import Cases, Cost, size_of
from kernelcat.ops.common.checks import Checker


def scale(x, cache, out, bias=0.0):
    out.copy_(x.double() * 2 + bias)


def slightly_off(x, cache, out, bias=0.0):
    out.copy_(x * 2.001 + bias)


def skips_a_row(x, cache, out, bias=0.0):
    scale(x[1:], cache, out[1:], bias)


def spoils_its_input(x, cache, out, bias=0.0):
    scale(x, cache, out, bias)
    x.zero_()


def ignores_strides(x, cache, out, bias=0.0):
    scale(x, cache, out, bias)
    out.as_strided((out.numel(),), (1,)).copy_(out.flatten().clone())


def crashes(x, cache, out, bias=0.0):
    raise RuntimeError("out of\nresources")


def runs_out_of_memory(x, cache, out, bias=0.0):
    raise torch.OutOfMemoryError


def reports_a_bad_index(x, cache, out, bias=0.0):
    scale(x, cache, out, bias)
    BOARD.word.value = Alarm("toy.scale", "x").number << 32 | role_code("x")


def recorded(x, cache, out, bias=0.0):
    scale(x, cache, out, bias)


def keeps_an_address(x, cache, out, bias=0.0):
    scale(x, cache, out, bias)


def _replaying_the_second_x():
    seen = []
    return lambda x, **others: seen.append(x) or scale(seen[:2][-1], **others)


recorded.specialised = lambda: scale
keeps_an_address.specialised = _replaying_the_second_x


def check(arguments):
    c = Checker(arguments)
    if c.tensor("x", "T D", None).shape[1] % 2:
        raise ValueError(f"x: expected an even width, got {c['D']}")


def build(make, tokens=3, head_dim=8, dtype=torch.float32, kv_dtype=torch.float32, bias=0.0):
    x, cache = make.normal(tokens, head_dim, dtype=dtype), make.normal(2, head_dim, dtype=kv_dtype)
    return {"x": x, "cache": cache, "out": make.poison(tokens, head_dim, dtype=dtype), "bias": bias}


CASES = Cases(
    build,
    tests={"plain": {}, "bias": {"bias": 1.0, "tokens": 5}, "no_bias": {"bias": 0.0}},
    benchmarks={"small": {"tokens": 125}, "large": {"tokens": 1000, "head_dim": 250}},
    cost=lambda a: Cost(size_of(a.x, a.out), 2 * a.x.numel()),
    malformed=(),
)
OP = Op(
    "toy.scale",
    scale,
    check=check,
    writes=["out"],
    roles={"q": "x", "kv": "cache"},
    features=[Feature("bias", lambda a: a.bias != 0)],
    cases=f"{__name__}:CASES",
)


def add(launcher="scale", backend="cuda", op=OP.name, **fields):
    return register_kernel(KernelSpec(op, backend, f"{__name__}:{launcher}", **{"name": launcher} | fields))
