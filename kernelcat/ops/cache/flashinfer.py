"""What FlashInfer can do of the cache ops."""

from __future__ import annotations

from kernelcat.ops.cache.paged_write import WRITE_FLASH
from kernelcat.ops.common.dtypes import HALVES
from kernelcat.ops.common.rules import head_size_64_to_512, one_dtype
from kernelcat.ops.common.specs import register_flashinfer
from kernelcat.registry.op import Arguments
from kernelcat.registry.spec import Rule


def _alike_with_aligned_rows(a: Arguments) -> bool:
    *outer, last = a.key_cache.stride()
    alike = (a.key_cache.shape, a.key_cache.stride()) == (a.value_cache.shape, a.value_cache.stride())
    return alike and last == 1 and all(stride % 8 == 0 and stride < 2**31 for stride in outer)


register_flashinfer(
    WRITE_FLASH,
    "cache:write_flash",
    HALVES,
    prepare="modules:load_page",
    description="FlashInfer's append_paged_kv_cache",
    features=("remap",),
    can_use=(
        one_dtype("key", "value", "key_cache", "value_cache"),
        head_size_64_to_512("key"),
        Rule("caches of one shape and layout, with dense rows at multiples of 16 bytes", _alike_with_aligned_rows),
        # A token gets one thread block.
        Rule("at most 1024 threads a token", lambda a: a.key.shape[1] * min(a.key.shape[2] // 8, 32) <= 1024),
        Rule("tokens times page size below 2^31", lambda a: len(a.key) * a.key_cache.shape[1] < 2**31),
    ),
)
