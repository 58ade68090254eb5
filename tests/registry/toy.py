"""A catalog of its own on a made-up machine, with an op whose kernels only say who they are."""

import dataclasses

import torch

from kernelcat import CapabilityRequirement, Feature, KernelSpec, Op
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.ops.common.checks import Checker, check_range
from kernelcat.registry.catalog import Catalog
from kernelcat.registry.device import Device

NAME = "toy.gather"
X = torch.ones(3, 4)
HOPPER_ONLY = {CapabilityRequirement.cuda(min_sm=(9, 0), max_sm=(9, 0))}
FROM_AMPERE = {CapabilityRequirement.cuda(min_sm=(8, 0))}


def reference(x, cache=None, rows=None, *, window=0, layer=None):
    """The toy op."""
    return "reference"


def triton(*args, **kwargs):
    return "triton"


def cuda(*args, **kwargs):
    return "cuda"


def other(*args, **kwargs):
    return "other"


def crash(*args, **kwargs):
    raise RuntimeError("no nvcc\non this machine")


def build_narrow_only(x, *args, **kwargs):
    if x.shape[1] > 4:
        raise FileNotFoundError("the module for wide rows")


class World:
    """CPU tensors count as being on `device`. Set it before the first call: a real tensor never changes its card."""

    def __init__(self):
        self.device = Device.named("90")
        self.capturing = False
        self.checks = 0
        host = dataclasses.replace(CATALOG.host, describe=self.describe, capturing=lambda: self.capturing)
        self.catalog = Catalog(host)
        self.op = self.catalog.register_op(
            Op(
                NAME,
                reference,
                check=self.check,
                check_values=lambda a: a.rows is None or check_range("rows", a.rows, 0, len(a.x) - 1),
                roles={"q": "x", "kv": "cache"},
                features=[Feature("window", lambda a: a.window > 0)],
                attributes=["scale"],
            )
        )

    def describe(self, device):
        return self.device

    def check(self, arguments):
        self.checks += 1
        c = Checker(arguments)
        c.tensor("x", "T D", None)
        c.tensor("cache", "_ D", None, optional=True)
        c.integer("window", 0)

    def add(self, backend="triton", launcher=None, op=NAME, **fields):
        target = fields.pop("target", f"{__name__}:{launcher or backend}")
        return self.catalog.register_kernel(KernelSpec(op, backend, target, **fields))

    def kernel(self, backend=None, **options):
        return self.catalog.get_kernel(NAME, backend, **options)
