"""Calling ops under `torch.compile`: custom ops, their schemas, and graphs that write into views."""
