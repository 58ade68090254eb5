"""Print, as JSON, how many kernels each op would compile for one case at several batch sizes.

    python -m tests.rope.count_variants OP:CASE:PARAMETER ...

Nothing is compiled: Triton's hook reports each cache key and stops there. It needs a process of its own, since the
tests run interpreted.
"""

import json
import sys

import triton

from kernelcat import list_kernels
from kernelcat.kernels.triton.hardware import Gpu
from kernelcat.kernels.triton.offline import compiling_for
from kernelcat.ops.catalog import CATALOG
from tests.support import case


def variants(op, name, parameter):
    keys = set()
    triton.knobs.runtime.jit_cache_hook = lambda *, key, **_: keys.add(key) or True
    launcher = CATALOG.launcher(list_kernels(f"attention.{op}", "triton")[0])
    with compiling_for(Gpu(90, 232448, 132)):
        for size in (1, 3, 16, 17, 64):
            launcher(**case(op, name, "cpu", **{parameter: size}))
    return len(keys)


if __name__ == "__main__":
    print(json.dumps({word: variants(*word.split(":")) for word in sys.argv[1:]}))
