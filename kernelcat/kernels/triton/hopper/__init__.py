"""Attention for sm90 in Gluon: warpgroups with separate jobs, asynchronous wgmma, and TMA.

The kernels take the attention core's requests, masks, scores, softmax and output. They add what Triton leaves to its
compiler: who loads and who multiplies, and where each tile lies. `prefill` and `latent` are the kernels. They reach
their keys through `slot_source` or `page_source`, and `plans` and `paged` put them into the ops' launchers.
"""
