"""Inputs for the attention ops."""
