"""Run the Triton kernels on their test cases, for compute-sanitizer to watch. `make sanitize` starts it that way.

python -m tests.sanitize [PATTERN ...] [--every-case]

By default it takes the few cases that between them pass each of a kernel's tensors.
"""

import argparse
import os

# Every tensor then has an allocation of its own, so that a stray access cannot hide in a neighbour.
os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"

import torch

from kernelcat import get_kernel, list_kernels
from kernelcat.verification.verify import refusal
from tests.hardening.calls import covering_cases, declared


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=[None])
    parser.add_argument("--every-case", action="store_true")
    options = parser.parse_args()
    for spec in (spec for pattern in options.patterns for spec in list_kernels(pattern, "triton")):
        _, cases = declared(spec)
        for name in cases.tests if options.every_case else covering_cases(spec):
            call = cases.make(name, "cuda")[0]
            if not refusal(spec, call):
                get_kernel(spec.op, spec.backend, name=spec.name)(**call)
                torch.cuda.synchronize()
                print(spec.op, spec.label, name, flush=True)


if __name__ == "__main__":
    main()
