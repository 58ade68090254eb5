"""On a GPU the tests spend most of their time compiling, so no kernel is compiled early or twice.

A process that a test starts compiles as a user's does, unless it calls `save_compile_time` too.
`python -m tests.compile_time SCRIPT` does that for a script.
"""

import os
import runpy
import sys
from unittest import mock

import triton

from kernelcat.kernels.triton.attention.plan.combine import Combine
from kernelcat.kernels.triton.attention.plan.plan import Plan
from kernelcat.kernels.triton.attention.sm90.mla_launches import MlaCombine
from kernelcat.kernels.triton.indexer.launchers import Chooser, Scorer
from kernelcat.kernels.triton.recurrent.delta import launcher as delta_rule

# For a test that puts back what `save_compile_time` replaces.
DELTA_RULE_COMPILES_AHEAD = delta_rule, "compile_chunk_kernels", delta_rule.compile_chunk_kernels


def save_compile_time():
    """From now on a plan compiles only the kernels that it launches, and not also those for other lengths.

    A test that nothing compiles after the first call therefore runs `in_a_new_process`. There, no earlier test can
    have compiled the kernel that the first call forgot.
    """
    # Inductor would otherwise move the cache, in those processes that use it.
    os.environ.setdefault("TRITON_CACHE_DIR", triton.knobs.cache.dir)
    attention = (Plan, "compile_all"), (Combine, "compile"), (MlaCombine, "compile")
    indexer = (Scorer, "compile_other"), (Chooser, "compile_all")
    for owner, method in (*attention, *indexer, (delta_rule, "compile_chunk_kernels")):
        mock.patch.object(owner, method, lambda *_: None).start()


if __name__ == "__main__":
    save_compile_time()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
