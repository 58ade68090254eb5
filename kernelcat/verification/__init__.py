"""Judging a kernel's results against the float64 reference."""
