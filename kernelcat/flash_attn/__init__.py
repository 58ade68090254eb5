"""flash-attn's interface on kernelcat's ops, forward only. Changing the import is the whole port.

The positional arguments and the results are FlashAttention 2's, and FlashAttention 3's further arguments are keywords.
`interface` has the signatures, `attend` turns them into one call of an attention op, and `append` fills the cache.
"""

from kernelcat.flash_attn.interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
