"""Inputs for the linear-attention ops."""
