"""Inputs for the padding ops."""
