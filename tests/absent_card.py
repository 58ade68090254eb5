"""Counting the kernels that a launcher would compile. It needs a process where Triton is not interpreted."""

from kernelcat.kernels.triton.hardware import Gpu
from kernelcat.kernels.triton.offline import requesting, standing_in

H100 = Gpu(90, 232448, 132)


def kernels_after_each(launcher, calls):
    """How many distinct kernels it has asked an H100 for, after each call. None is compiled or run."""
    keys, counts = set(), []
    with standing_in(H100), requesting(lambda request: keys.add(request.key)):
        for call in calls:
            launcher(**call)
            counts.append(len(keys))
    return counts
