"""Rotary position embeddings, and the norms that come just before them."""
