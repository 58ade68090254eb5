"""Compiling a launcher's kernels for a card that is absent. It needs a process where Triton is not interpreted."""

import contextlib

from kernelcat.kernels.triton.compat.interception import plain_run, replacing_launches
from kernelcat.kernels.triton.runtime.aot import requesting, standing_in, usage
from kernelcat.kernels.triton.runtime.hardware import Gpu

H100 = Gpu(90, 232448, 132)


@contextlib.contextmanager
def compiling_for(gpu):
    """Within the block, launchers given CPU or meta tensors run nothing. Yields the distinct kernels they compile."""
    kernels = []

    def run(*args, warmup, **kwargs):
        kernel = plain_run(*args, warmup=True, **kwargs)
        if kernel not in kernels:
            usage(kernel).enforce(gpu)
            kernels.append(kernel)
        return kernel

    with standing_in(gpu), replacing_launches(run):
        yield kernels


def kernels_after_each(launcher, calls):
    """How many distinct kernels it has asked an H100 for, after each call. None is compiled or run."""
    keys, counts = set(), []
    with standing_in(H100), requesting(lambda request: keys.add(request.key)):
        for call in calls:
            launcher(**call)
            counts.append(len(keys))
    return counts
