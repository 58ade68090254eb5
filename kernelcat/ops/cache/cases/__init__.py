"""Inputs for the cache ops."""
