"""The kernels. Specs name them by string, so none is imported until a call needs it."""
