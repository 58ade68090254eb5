"""Attention for sm90 in Gluon: warpgroups with separate jobs, asynchronous wgmma, and TMA.

The kernels take the core's scheduler, masks, scores, softmax and epilogue. They add what Triton leaves to its compiler:
who loads and who multiplies, and where each tile lies. `prefill`, `mla_decode` and `mla_transposed` are the kernels,
and they reach their keys through `slot_loader` or `page_loader`. `kernels` and `mla_kernels` offer them to a plan, and
`launchers` to the ops. `buffering` chooses the prefill kernel's tiles. `decode` is the kernel for the other decodes and
drafts on pages, and the files whose names begin so are its parts.
"""
