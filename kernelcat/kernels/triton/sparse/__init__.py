"""Sparse attention on the attention core, FP4 indexer keys, and block selection.

The tuples that hold both tuples and plain values end in a `seal` of None. Triton 3.6 works out a tuple's type when it
fills in the last of its own constants, and loses any stride of 1 that a member is given after that.
"""
