"""Kernels for lengths, offsets, positions and page tables."""
