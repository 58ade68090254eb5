"""Inputs for the context-parallel ops."""
