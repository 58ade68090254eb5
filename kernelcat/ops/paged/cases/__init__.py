"""Inputs for the paged ops."""
