"""Mamba-2: a kernel that takes one token at a time, and a chunked scan for prompts."""
