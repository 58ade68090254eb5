"""Kernels that write keys and values into a KV cache."""
