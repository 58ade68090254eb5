"""Kernels that merge partial attention results."""
