"""Print, as JSON, how many kernels each op would compile for one case at several batch sizes.

    python -m tests.rope.count_variants OP:CASE:PARAMETER ...

It needs a process of its own, since the tests run interpreted.
"""

import json
import sys

from kernelcat import list_kernels
from kernelcat.ops.common.catalog import CATALOG
from tests.absent_card import kernels_after_each
from tests.support import case


def variants(op, name, parameter):
    launcher = CATALOG.launcher(list_kernels(f"attention.{op}", "triton")[0])
    return kernels_after_each(launcher, (case(op, name, "cpu", **{parameter: n}) for n in (1, 3, 16, 17, 64)))[-1]


if __name__ == "__main__":
    print(json.dumps({word: variants(*word.split(":")) for word in sys.argv[1:]}))
