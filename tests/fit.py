"""Compile Triton specs for absent GPUs, and check that they fit in shared memory.

    python -m tests.fit PATTERN [--sm 80 86 90 120] [--case NAME ...]

By default it takes each op's benchmark cases. It needs a process of its own, since the tests run interpreted.
"""

import argparse
import sys

from kernelcat import list_kernels
from kernelcat.kernels.triton.hardware import Gpu
from kernelcat.kernels.triton.offline import compiling_for, usage
from kernelcat.ops.cases import cases_of
from kernelcat.ops.catalog import CATALOG
from kernelcat.registry.device import Device


def compiled_kernels(spec, calls, sm):
    """The distinct kernels that `spec` compiles on that card for the calls that it accepts there."""
    op, device = CATALOG.op(spec.op), Device.named(str(sm))
    with compiling_for(Gpu(sm, device.shared_bytes, device.sm_count)) as kernels:
        for call in calls:
            if CATALOG.decide(op, (), call, pin=spec.backend, name=spec.name, device=device).winner:
                CATALOG.launcher(spec)(**call)
    return kernels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern")
    parser.add_argument("--sm", type=int, nargs="+", default=[80, 86, 90, 120])
    parser.add_argument("--case", nargs="+")
    options = parser.parse_args()
    verdicts = []
    for spec in list_kernels(options.pattern, "triton"):
        cases = cases_of(CATALOG.op(spec.op))
        for name in options.case or cases.benchmarks:
            if name not in {**cases.tests, **cases.benchmarks}:
                continue
            call = cases.make(name, "cpu" if name in cases.tests else "meta")[0]
            for sm in options.sm:
                for used in map(usage, compiled_kernels(spec, [call], sm)):
                    verdicts.append(used.shared_bytes <= Device.named(str(sm)).shared_bytes)
                    print("fits" if verdicts[-1] else "TOO BIG", spec.op, spec.name, name, f"sm{sm}", used, flush=True)
    return 0 if verdicts and all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
