"""Inputs for the merge ops."""
