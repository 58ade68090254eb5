"""Attention over listed keys, and the indexers that make the lists."""
