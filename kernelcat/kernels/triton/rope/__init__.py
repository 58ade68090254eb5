"""Kernels that rotate and normalise queries and keys."""
