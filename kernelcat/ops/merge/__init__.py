"""Merging attention results over disjoint sets of keys."""
