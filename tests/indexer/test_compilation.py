"""New batch sizes, lengths and table widths compile nothing. The count needs a process that is not interpreted."""

import json

from kernelcat import list_kernels
from kernelcat.ops.common.catalog import CATALOG
from tests.absent_card import kernels_after_each
from tests.support import case, python

SIZES = ((1, 1), (3, 11), (16, 16), (17, 300), (2, 19001))
CALLS = {
    "write_index_keys": lambda batch, n: {"tokens": n, "odd_values": False},
    "pool_index_keys": lambda batch, n: {"tokens": n},
    "index_scores": lambda batch, n: {"batch": ((n % 40, n),) * batch, "spare_rows": 0},
    "select_keys": lambda batch, n: {"batch": ((n % 40, n),) * batch, "spare_rows": 0},
    "top_k_positions": lambda batch, n: {"lengths": (n,) * batch, "width": n, "awkward": False},
}


def compiled_after_each_call(op):
    launcher = CATALOG.launcher(list_kernels(f"attention.{op}", "triton")[0])
    return kernels_after_each(launcher, (case(op, device="meta", **CALLS[op](*size)) for size in SIZES))


def test_only_the_first_call_compiles():
    finished = python("-m", "tests.indexer.test_compilation")
    assert finished.returncode == 0, finished.stderr
    counts = json.loads(finished.stdout)
    assert counts == {op: [max(counts[op][0], 1)] * len(SIZES) for op in CALLS}


if __name__ == "__main__":
    print(json.dumps({op: compiled_after_each_call(op) for op in CALLS}))
