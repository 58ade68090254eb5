"""Inputs for the sparse ops."""
