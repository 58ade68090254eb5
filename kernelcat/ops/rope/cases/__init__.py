"""Inputs for the RoPE ops."""
