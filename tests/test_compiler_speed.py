"""The tests' shortcuts through Triton's compiler leave the kernels as users get them."""

from tests.support import python

PROGRAM = """
from kernelcat.kernels.triton.attention.paged import launchers
from kernelcat.kernels.triton.runtime import aot
from tests.absent_card import H100
from tests.support import case

def compiled():
    requests[0].kernel.device_caches.clear()
    return requests[0].compile().asm

requests = []
with aot.standing_in(H100):
    with aot.requesting(requests.append):
        launchers.paged_attention_unsplit(**case("paged_attention", "window", "cpu"))
    plain = compiled()
    import tests.compiler_speed
    quick = compiled()
print(plain is not quick, plain["source"] == quick["source"], plain["cubin"] == quick["cubin"])
"""


def test_a_kernel_is_the_same_with_and_without_them():
    done = python(
        "-c", PROGRAM, TRITON_CACHE_MANAGER="triton.runtime.cache:FileCacheManager", TRITON_ALWAYS_COMPILE="1"
    )
    assert done.stdout == "True True True\n", done.stderr
