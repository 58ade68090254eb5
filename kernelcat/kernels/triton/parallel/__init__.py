"""Kernels for context parallelism."""
