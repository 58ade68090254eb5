"""The `kernelcat` command."""
