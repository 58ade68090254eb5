"""Kernels that move rows between packed and padded batches."""
