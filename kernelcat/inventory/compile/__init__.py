"""Compiling kernels for cards that need not be present."""
