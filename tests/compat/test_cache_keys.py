from tests.support import python

SCRIPT = """
import gc
from triton.runtime.jit import JITFunction
import kernelcat.kernels.triton.attention.slots.extend
import kernelcat.kernels.triton.attention.paged.launchers

def keys(functions):
    for function in functions:
        function.hash, function.used_global_vals = None, {}
    return {object.__repr__(function): function.cache_key for function in functions}

ours = [f for f in gc.get_objects() if type(f) is JITFunction and f.__module__.startswith("kernelcat.")]
assert ours and keys(ours) == keys(ours[::-1])

# With the addresses of all modules in the opposite order, as they may be in another process.
import builtins
before, builtins.id = keys(ours), lambda value, address=id: -address(value)
assert keys(ours) == before
"""


def test_a_kernels_disk_cache_key_does_not_depend_on_which_kernels_ran_before_or_on_addresses():
    done = python("-c", SCRIPT)
    assert done.returncode == 0, done.stderr
