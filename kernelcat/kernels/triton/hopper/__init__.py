"""Attention for sm90 in Gluon: warpgroups with separate jobs, asynchronous wgmma, and TMA.

The kernels take the attention core's requests, masks, scores, softmax and output. They add what Triton leaves to its
compiler: who loads and who multiplies, and where each tile lies.
"""
