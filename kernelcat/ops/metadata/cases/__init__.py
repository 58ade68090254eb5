"""Inputs for the metadata ops."""
