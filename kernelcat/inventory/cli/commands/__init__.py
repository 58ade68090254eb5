"""One module for each command of `kernelcat`."""
