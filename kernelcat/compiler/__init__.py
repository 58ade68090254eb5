"""Calling ops under `torch.compile`: custom ops, their schemas, and repairs of the compiler."""
