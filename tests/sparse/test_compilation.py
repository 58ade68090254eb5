"""New batch sizes, lengths and table widths compile nothing.

The count is taken in a process of its own, since the tests run interpreted.
"""

import json

import pytest

from kernelcat import list_kernels
from kernelcat.ops.common.catalog import CATALOG
from tests.absent_card import kernels_after_each
from tests.support import case, python

# Triton specialises integers that are 1 or a multiple of 16. A case's table is 5 wider than its longest request.
SIZES = ((1, 1), (3, 11), (16, 16), (17, 1000), (32, 27), (2, 3001))
CALLS = {
    "triton_sparse_mla_fwd": lambda batch, n: {"tokens": batch**2 * 2, "entries": n % 100},
    "triton_sparse_attn_decode": lambda batch, n: {"batch": batch, "scopes": ((n % 50 + 1, 16), (n % 50, 2))},
    "sparse_attention": lambda batch, n: {"batch": ((min(batch, n), n),) * batch, "entries": n % 100 + 1, "real": True},
    "sparse_attention m3_decode_64": lambda batch, n: {"batch": ((n, n), (batch, 40)), "entries": batch},
    "select_blocks": lambda batch, n: {"batch": ((batch, n),) * batch},
    "compress_kv": lambda batch, n: {"new": (n % 100,) * batch, "fresh": (), "padding": ()},
    "write_fp8_rows": lambda batch, n: {"tokens": n % 100},
    "quantize_fp4_indexer_tensor": lambda batch, n: {"tokens": n},
    "store_fp4_index_k_cache": lambda batch, n: {"tokens": n},
    "flash_decode_with_topk_idx": lambda batch, n: {
        "lengths": (n,) * batch,
        "values": True,
        "use_dense_main_attn": True,
    },
    "flash_prefill_with_topk_index": lambda batch, n: {"requests": ((n // 2, n - n // 2),) * batch, "values": True},
}


def compiled_after_each_call(name):
    op, *model = name.split()
    launcher = CATALOG.launcher(next(s for s in list_kernels(f"attention.{op}", "triton") if s.name != "hopper"))
    return kernels_after_each(launcher, (case(op, *model, device="cpu", **CALLS[name](*size)) for size in SIZES))


def test_only_the_first_call_compiles():
    finished = python("-m", "tests.sparse.test_compilation")
    assert finished.returncode == 0, finished.stderr
    counts = json.loads(finished.stdout)
    assert counts == {op: [max(counts[op][0], 1)] * len(SIZES) for op in CALLS}


@pytest.mark.long
@pytest.mark.parametrize(
    ("op", "name", "sm"),
    [
        ("triton_sparse_mla_fwd", "tp1_4096_e4m3", "86"),
        ("triton_sparse_attn_decode", "compressed_4x_32", "120"),
        ("flash_prefill_with_topk_index", "8k", "86"),
        ("chunk_gated_delta_rule", "L1", "86"),
    ],
)
def test_the_largest_kernels_fit_a_card_with_99_kib(op, name, sm):
    finished = python("-m", "kernelcat", "compile", op, "--case", name, "--sm", sm)
    assert finished.returncode == 0 and " fits " in finished.stdout, finished.stdout + finished.stderr


if __name__ == "__main__":
    print(json.dumps({op: compiled_after_each_call(op) for op in CALLS}))
